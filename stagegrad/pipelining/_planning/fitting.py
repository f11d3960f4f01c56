"""Measures a model and its ranks, and fits a schedule that all of them agree on."""

import dataclasses
import functools
import operator
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from stagegrad._partition.layers import Layers
from stagegrad._plan.text import Amount
from stagegrad.pipelining._planning.footprint import footprints
from stagegrad.pipelining._planning.link import Link, measure_link
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.schedules import Cost, Schedule, fit, measure, simulate
from stagegrad.schedules._fit import NoRoomError

_MOST_TRIES = 6
_AS_FAST = 1.02  # less than what measuring can tell apart


def measure_everywhere(
    layers: Layers,
    target: Any,
    loss_fn: Callable[..., Any],
    fuse: bool,
    peers: Peers,
    everyone: Peers,
) -> tuple[list[Cost], Link]:
    """Return the same figures on every rank: the median of each time, and the most of each size.

    All ranks measure at once, so that those that share a machine slow each other as in a step.
    """
    with everyone.together():
        costs = measure(
            **layers.for_measuring(),
            target=target,
            loss_fn=loss_fn,
            device=peers.device,
            fuse=fuse,
            progress=everyone.rank == 0,
        )
    costs = [_merged(column) for column in zip(*everyone.gather(costs), strict=True)]
    with torch.inference_mode(False), torch.enable_grad():
        link = measure_link(peers, max(cost.sent for cost in costs))
    return costs, everyone.gather(link)[0]


def _merged(costs: Sequence[Cost]) -> Cost:
    merged: dict[str, Any] = {}
    for field in dataclasses.fields(Cost):
        values = [getattr(cost, field.name) for cost in costs]
        merged[field.name] = statistics.median(values) if field.type is float else max(values)
    return Cost(**merged)


class Room(NamedTuple):
    """Each rank's limit, and the bytes of it that a step's copy of the batch takes."""

    limits: list[int] | None
    reserved: int = 0

    def shortfalls(self, schedule: Schedule) -> list[int]:
        """Return by how much each rank is over its limit, or under it."""
        pairs = zip(footprints(schedule), self.limits, strict=True) if self.limits else ()
        return [need + self.reserved - most for need, most in pairs]

    def holds(self, schedule: Schedule) -> bool:
        """Whether a step keeps to the limits."""
        return all(over <= 0 for over in self.shortfalls(schedule))

    def checked(self, schedule: Schedule) -> Schedule:
        """Return a schedule that fits, and refuse any other."""
        if self.holds(schedule):
            return schedule
        needed = max(footprints(schedule)) + self.reserved
        raise ValueError(
            f"A step does not fit in the memory. Give it memory={needed} "
            f"({Amount(needed).as_bytes()}), or use more microbatches, checkpoints or more ranks."
        )


def fit_within(
    costs: list[Cost], ranks: int, microbatches: int, link: Link, room: Room, tied: int
) -> Schedule:
    """Return the fastest schedule whose footprint fits.

    `tied` is the bytes that the first layer and the last share. Unless those two are on one rank,
    their gradient crosses the link twice in each step.
    """

    def cost(schedule: Schedule) -> float:
        is_apart = schedule.placement[0] != schedule.placement[-1]
        return schedule.time + 2 * is_apart * (tied / link.bandwidth if link.bandwidth else 0.0)

    search = functools.partial(fit, costs, ranks, microbatches, **link._asdict())
    within = functools.partial(_tightened, room=room) if room.limits else _unhoarded
    found = [within(search)]
    if cost(found[0]) > found[0].time and len(costs) >= 2 * ranks:
        found.append(within(functools.partial(search, placement="v", stages_per_rank=2)))
    if fitting := list(filter(room.holds, found)):
        return min(fitting, key=cost)
    # Without the times, which are noisy, so that the memory that an error names will do.
    sizes = [dataclasses.replace(one, forward=1, input_pass=1, weight_pass=1) for one in costs]
    lean = _nearest(functools.partial(fit, sizes, ranks, microbatches), [0] * ranks)
    cut = {"stages": lean.stages, **link._asdict()}
    return room.checked(simulate(costs, ranks, microbatches, lean.actions, **cut))


def _unhoarded(search: Callable[..., Schedule]) -> Schedule:
    """Without a limit a plan may hold every microbatch. Take a leaner one if it is as fast."""
    fastest = search()
    costs = fastest._problem.layers
    # About twice what 1F1B holds, which is enough to fill the bubble on a fast link.
    ample = sum(2 * max(c.held_after_forward, c.held_after_input) + c.sent for c in costs)
    ample += max(cost.transient for cost in costs)
    if max(fastest.memory) <= ample:
        return fastest
    lean = _nearest(search, [ample] * len(fastest.memory))
    return lean if lean.time <= _AS_FAST * fastest.time else fastest


def _tightened(search: Callable[..., Schedule], room: Room) -> Schedule:
    """Lower the plan's limits until there is room for the messages too, or they go no lower."""
    limits = room.limits or []
    for attempt in range(_MOST_TRIES):
        schedule = _nearest(search, limits)
        if room.holds(schedule) or any(map(operator.gt, schedule.memory, limits)):
            break
        # Another order has other margins, so each try leaves more to spare.
        limits = [
            max(0, min(limit, planned - over - max(0, over) * attempt))
            for limit, planned, over in zip(
                limits, schedule.memory, room.shortfalls(schedule), strict=True
            )
        ]
    return schedule


def _nearest(search: Callable[..., Schedule], limits: Sequence[int]) -> Schedule:
    try:
        return search(memory=limits)
    except NoRoomError as error:
        return search(memory=error.needed)
