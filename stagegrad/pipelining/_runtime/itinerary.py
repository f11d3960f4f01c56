"""Where a rank's receives go among its passes."""

from typing import NamedTuple, TypeAlias

from stagegrad.schedules import Schedule
from stagegrad.schedules.program import SENDS_KEPT as SENDS_KEPT
from stagegrad.schedules.program import Compute

Action: TypeAlias = tuple[int, str, int]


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


def _by_planned_end(schedule: Schedule) -> list[Action]:
    passes = [s for row in schedule.program.instructions for s in row if isinstance(s, Compute)]
    return [(s.stage, s.kind.value, s.microbatch) for s in sorted(passes, key=lambda s: s.turn)]
