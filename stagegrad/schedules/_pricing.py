"""The interpreter that prices a program: when its passes run, and the bytes that it holds."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from stagegrad.schedules._stages import StageSizes, StageTimes
from stagegrad.schedules.program import (
    Compute,
    Free,
    Kind,
    Pass,
    Program,
    Receive,
    Send,
    Value,
    Wait,
)

Span: TypeAlias = tuple[float, float]  # start, end


class Timing(NamedTuple):
    """When a program's passes run."""

    time: float
    spans: tuple[tuple[Span, ...], ...]  # by rank
    turns: list[Pass]  # of all ranks, by their ends, and each after the one that feeds it


def play(program: Program, stages: Sequence[StageTimes], *, is_draft: bool = False) -> Timing:
    """Run each instruction as soon as its rank is free, or raise if the program deadlocks.

    A draft's receives count as posted in time, which they will be in the finished program.
    """
    step = _Step(program, stages, is_draft)
    ranks = [step.run(rank) for rank in range(len(program.instructions))]
    running: list[tuple[float, int]] = []
    while step.woken or running:
        rank = step.woken.pop() if step.woken else heapq.heappop(running)[1]
        if (end := next(ranks[rank], None)) is not None:
            heapq.heappush(running, (end, rank))
    stuck = []
    for rank, (row, done) in enumerate(zip(program.instructions, step.spans, strict=True)):
        if left := [one for one in row if isinstance(one, Compute)][len(done) :]:
            first = Pass(left[0].stage, left[0].kind, left[0].microbatch)
            stuck.append(f"rank {rank} waits at {first}")
    if stuck:
        raise ValueError(
            f"The order deadlocks: {', '.join(stuck[:8])}. A pass must come after the one that "
            "makes its input, and ranks must not wait for each other in a circle."
        )
    time = max(done[-1][1] for done in step.spans)
    return Timing(time, tuple(map(tuple, step.spans)), step.turns)


class _Step:
    """The ranks and the links during one step."""

    def __init__(self, program: Program, stages: Sequence[StageTimes], is_draft: bool) -> None:
        self._program, self._stages, self._is_draft = program, stages, is_draft
        self._half_posted: dict[Value, float] = {}  # when the first end of a message was posted
        self._transferred: dict[Value, float] = {}
        self._link_free: dict[tuple[int, int], float] = {}  # by sender and receiver
        self._waiting: dict[Value, int] = {}
        self.woken = list(range(len(program.instructions)))
        self.spans: list[list[Span]] = [[] for _ in program.instructions]
        self.turns: list[Pass] = []

    def run(self, rank: int) -> Iterator[float | None]:
        """Pause with the end of each pass before it is over, and with None to wait."""
        clock = 0.0
        available: set[Value | None] = {None}
        arriving: set[Value] = set()
        latest: dict[tuple[int, int], Kind] = {}  # by stage and microbatch
        for step in self._program.instructions[rank]:
            if isinstance(step, Compute):
                kind, key = step.kind, (step.stage, step.microbatch)
                if step.reads not in available or latest.get(key) is not _FOLLOWS[kind]:
                    return
                start, clock = clock, clock + self._stages[step.stage].took[kind]
                yield clock
                latest[key] = kind
                available.add(step.writes)
                self.spans[rank].append((start, clock))
                self.turns.append(Pass(step.stage, kind, step.microbatch))
            elif isinstance(step, Wait):
                value = step.value
                if value not in self._transferred:
                    self._waiting[value] = rank
                    yield None
                latency = self._stages[value.cut].latency if value in arriving else 0.0
                clock = max(clock, self._transferred[value] + latency)
                available.add(value)
            elif isinstance(step, Send):
                self._post(step.value, (rank, step.rank), clock)
            elif isinstance(step, Receive):
                arriving.add(step.value)
                if not self._is_draft:
                    self._post(step.value, (step.rank, rank), clock)

    def _post(self, value: Value, link: tuple[int, int], clock: float) -> None:
        """Post one end of a message. Its transfer needs both ends, and the link."""
        other_end = 0.0 if self._is_draft else self._half_posted.pop(value, None)
        if other_end is None:
            self._half_posted[value] = clock
            return
        start = max(clock, other_end, self._link_free.get(link, 0.0))
        self._transferred[value] = self._link_free[link] = start + self._stages[value.cut].transfer
        if value in self._waiting:
            self.woken.append(self._waiting.pop(value))


_FOLLOWS = {
    Kind.FORWARD: None,
    Kind.INPUT: Kind.FORWARD,
    Kind.WHOLE: Kind.FORWARD,
    Kind.WEIGHT: Kind.INPUT,
}


def peak_memory(
    program: Program, stages: Sequence[StageSizes], owners: Sequence[int]
) -> tuple[int, ...]:
    """Return the most bytes that each rank holds in a training step, whatever the timing."""
    resident = [0] * len(program.instructions)
    for stage, rank in zip(stages, owners, strict=True):
        resident[rank] += stage.resident
    peaks = []
    for row, held in zip(program.instructions, resident, strict=True):
        peak = held
        charged: dict[Value, int] = {}  # an output is not, since its stage's bytes include it
        for step in row:
            made = None
            if isinstance(step, Compute):
                stage = stages[step.stage]
                peak = max(peak, held + stage.rise[step.kind])
                held += stage.change[step.kind]
                made = None if step.kind is Kind.FORWARD else step.writes
            elif isinstance(step, Free):
                held -= charged.pop(step.value, 0)
            elif isinstance(step, Send | Receive):
                # A buffer, or a contiguous copy that takes the value's place.
                peak = max(peak, held + stages[step.value.cut].output)
                made = step.value
            if made and made not in charged:
                charged[made] = stages[made.cut].output
                held += charged[made]
        peaks.append(peak)
    return tuple(peaks)
