"""Where a rank's receives go among its passes.

Note [One order of messages]

NCCL matches a send to a receive by order alone, and a rank's messages may share one stream, on
which each waits for its peer. So all the passes of a step get one order, that of their planned
ends, and every rank posts its sends and its receives in the order of the passes that make them.
The earliest message that is outstanding then has both of its ends posted, and nothing deadlocks.

A receive is posted ahead of the pass during which the plan has it sent. Any later, gloo would not
begin the transfer in time; any earlier, the buffer would take memory for nothing.
"""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from stagegrad.schedules import Schedule
from stagegrad.schedules._notation import parse_order
from stagegrad.schedules._replay import Action

# Only waiting shows that a send is over. A rank waits for one when it has posted this many more.
SENDS_KEPT = 2


class Leg(NamedTuple):
    """One pass of a rank."""

    stage: int
    kind: str  # F, I, W or B
    microbatch: int
    turn: int  # its place among the passes of all ranks
    due: int  # if its input is a message, how many of the receives lead up to that one
    ahead: int  # how many of the receives come before its send
    sends: bool


class Itinerary(NamedTuple):
    """All that one rank does in a step."""

    legs: list[Leg]
    receives: list[Action]  # the pass that each feeds, with I for B too


def itineraries(schedule: Schedule, *, has_backward: bool = True) -> list[Itinerary]:
    """Return each rank's itinerary."""
    owners = schedule.placement
    found = [Itinerary([], []) for _ in schedule.actions]
    places: dict[Action, int] = {}
    for turn, action in enumerate(_by_planned_end(schedule)):
        stage, kind, microbatch = action
        if kind != "F" and not has_backward:
            continue
        legs, receives = found[owners[stage]]
        fed = _fed_by(action, len(owners))
        sends = fed is not None and owners[fed[0]] != owners[stage]
        due = places.pop(_as_input(action), 0)
        legs.append(Leg(stage, kind, microbatch, turn, due, len(receives), sends))
        if sends and fed is not None:
            theirs = found[owners[fed[0]]].receives
            theirs.append(fed)
            places[fed] = len(theirs)
    return found


def _as_input(action: Action) -> Action:
    stage, kind, microbatch = action
    return stage, "I" if kind == "B" else kind, microbatch


def _fed_by(action: Action, stages: int) -> Action | None:
    """Return the pass of another stage that takes this one's result."""
    stage, kind, microbatch = _as_input(action)
    neighbour = stage + 1 if kind == "F" else stage - 1
    return (neighbour, kind, microbatch) if kind != "W" and 0 <= neighbour < stages else None


def _by_planned_end(schedule: Schedule) -> Iterator[Action]:
    """Yield every pass after the one that feeds it, which sorting would not for passes of 0 s."""
    rows, count = parse_order(schedule.actions, len(schedule.actions)), len(schedule.stages)
    unfed = {fed for row in rows for action in row if (fed := _fed_by(action, count))}
    ready: list[tuple[float, int, int]] = []
    blocked: dict[Action, tuple[float, int, int]] = {}

    def offer(rank: int, position: int) -> None:
        if position < len(rows[rank]):
            entry = schedule._spans[rank][position][1], rank, position
            if (wanted := _as_input(rows[rank][position])) in unfed:
                blocked[wanted] = entry
            else:
                heapq.heappush(ready, entry)

    for rank in range(len(rows)):
        offer(rank, 0)
    while ready:
        _, rank, position = heapq.heappop(ready)
        yield rows[rank][position]
        if fed := _fed_by(rows[rank][position], count):
            unfed.remove(fed)
            if fed in blocked:
                heapq.heappush(ready, blocked.pop(fed))
        offer(rank, position + 1)
