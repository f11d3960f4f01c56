"""Fits a schedule to a pipeline's limits. Every rank finds the same one."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagegrad._plan.text import Amount
from stagegrad.pipelining._planning.link import Link
from stagegrad.schedules import Cost, Schedule, planner
from stagegrad.schedules.planner import Budget, Layout
from stagegrad.schedules.problem import Problem

_AS_FAST = 1.02  # less than what measuring can tell apart


class Limits(NamedTuple):
    """Each rank's limits in bytes. None is no limit."""

    memory: list[int] | None = None  # on what a step allocates
    device_memory: list[int] | None = None  # on that and the `resident` of the rank's layers
    reserved: int = 0  # for a step's copy of the batch, which counts against both
    resident: Sequence[int] = ()  # by layer: weights, gradients and the optimizer's state

    def budget(self) -> Budget:
        """Return what is left for a schedule."""
        memory, device_memory = (
            limits and [limit - self.reserved for limit in limits]
            for limits in (self.memory, self.device_memory)
        )
        return Budget(memory, device_memory, self.resident if device_memory else ())


def fit_within(
    costs: Sequence[Cost], ranks: int, microbatches: int, link: Link, limits: Limits, tied: int
) -> Schedule:
    """Return the fastest schedule that keeps to the limits, or raise.

    `tied` is the bytes that the first layer and the last share. Unless those two are on one rank,
    their gradient crosses the link twice in each step.
    """
    problem = Problem.parse(costs, ranks, microbatches, **link._asdict())
    return _fit(problem, limits, planner.choose_layouts(problem), tied)


def with_advice(schedule: Schedule, limits: Limits, slices: int) -> Schedule:
    """Note if the step would gain from having its last layer in slices."""
    gain = planner.spreading_gain(schedule, limits.budget(), slices)
    advice = f"With spread_output=True the step would be about {gain:.0%} shorter."
    is_worth = gain >= planner.WORTH_SPREADING
    return dataclasses.replace(schedule, advice=advice) if is_worth else schedule


def refit(schedule: Schedule, costs: Sequence[Cost], link: Link, limits: Limits) -> Schedule:
    """Return a schedule of the same cut and placement for other costs, or raise.

    It has the same grades and order too, if the costs offer them and they keep to the limits.
    """
    problem = Problem.parse(costs, len(schedule.actions), schedule.microbatches, **link._asdict())
    if problem.offers(schedule.recompute):
        same = planner.repriced(schedule, problem)
        if limits.budget().allows(same.memory, same.stages, same.placement):
            return same
    return _fit(problem, limits, [planner.layout_of(schedule)], tied=0)


def checked(schedule: Schedule, costs: Sequence[Cost], limits: Limits) -> Schedule:
    """Return a schedule if it keeps to the limits as it is, on layers of these costs, or raise."""
    problem = dataclasses.replace(schedule.problem, layers=tuple(costs), parameter_copies=0.0)
    budget, peaks = limits.budget(), planner.memory_with(schedule, problem)
    weights = budget.weights_by_rank(schedule.stages, schedule.placement)
    totals = [peak + own for peak, own in zip(peaks, weights, strict=True)]
    needed = {
        name: max(needs)
        for name, needs in (("memory", peaks), ("device_memory", totals))
        if not _only(budget, name).allows(peaks, schedule.stages, schedule.placement)
    }
    if needed:
        raise _does_not_fit("The given schedule", needed, limits, "leave the schedule out")
    return schedule


def _fit(problem: Problem, limits: Limits, layouts: Sequence[Layout], tied: int) -> Schedule:
    cost = functools.partial(_with_ties, tied=tied)
    # The search knows nothing of ties, so layouts with both ends on one rank get a second one.
    joined = [layout for layout in layouts if layout.owners[0] == layout.owners[-1]][:1]

    def best_of(
        layouts: Sequence[Layout], budget: Budget, grades: Sequence[str] | None = None
    ) -> Schedule | None:
        found = planner.fastest(problem, budget, layouts, grades)
        if found and cost(found) > found.time and joined:
            return min(found, planner.fastest(problem, budget, joined, grades) or found, key=cost)
        return found

    budget = limits.budget()
    fastest = best_of(layouts, budget)
    if fastest is None:
        needed = _least_limits(problem, budget, layouts)
        if any(cost.alternatives for cost in problem.layers):
            subject, cures = "Even with recomputation, a step", "more microbatches or more ranks"
        else:
            subject, cures = "A step", "recompute=True, more microbatches or more ranks"
        raise _does_not_fit(subject, needed, limits, f"use {cures}")
    if limits.memory is not None:
        return fastest
    # A search may hold every microbatch for a trifle. Start from twice what 1F1B holds, which
    # fills the bubble on a fast link, and double that until the step is as fast. Nobody asked for
    # that limit, so it is no reason to recompute more.
    most = max(1, 2 * planner.usual_memory(problem))
    while most < max(fastest.memory):
        lean = best_of(layouts, budget._replace(memory=[most] * problem.ranks), fastest.recompute)
        if lean and cost(lean) <= _AS_FAST * cost(fastest):
            return lean
        layouts = [layout for layout in layouts if layout.owners == fastest.placement]
        most *= 2
    return fastest


def _with_ties(schedule: Schedule, tied: int) -> float:
    _, bandwidth = schedule.problem.link(schedule.placement[0], schedule.placement[-1])
    return schedule.time + 2 * tied / bandwidth


def _only(budget: Budget, name: str) -> Budget:
    return budget._replace(device_memory=None) if name == "memory" else budget._replace(memory=None)


def _least_limits(problem: Problem, budget: Budget, layouts: Sequence[Layout]) -> dict[str, int]:
    """Return the limits to raise, and to what, so that a schedule fits at any times."""

    def shortfall(base: Budget, **limits: int) -> int:
        lists: dict[str, Any] = {name: [limit] * problem.ranks for name, limit in limits.items()}
        return planner.shortfall(problem, base._replace(**lists), layouts)

    given = {name: own for name in ("memory", "device_memory") if (own := getattr(budget, name))}
    needed = {
        name: shortfall(_only(budget, name), **{name: 0})
        for name in given
        if shortfall(_only(budget, name)) > 0
    }
    if len(given) == 1 or shortfall(budget, **needed) <= 0:
        return needed
    # Each limit can be kept, but not by the same cut.
    needed = {name: max(own) for name, own in given.items()} | needed
    lacking = max(0, shortfall(budget, **needed))
    return {name: limit + lacking for name, limit in needed.items()}


def _does_not_fit(subject: str, needed: dict[str, int], limits: Limits, cures: str) -> ValueError:
    sizes = {name: size + limits.reserved for name, size in needed.items()}
    wanted = " and ".join(f"{name}={n} ({Amount(n).as_bytes()})" for name, n in sizes.items())
    return ValueError(f"{subject} does not fit in the memory. Give it {wanted}, or {cures}.")
