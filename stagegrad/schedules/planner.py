"""The search and the pricing on a checked problem, for `fit` and for `Pipeline`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stagegrad._numbers import to_count
from stagegrad.schedules._cost import SIZES, TIMES, Cost
from stagegrad.schedules._named import alternating
from stagegrad.schedules._pricing import peak_memory
from stagegrad.schedules._schedule import Schedule, schedule_of
from stagegrad.schedules._search.cuts import Budget, Cutter, Layout
from stagegrad.schedules._search.rounds import cutters_for, search, sketch
from stagegrad.schedules._stages import stage_sizes
from stagegrad.schedules.problem import (
    MOST_FORWARDS,
    MOST_LAYERS,
    Problem,
    check_forwards,
    place,
    usual_cuts,
)

__all__ = [
    "WORTH_SPREADING",
    "Budget",
    "Layout",
    "choose_layouts",
    "fastest",
    "layout_of",
    "memory_with",
    "repriced",
    "shortfall",
    "spreading_gain",
    "usual_memory",
]

MOST_LAPS = 8  # unless more are asked for
WORTH_SPREADING = 0.03  # the least gain of which a plan tells


def choose_layouts(
    problem: Problem, placement: str | None = None, laps: int | None = None
) -> list[Layout]:
    """Return the layouts to search: all, or those of one placement or number of stages a rank."""
    if placement not in (None, "line", "v", "loop"):
        raise ValueError(f'placement must be "line", "v", "loop" or None, not {placement!r}')
    if laps is not None:
        choices = [to_count(laps, "stages_per_rank", MOST_LAYERS)]
        check_forwards(choices[0] * problem.ranks, problem.microbatches)
    elif problem.ranks == 1 and placement is None:
        choices = [1]
    else:
        choices = list(_free_laps(problem))
    layouts = [
        Layout(place(shape, problem.ranks, count))
        for count in choices
        for shape in (["line"] if count == 1 else ["v", "loop"])
        if placement in (None, shape) and count * problem.ranks <= len(problem.layers)
    ]
    if not layouts:
        raise ValueError(
            f"placement={placement!r} with stages_per_rank={laps} cannot be had from "
            f"{len(problem.layers)} layers on {problem.ranks} ranks. A line has one stage on each "
            "rank, a V or a loop has two or more, and every stage needs a layer."
        )
    return layouts


def layout_of(schedule: Schedule) -> Layout:
    """Return the layout that keeps a schedule's placement and its cut."""
    return Layout(schedule.placement, _cut_of(schedule))


def fastest(
    problem: Problem, budget: Budget, layouts: Sequence[Layout], grades: Sequence[str] | None = None
) -> Schedule | None:
    """Return the fastest schedule that the search finds within the budget, if any.

    It chooses what each layer recomputes, unless `grades` say so.
    """
    sizes = 1 if layouts[0].cut else len(_free_laps(problem))
    return search(cutters_for(problem, budget, grades), layouts, sizes)


def shortfall(problem: Problem, budget: Budget, layouts: Sequence[Layout]) -> int:
    """Return the bytes to add to every limit so that `fastest` finds a schedule, at any times."""
    cutters = cutters_for(problem, budget, None)
    return min(cutter.leanest(layout).shortfall for cutter in cutters for layout in layouts)


def spreading_gain(
    schedule: Schedule,
    budget: Budget,
    slices: int,
    placement: str | None = None,
    laps: int | None = None,
) -> float:
    """Return about what share of a fitted step would be saved with its last layer in slices.

    That is the gain of a schedule from a short search, with the layer's costs shared out evenly.
    It errs low: the full search does better, and real slices hold less.
    """
    problem = schedule.problem
    *others, last = problem.layers
    is_near_ideal = problem.ideal > (1 - WORTH_SPREADING) * schedule.time
    if problem.ranks == 1 or is_near_ideal or len(others) + slices > MOST_LAYERS:
        return 0.0
    shares: Any = {name: getattr(last, name) / slices for name in (*TIMES, *SIZES)}
    one = Cost(**shares | {"sent": others[-1].sent})
    spread = replace(problem, layers=(*others, *[one] * slices))
    if budget.weights:
        *before, head = budget.weights
        budget = budget._replace(weights=[*before, *[head // slices] * slices])
    time = sketch(Cutter(spread, budget, None), choose_layouts(spread, placement, laps))
    return max(0.0, 1 - time / schedule.time) if schedule.time else 0.0


def repriced(schedule: Schedule, problem: Problem) -> Schedule:
    """Return the same cut, grades and order, lowered and priced for other costs.

    Raise if a layer no longer offers its grade.
    """
    return schedule_of(problem, _cut_of(schedule), schedule.passes, schedule.recompute)


def memory_with(schedule: Schedule, problem: Problem) -> tuple[int, ...]:
    """Return each rank's peak if a schedule's program runs as it is, on layers of other sizes.

    Raise if a layer no longer offers its grade.
    """
    sizes = stage_sizes(problem.choosing(schedule.recompute), _cut_of(schedule), schedule.placement)
    return peak_memory(schedule.program, sizes, schedule.placement)


def usual_memory(problem: Problem) -> int:
    """Return the most that a rank holds under 1F1B, with the leanest of the even cuts."""
    order = alternating(range(problem.ranks, 0, -1), problem.microbatches)
    cuts = usual_cuts(len(problem.layers), problem.ranks)
    return min(max(schedule_of(problem, cut, order).memory) for cut in cuts)


def _free_laps(problem: Problem) -> range:
    most = min(len(problem.layers), MOST_FORWARDS // problem.microbatches) // problem.ranks
    return range(1, min(most, MOST_LAPS) + 1)


def _cut_of(schedule: Schedule) -> tuple[int, ...]:
    return tuple(map(len, schedule.stages))
