"""A cut and an order, with what they cost."""

import csv
import dataclasses
import json
import math
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from stagegrad._files import replacing
from stagegrad._numbers import to_count
from stagegrad._plan.text import Amount, as_time, table
from stagegrad.schedules._cost import GRADES, Cost
from stagegrad.schedules._notation import find_owners, parse_cut, parse_order
from stagegrad.schedules._pricing import Span, peak_memory, play
from stagegrad.schedules._stages import Ticks, lower_bound, stage_sizes, stage_times
from stagegrad.schedules.problem import MOST_RANKS, Problem, check_forwards, members
from stagegrad.schedules.program import Compute, Kind, Order, Pass, Program, assemble
from stagegrad.schedules.timeline import Panel, draw_timelines

_FORMAT, _VERSION = "stagegrad schedule", 2
_RECOMPUTED = {
    "cheap": "norms and activations",
    "matmuls": "all but attention's kernel",
    "all": "everything",
}


@dataclass(frozen=True, repr=False)
class Schedule:
    """A plan for one step, as `fit` and `simulate` return it. Its figures are simulated.

    Attributes:
        stages: The indices of each stage's layers.
        placement: Each stage's rank.
        recompute: What each layer's backward pass computes again, as in `Cost.recompute`.
        actions: Each rank's passes in torch's notation: `3F0` is stage 3's forward pass of
            microbatch 0, `3I0` its input pass, `3W0` its weight pass, and `3B0` both at once.
        microbatches: The number of microbatches.
        time: The step's time in seconds.
        memory: Each rank's peak in bytes, with its messages.
        bound: A time that no order of these stages on these ranks can beat, in any memory.
        problem: The costs, with their alternatives, and the links that it was planned for.
        program: The instructions that run it, from which `time` and `memory` come.
        advice: What would make the step faster, if anything is known. It is printed.
    """

    stages: tuple[tuple[int, ...], ...]
    placement: tuple[int, ...]
    recompute: tuple[str, ...]
    actions: tuple[tuple[str, ...], ...]
    microbatches: int
    time: float
    memory: tuple[int, ...]
    bound: float
    problem: Problem = field(compare=False)
    program: Program = field(compare=False)
    _spans: tuple[tuple[Span, ...], ...] = field(compare=False)  # aligned with the actions
    advice: str = field(default="", compare=False)

    @property
    def bubble(self) -> float:
        """The share of the step for which the average rank is idle."""
        return math.fsum(map(self._idle, range(len(self.actions)))) / len(self.actions)

    @property
    def recomputes(self) -> bool:
        """Whether any layer does."""
        return set(self.recompute) != {"none"}

    @property
    def passes(self) -> Order:
        """The actions, as records."""
        return [
            [Pass(s.stage, s.kind, s.microbatch) for s in row if isinstance(s, Compute)]
            for row in self.program.instructions
        ]

    def panel(self) -> Panel:
        """Return the timeline, for `draw_timelines`."""
        return Panel(self._headline(), self.passes, self._spans)

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the actions, a row for each rank, as torch's runtime and torchtitan load them."""
        if self.recomputes:
            raise ValueError(
                "This schedule recomputes some layers, which a CSV file cannot say. torch's "
                "runtime would not recompute them, and would exceed the memory. Fit with "
                "recompute=False, or checkpoint the layers yourself before measuring them."
            )
        with replacing(path) as draft, draft.open("w", newline="") as file:
            csv.writer(file).writerows(self.actions)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Save the timeline as a picture, of the kind that the suffix names. Needs matplotlib."""
        draw_timelines([self.panel()], path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cut, the order and the costs as JSON, for `Schedule.load`."""
        saved = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(self.problem)}
        saved |= {"stages": self.stages, "recompute": self.recompute, "actions": self.actions}
        with replacing(path) as draft:
            draft.write_text(json.dumps(saved) + "\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Schedule":
        """Read a file that `save` wrote, check it, and work out its figures again."""
        content = Path(path).read_bytes()
        try:
            return _restore(json.loads(content))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot load a schedule from {path}: {cause}") from error

    def __str__(self) -> str:
        rows = [["rank", "stages", "layers", "split", "idle", "memory"]]
        for rank, passes in enumerate(self.passes):
            own = [stage for stage, owner in enumerate(self.placement) if owner == rank]
            split = sum(one.kind is Kind.INPUT for one in passes)
            rows.append(
                [
                    str(rank),
                    ", ".join(map(str, own)),
                    ", ".join(_as_range(self.stages[stage]) for stage in own),
                    f"{split} of {len(own) * self.microbatches}",
                    f"{self._idle(rank):.1%}",
                    Amount(self.memory[rank]).as_bytes(),
                ]
            )
        lines = self._headline(), *table(rows, left=3), *self._recomputed(), self.advice
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        return (
            f"<Schedule of {len(self.stages)} stages on {len(self.actions)} ranks, "
            f"{self.microbatches} microbatches, {as_time(self.time)}>"
        )

    def _headline(self) -> str:
        return (
            f"Simulated step: {as_time(self.time)} (bound {as_time(self.bound)}), "
            f"{self.microbatches} microbatches, bubble {self.bubble:.1%}"
        )

    def _recomputed(self) -> list[str]:
        runs: dict[str, list[str]] = {grade: [] for grade in GRADES}
        for grade, layers in groupby(range(len(self.recompute)), self.recompute.__getitem__):
            runs[grade].append(_as_range(list(layers)))
        texts = (
            f"Layers that recompute {what}: {', '.join(runs[grade])}"
            for grade, what in _RECOMPUTED.items()
            if runs[grade]
        )
        return [line for text in texts for line in textwrap.wrap(text, 100, subsequent_indent="  ")]

    def _idle(self, rank: int) -> float:
        busy = math.fsum(end - start for start, end in self._spans[rank])
        return max(0.0, 1 - busy / self.time) if self.time else 0.0


def schedule_of(
    problem: Problem, cut: Sequence[int], order: Order, grades: Sequence[str] | None = None
) -> Schedule:
    """Check an order, lower it and price it.

    `cut` is the number of layers in each stage. Without `grades` the layers are as given.
    """
    chosen = problem if grades is None else problem.choosing(grades)
    check_forwards(len(cut), problem.microbatches)
    owners = find_owners(problem, order, len(cut))
    draft = assemble(chain(*order), owners, problem.microbatches, is_draft=True)
    # Ties decide where a receive goes, so they are broken in the search's own whole numbers.
    turns = play(draft, stage_times(chosen, cut, owners, Ticks(problem)), is_draft=True).turns
    program = assemble(turns, owners, problem.microbatches)
    times = stage_times(chosen, cut, owners)
    timing = play(program, times)
    return Schedule(
        members(cut),
        owners,
        chosen.grades,
        tuple(tuple(map(str, row)) for row in order),
        problem.microbatches,
        timing.time,
        peak_memory(program, stage_sizes(chosen, cut, owners), owners),
        # The two are rounded differently, which shows where an order reaches the bound.
        min(lower_bound(times, owners, problem.microbatches), timing.time),
        problem,
        program,
        timing.spans,
    )


def _as_range(layers: Sequence[int]) -> str:
    return f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else str(layers[0])


def _from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has one latency and one bandwidth for all hops, and recomputes nothing."""
    ranks = to_count(saved["ranks"], "ranks", MOST_RANKS)
    hops = {name: [saved[name]] * ranks for name in ("latency", "bandwidth")}
    return saved | hops | {"version": 2, "recompute": ["none"] * len(saved["layers"])}


def _restore_cost(saved: dict[str, Any]) -> Cost:
    fields = {**saved}
    alternatives = tuple(map(_restore_cost, fields.pop("alternatives", ())))
    return Cost(**fields, alternatives=alternatives)


def _restore(saved: object) -> Schedule:
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise ValueError(f'its "format" is not "{_FORMAT}"')
    if saved["version"] == 1:
        saved = _from_version_1(saved)
    if saved["version"] != _VERSION:
        raise ValueError(
            f"it has version {saved['version']!r}, and this stagegrad reads 1 to {_VERSION}. "
            "Upgrade stagegrad, or fit the schedule again."
        )
    settings = {field.name: saved[field.name] for field in dataclasses.fields(Problem)}
    settings["layers"] = map(_restore_cost, saved["layers"])
    problem = Problem.parse(**settings)
    cut = parse_cut(saved["stages"], len(problem.layers))
    if not isinstance(grades := saved["recompute"], list) or len(grades) != len(problem.layers):
        raise ValueError('its "recompute" does not list one grade for each layer')
    return schedule_of(problem, cut, parse_order(saved["actions"], problem.ranks), grades)
