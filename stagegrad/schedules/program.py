"""A schedule, lowered to each rank's instructions.

Note [One order of messages]

NCCL matches a send to a receive by order alone, and a rank's messages may share one stream, on
which each waits for its peer. So all the passes of a step get one order, that of their planned
ends, and every rank posts its sends and its receives in the order of the passes that make them.
The earliest message that is outstanding then has both of its ends posted, and nothing deadlocks.

A receive is posted ahead of the pass during which the plan has it sent. Any later, gloo would not
begin the transfer in time; any earlier, the buffer would take memory for nothing.
"""

import enum
import heapq
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from stagegrad.schedules._notation import parse_order
from stagegrad.schedules._replay import Action
from stagegrad.schedules._schedule import Schedule

# Only waiting shows that a send is over. A rank waits for one when it has posted this many more.
SENDS_KEPT = 2


class Kind(enum.Enum):
    """A kind of pass. Its value is torch's letter."""

    FORWARD = "F"
    INPUT = "I"
    WEIGHT = "W"
    WHOLE = "B"  # the input pass and the weight pass at once


class Value(NamedTuple):
    """The tensors that cross a cut for one microbatch, or their gradients."""

    cut: int  # between this stage and the next
    microbatch: int
    is_gradient: bool


class Compute(NamedTuple):
    """Run a pass."""

    kind: Kind
    stage: int
    microbatch: int
    reads: Value | None
    writes: Value | None
    turn: int  # its place among the passes of all ranks


class Send(NamedTuple):
    """Start to send a value."""

    value: Value
    rank: int


class Receive(NamedTuple):
    """Make room for a value, and start to receive it."""

    value: Value
    rank: int


class Wait(NamedTuple):
    """Wait until a value has been sent or received."""

    value: Value


class Free(NamedTuple):
    """Let go of a value. A stage keeps for itself what its later passes read."""

    value: Value


class Reduce(NamedTuple):
    """End a stage's step, and reduce its gradients among its replicas."""

    stage: int


Instruction: TypeAlias = Compute | Send | Receive | Wait | Free | Reduce


class Program(NamedTuple):
    """One step."""

    instructions: tuple[tuple[Instruction, ...], ...]  # by rank
    microbatches: int
    has_backward: bool


def lower(schedule: Schedule, *, has_backward: bool = True) -> Program:
    """Add the transfers, the frees and the reductions to a schedule's passes."""
    owners = schedule.placement
    rows: list[list[Instruction]] = [[] for _ in schedule.actions]
    leaving: list[deque[Value]] = [deque() for _ in rows]
    passes_left = [schedule.microbatches] * len(owners)
    for turn, (stage, letter, microbatch) in enumerate(_by_planned_end(schedule)):
        kind, rank = Kind(letter), owners[stage]
        if kind is not Kind.FORWARD and not has_backward:
            continue
        row, is_backward = rows[rank], kind is not Kind.FORWARD
        source, target = (stage + 1, stage - 1) if is_backward else (stage - 1, stage + 1)
        reads, writes = (
            Value(min(stage, other), microbatch, is_backward)
            if kind is not Kind.WEIGHT and 0 <= other < len(owners)
            else None
            for other in (source, target)
        )
        if reads and owners[source] != rank:
            row.append(Wait(reads))
        row.append(Compute(kind, stage, microbatch, reads, writes, turn))
        if reads:
            row.append(Free(reads))
        if writes and owners[target] != rank:
            row.append(Send(writes, owners[target]))
            rows[owners[target]].append(Receive(writes, rank))
            leaving[rank].append(writes)
            if len(leaving[rank]) > SENDS_KEPT:
                row += Wait(oldest := leaving[rank].popleft()), Free(oldest)
        if kind in (Kind.WEIGHT, Kind.WHOLE) or not has_backward:
            passes_left[stage] -= 1
            if not passes_left[stage]:
                row.append(Reduce(stage))
    for row, values in zip(rows, leaving, strict=True):
        row += (instruction for value in values for instruction in (Wait(value), Free(value)))
    return Program(tuple(map(tuple, rows)), schedule.microbatches, has_backward)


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
