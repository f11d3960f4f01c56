"""A schedule, lowered to each rank's instructions.

Note [One order of messages]

NCCL matches a send to a receive by order alone, and a rank's messages may share one stream, on
which each waits for its peer. So all the passes of a step get one order, that of their planned
ends, and every rank posts its sends and its receives in the order of the passes that make them.
The earliest message that is outstanding then has both of its ends posted, and nothing deadlocks.

A receive is posted ahead of the pass during which the plan has it sent. Any later, gloo would not
begin the transfer in time; any earlier, the buffer would take memory for nothing. On an accelerator
a receive spins until its message comes, so there it is put off until the order demands it.
"""

import enum
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from stagegrad.schedules._schedule import Schedule

# Only waiting shows that a send is over. A rank waits for one when it has posted this many more.
SENDS_KEPT = 2


class Kind(enum.Enum):
    """A kind of pass. Its value is torch's letter."""

    FORWARD = "F"
    INPUT = "I"
    WEIGHT = "W"
    WHOLE = "B"  # the input pass and the weight pass at once


class Pass(NamedTuple):
    """One stage's work on one microbatch. It prints in torch's notation."""

    stage: int
    kind: Kind
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind.value}{self.microbatch}"


Order: TypeAlias = Sequence[Sequence[Pass]]  # by rank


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


def lower(
    schedule: "Schedule", *, has_backward: bool = True, late_receives: bool = False
) -> Program:
    """Return a schedule's passes with their transfers, frees and reductions.

    With `late_receives`, each receive is posted as late as the one order of messages allows.
    That takes no more memory, but a transfer may then start later than planned.
    """
    program = schedule.program
    if not has_backward:
        rows = program.instructions
        computes = [step for row in rows for step in row if isinstance(step, Compute)]
        forwards = [
            Pass(step.stage, step.kind, step.microbatch)
            for step in sorted(computes, key=lambda step: step.turn)
            if step.kind is Kind.FORWARD
        ]
        program = assemble(forwards, schedule.placement, program.microbatches, has_backward=False)
    if late_receives:
        rows = tuple(tuple(_with_late_receives(row)) for row in program.instructions)
        program = program._replace(instructions=rows)
    return program


def assemble(
    passes: Iterable[Pass],
    owners: Sequence[int],
    microbatches: int,
    *,
    has_backward: bool = True,
    is_draft: bool = False,
) -> Program:
    """Return the program of all ranks' passes, which are given in the order of their ends.

    A draft serves to find that order. It needs only each rank's own passes in turn, and has each
    receive just before its use, so it can be priced but not run.
    """
    rows: list[list[Instruction]] = [[] for _ in set(owners)]
    leaving: list[deque[Value]] = [deque() for _ in rows]
    passes_left = [microbatches] * len(owners)
    for turn, (stage, kind, microbatch) in enumerate(passes):
        rank, is_backward = owners[stage], kind is not Kind.FORWARD
        row = rows[rank]
        source, target = (stage + 1, stage - 1) if is_backward else (stage - 1, stage + 1)
        reads, writes = (
            Value(min(stage, other), microbatch, is_backward)
            if kind is not Kind.WEIGHT and 0 <= other < len(owners)
            else None
            for other in (source, target)
        )
        # This follows the receives since the last pass, so a slow send holds up none of them.
        if len(leaving[rank]) > SENDS_KEPT:
            row += Wait(oldest := leaving[rank].popleft()), Free(oldest)
        if reads and owners[source] != rank:
            if is_draft:
                row.append(Receive(reads, owners[source]))
            row.append(Wait(reads))
        row.append(Compute(kind, stage, microbatch, reads, writes, turn))
        if reads:
            row.append(Free(reads))
        if writes and owners[target] != rank:
            row.append(Send(writes, owners[target]))
            leaving[rank].append(writes)
            if not is_draft:
                rows[owners[target]].append(Receive(writes, rank))
        if kind in (Kind.WEIGHT, Kind.WHOLE) or not has_backward:
            passes_left[stage] -= 1
            if not passes_left[stage]:
                row.append(Reduce(stage))
    for row, values in zip(rows, leaving, strict=True):
        row += (instruction for value in values for instruction in (Wait(value), Free(value)))
    return Program(tuple(map(tuple, rows)), microbatches, has_backward)


def _with_late_receives(row: Iterable[Instruction]) -> Iterator[Instruction]:
    """Put off each receive until its own wait, or the wait or the send of a later message."""
    put_off: dict[Value, Receive] = {}
    for step in row:
        if isinstance(step, Receive):
            put_off[step.value] = step
            continue
        while put_off and (
            isinstance(step, Send) or (isinstance(step, Wait) and step.value in put_off)
        ):
            yield put_off.pop(next(iter(put_off)))
        yield step
