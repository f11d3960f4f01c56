"""simulate: the step of a given cut and order."""

import numbers
from collections.abc import Iterable, Sequence

from stagegrad._numbers import to_count
from stagegrad.schedules._cost import Cost
from stagegrad.schedules._named import find_named
from stagegrad.schedules._notation import parse_cut, parse_order
from stagegrad.schedules._schedule import Schedule, schedule_of
from stagegrad.schedules.problem import MOST_LAYERS, Problem, check_forwards, even_cut


def _even(layers: int, stages: object) -> tuple[int, ...]:
    count = to_count(stages, "stages", MOST_LAYERS)
    if count > layers:
        raise ValueError(f"There are fewer layers ({layers}) than the order has stages ({count})")
    return even_cut(layers, count)


def simulate(
    layers: Iterable[Cost],
    ranks: int,
    microbatches: int,
    order: str | type | Iterable[Iterable[object]],
    *,
    stages: int | Sequence[Sequence[int]] | None = None,
    latency: float | Sequence[float] = 0.0,
    overhead: float = 0.0,
    bandwidth: float | Sequence[float | None] | None = None,
    parameter_copies: float = 0.0,
) -> Schedule:
    """Work out the time and the memory of a given cut and order.

    Args:
        layers: One `Cost` for each layer. It is priced as given, and its alternatives are not.
        ranks: The number of ranks in the pipeline.
        microbatches: The number of microbatches in a step.
        order: One of torch's schedules, as its class or its name, such as "1F1B" or
            "ZBVZeroBubble". Or each rank's actions, such as the rows of a CSV file.
        stages: Each stage's layer indices, or a number of stages to cut evenly. By default the
            cut is even, and a named schedule that takes several stages a rank gets two.
        latency: As for `fit`.
        overhead: As for `fit`.
        bandwidth: As for `fit`.
        parameter_copies: As for `fit`.
    """
    problem = Problem.parse(
        layers, ranks, microbatches, latency, overhead, bandwidth, parameter_copies
    )
    count, cut = len(problem.layers), None
    if stages is not None:
        is_count = isinstance(stages, numbers.Number)
        cut = _even(count, stages) if is_count else parse_cut(stages, count)
    if not isinstance(order, str | type):
        rows = parse_order(order, problem.ranks)
        cut = cut or _even(count, 1 + max(stage for row in rows for stage, _, _ in row))
        return schedule_of(problem, cut, rows)

    named = find_named(order if isinstance(order, str) else order.__name__)
    cut = cut or _even(count, problem.ranks * (1 if named.shape == "line" else 2))
    laps, extra = divmod(len(cut), problem.ranks)
    if extra:
        raise ValueError(f"{named.name} cannot share {len(cut)} stages evenly among {ranks} ranks")
    check_forwards(len(cut), problem.microbatches)
    return schedule_of(problem, cut, named.order(problem.ranks, laps, problem.microbatches))
