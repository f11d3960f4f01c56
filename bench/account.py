"""Where a step's time beyond the ideal step goes.

The plan's order is replayed on paper with messages that take no time: first with each pass's median
time, then with its time in one step, and then also with the runtime's usual gap between passes.
Each part is what one of these adds to the one before.
"""

import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise

from common.race import Step

from stagegrad.schedules import Schedule
from stagegrad.schedules.program import Compute, Value


def _passes(schedule: Schedule) -> list[Compute]:
    rows = schedule.program.instructions
    return [one for row in rows for one in row if isinstance(one, Compute)]


def _durations(schedule: Schedule, step: Step) -> dict[Compute, float]:
    times = (one.end - one.start for row in step.ranks for one in row)
    return dict(zip(_passes(schedule), times, strict=True))


def _replayed(schedule: Schedule, durations: Mapping[Compute, float], gap: float = 0.0) -> float:
    clocks = [0.0] * len(schedule.actions)
    ready: dict[Value, float] = {}
    for one in sorted(durations, key=lambda one: one.turn):
        rank = schedule.placement[one.stage]
        start = max(clocks[rank] + gap, ready[one.reads] if one.reads else 0.0)
        clocks[rank] = start + durations[one]
        if one.writes:
            ready[one.writes] = clocks[rank]
    return max(clocks)


def _lengths(schedule: Schedule, step: Step, usual: Mapping[Compute, float]) -> dict[str, float]:
    """Return the step's length with each part, and with all the parts before it."""
    durations = _durations(schedule, step)
    work = sum(durations.values())
    busy = work / len(step.ranks)
    gap = statistics.median(b.start - a.end for row in step.ranks for a, b in pairwise(row))
    return {
        "Passes, beyond the ideal step's": busy,
        "The planned bubble": busy / (1 - schedule.bubble),
        "Passes whose usual times are not the plan's": (
            _replayed(schedule, usual) * work / sum(usual.values())
        ),
        "Passes that vary from step to step": _replayed(schedule, durations),
        "The runtime's work between passes": _replayed(schedule, durations, gap),
        "Waiting for messages": max(row[-1].end for row in step.ranks),
        "Checks and exchanges at the two ends": step.seconds,
    }


def parts(schedule: Schedule, steps: Sequence[Step], ideals: Sequence[Step]) -> dict[str, float]:
    """Return each part's median, in percent of the ideal step that ran beside it."""
    each = [_durations(schedule, step) for step in steps]
    usual = {one: statistics.median(durations[one] for durations in each) for one in each[0]}
    shares: dict[str, list[float]] = {}
    for step, ideal in zip(steps, ideals, strict=True):
        before = ideal.seconds
        for name, length in _lengths(schedule, step, usual).items():
            shares.setdefault(name, []).append(100 * (length - before) / ideal.seconds)
            before = length
    return {name: statistics.median(found) for name, found in shares.items()}
