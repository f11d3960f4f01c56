"""The grades that are worth a layer's while, and the order in which they pay off."""

from collections.abc import Sequence
from itertools import pairwise

from stagegrad.schedules._cost import GRADES, Cost


def least_grade(cost: Cost) -> str:
    """Return the grade at which a layer recomputes the least."""
    return min(cost.by_grade, key=GRADES.index)


def useful_costs(cost: Cost) -> list[Cost]:
    """Return a layer's costs from its least grade on, each holding less than the one before."""
    first = cost.by_grade[least_grade(cost)]
    leanest_first = sorted(
        cost.by_grade.values(),
        key=lambda one: (one.held_after_forward, one.time, GRADES.index(one.recompute)),
    )
    useful: list[Cost] = []
    for one in leanest_first:
        if one.held_after_forward < first.held_after_forward and not any(
            leaner.time < one.time and _peak(leaner) <= _peak(one) for leaner in useful
        ):
            useful.append(one)
    return [first, *reversed(useful)]


def order_savings(layers: Sequence[Sequence[Cost]]) -> list[int]:
    """Return the layer of each step to a leaner cost, by the time that it takes for a byte.

    Among equals the earlier layer goes first: when it recomputes, the later ones hold nothing.
    """
    priced = []
    for index, costs in enumerate(layers):
        price = 0.0
        for before, after in pairwise(costs):
            saved = max(1, before.held_after_forward - after.held_after_forward)
            price = max(price, (after.time - before.time) / saved)
            priced.append((price, index))
    return [index for _, index in sorted(priced)]


def _peak(cost: Cost) -> int:
    return cost.held_after_forward + cost.transient
