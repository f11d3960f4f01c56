"""Draws a schedule: a row for each rank, and a bar for each pass."""

import importlib.util
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagegrad._files import replacing
from stagegrad.schedules.program import Kind, Order

_KINDS = {
    Kind.FORWARD: ("#8ecae6", "F: forward"),
    Kind.INPUT: ("#ffb703", "I: input pass"),
    Kind.WEIGHT: ("#80c98f", "W: weight pass"),
    Kind.WHOLE: ("#c9b6e4", "B: whole backward"),
}
_INCHES_PER_DIGIT = 0.055
_MOST_LABELS = 5000


def check_can_draw() -> None:
    """Raise an ImportError that says how to get matplotlib, if it is missing."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("Drawing a timeline needs matplotlib: pip install matplotlib")


class Panel(NamedTuple):
    """One step: each rank's passes, and the seconds at which they started and ended."""

    title: str
    passes: Order
    spans: Sequence[Sequence[tuple[float, float]]]


def draw_timelines(panels: Sequence[Panel], path: str | os.PathLike[str]) -> None:
    """Save the steps, one below the other and to one scale."""
    check_can_draw()
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = [row for panel in panels for row in panel.passes]
    inches = min(max(max(map(len, rows)) / 12, 10), 40)
    height = 0.9 + 0.4 * len(panels) + 0.3 * len(rows)
    figure = Figure(figsize=(inches, height), layout="constrained")
    length = 1e3 * max(row[-1][1] for panel in panels for row in panel.spans) or 1.0
    has_labels = sum(map(len, rows)) <= _MOST_LABELS
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, panel in zip(column, panels, strict=True):
        _draw_panel(axes, panel, _INCHES_PER_DIGIT * length / inches if has_labels else math.inf)
    axes.set_xlim(0, length)
    axes.set_xlabel("milliseconds (numbers are microbatches; a rank's later stages are darker)")
    legend = [Patch(color=colour, label=label) for colour, label in _KINDS.values()]
    figure.legend(handles=legend, loc="outside upper right", ncols=len(legend), frameon=False)
    name = os.fspath(path)
    with replacing(name if os.path.splitext(name)[1] else f"{name}.png") as draft:
        figure.savefig(draft, dpi=130)


def _draw_panel(axes: Any, panel: Panel, digit_width: float) -> None:
    from matplotlib.colors import to_rgb

    for rank, (passes, times) in enumerate(zip(panel.passes, panel.spans, strict=True)):
        own = sorted({stage for stage, _, _ in passes})
        shades = {stage: 1 - 0.4 * lap / len(own) for lap, stage in enumerate(own)}
        bars, colours = [], []
        for (stage, kind, batch), (start, end) in zip(passes, times, strict=True):
            left, width = 1e3 * start, 1e3 * (end - start)
            bars.append((left, width))
            colours.append([shades[stage] * part for part in to_rgb(_KINDS[kind][0])])
            if width > digit_width * len(str(batch)):
                style = {"size": 5, "in_layout": False}
                axes.text(left + width / 2, rank, str(batch), style, ha="center", va="center")
        axes.broken_barh(bars, (rank - 0.4, 0.8), facecolors=colours, edgecolor="white", lw=0.3)
    ranks = len(panel.passes)
    axes.set_yticks(range(ranks), [f"rank {rank}" for rank in range(ranks)])
    axes.set_ylim(ranks - 0.5, -0.5)
    axes.set_title(panel.title, loc="left", size=11)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
