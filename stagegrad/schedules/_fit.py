"""fit: the cut, the placement and the order, under a limit on memory."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from stagegrad._engine.arguments import to_flag
from stagegrad._numbers import to_limits
from stagegrad._plan.text import Amount
from stagegrad.schedules._cost import Cost
from stagegrad.schedules._schedule import Schedule
from stagegrad.schedules.planner import Budget, choose_layouts, fastest, shortfall
from stagegrad.schedules.problem import Problem


class DoesNotFitError(ValueError):
    """No schedule fits the limit. `needed` is a limit for each rank under which one does."""

    needed: tuple[int, ...] = ()


def fit(
    layers: Iterable[Cost],
    ranks: int,
    microbatches: int,
    latency: float | Sequence[float] = 0.0,
    overhead: float = 0.0,
    memory: float | str | Sequence[float | str] | None = None,
    *,
    bandwidth: float | Sequence[float | None] | None = None,
    parameter_copies: float = 0.0,
    placement: str | None = None,
    stages_per_rank: int | None = None,
    recompute: bool = True,
) -> Schedule:
    """Search for the fastest cut, placement, recomputation and order that fit the memory.

    The search takes a fixed number of steps, so the same arguments give the same schedule on
    every machine. It is never slower than a named schedule of torch's, cut evenly, that fits.

    Args:
        layers: One `Cost` for each layer, as from `measure`.
        ranks: The number of ranks in the pipeline.
        microbatches: The number of microbatches in a step.
        latency: The seconds that any message between two ranks takes: one number, or one for each
            hop from a rank to the next, the last of which leads back to the first rank.
        overhead: The seconds that each pass of a stage takes beyond its layers' own.
        memory: The most bytes on a rank: one number or a size such as "80GiB", one for each rank,
            or None for no limit.
        bandwidth: Bytes a second, for all hops or for each. With it a message also takes
            `Cost.sent / bandwidth`, during which others in its direction queue.
        parameter_copies: How many times `Cost.parameters` counts against the memory. Float32
            weights with their gradients and Adam's state are 4.
        placement: "line", "v" or "loop", to rule out the others.
        stages_per_rank: A number of stages for each rank. By default 1 to 8 are tried.
        recompute: Whether to choose among the layers' `alternatives`, where memory is short.

    Raises:
        ValueError: If nothing fits. The message gives the least memory that would do.
    """
    problem = Problem.parse(
        layers, ranks, microbatches, latency, overhead, bandwidth, parameter_copies
    )
    cures = "smaller microbatches or more ranks"
    has_alternatives = any(cost.alternatives for cost in problem.layers)
    if not to_flag(recompute, "recompute"):
        layers = (replace(cost, alternatives=()) for cost in problem.layers)
        problem = replace(problem, layers=tuple(layers))
        cures = f"recompute=True, {cures}" if has_alternatives else cures
    cures = cures if has_alternatives else f"checkpoints, {cures}"
    budget = Budget(to_limits(memory, "memory", problem.ranks))
    layouts = choose_layouts(problem, placement, stages_per_rank)
    if schedule := fastest(problem, budget, layouts):
        return schedule
    raise _does_not_fit(budget.memory or (), shortfall(problem, budget, layouts), cures)


def _does_not_fit(limits: Sequence[int], lacking: int, cures: str) -> DoesNotFitError:
    needed = tuple(limit + lacking for limit in limits)
    if len(set(needed)) == 1:
        cure = f"memory={needed[0]} ({Amount(needed[0]).as_bytes()})"
    else:
        cure = f"{Amount(lacking).as_bytes()} more on each rank, memory={list(needed)}"
    error = DoesNotFitError(
        f"No schedule fits the memory, even with one microbatch at a time. The least that would "
        f"do is {cure}. Or use {cures}."
    )
    error.needed = needed
    return error
