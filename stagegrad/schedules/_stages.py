"""What the stages of a cut take, in time and in bytes, given their layers' costs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from stagegrad.schedules._cost import Cost
from stagegrad.schedules.problem import Problem
from stagegrad.schedules.program import Kind

_TICKS = 2**40  # in all of a step's work and messages: precise, and far from overflowing
_SLOWEST = 16  # times as many, with the slowest of the alternatives


class Ticks:
    """The whole numbers in which the search counts a problem's time."""

    def __init__(self, problem: Problem) -> None:
        latency, bandwidth = problem.worst_link()

        def total(costs: Iterable[Cost]) -> float:
            return math.fsum(
                seconds + problem.overhead
                for c in costs
                for seconds in (
                    c.forward,
                    c.input_pass,
                    c.weight_pass,
                    latency + c.sent / bandwidth,
                )
            )

        # Alternatives leave the unit alone if they can, so that offering them changes no tie.
        slowest = (max(c.by_grade.values(), key=lambda c: c.time) for c in problem.layers)
        self._seconds = max(total(problem.layers), total(slowest) / _SLOWEST) or 1.0
        self._ticks = _TICKS // problem.microbatches

    def of(self, seconds: float) -> int:
        """Convert a time."""
        return round(seconds / self._seconds * self._ticks)

    def per_byte(self, bandwidth: float) -> float:
        """Convert a bandwidth. A transfer takes its size times this, rounded down."""
        return min(1 / bandwidth / self._seconds, 1.0) * self._ticks

    def seconds(self, ticks: int) -> float:
        """Convert a time back."""
        return ticks / self._ticks * self._seconds


class StageTimes(NamedTuple):
    """One stage's times for one microbatch."""

    took: dict[Kind, float]  # with the overhead
    transfer: float  # for which a message to or from the next stage holds the link
    latency: float  # from then until it arrives


class StageSizes(NamedTuple):
    """One stage's bytes for one microbatch, apart from the values that it reads and writes."""

    change: dict[Kind, int]  # in what it holds, by the end of a pass
    rise: dict[Kind, int]  # the most during a pass, over what it held before
    output: int  # the value that it passes on, and so that one's gradient
    resident: int  # for the whole step


def _layers(problem: Problem, cut: Sequence[int]) -> Iterator[tuple[Cost, ...]]:
    return (problem.layers[start:stop] for start, stop in pairwise(accumulate(cut, initial=0)))


def stage_times(
    problem: Problem, cut: Sequence[int], owners: Sequence[int], ticks: Ticks | None = None
) -> list[StageTimes]:
    """Add up each stage's times, in seconds or in `ticks`."""
    convert = ticks.of if ticks else float
    stages = []
    for index, layers in enumerate(_layers(problem, cut)):
        forward = math.fsum(convert(cost.forward) for cost in layers)
        input_pass = math.fsum(convert(cost.input_pass) for cost in layers)
        weight_pass = math.fsum(convert(cost.weight_pass) for cost in layers)
        if index == 0:  # nobody waits for its input pass, so all its work is left for W
            input_pass, weight_pass = 0.0, input_pass + weight_pass
        work = {
            Kind.FORWARD: forward,
            Kind.INPUT: input_pass,
            Kind.WEIGHT: weight_pass,
            Kind.WHOLE: input_pass + weight_pass,
        }
        took = {kind: time + convert(problem.overhead) for kind, time in work.items()}
        latency, bandwidth = problem.link(owners[index], owners[min(index + 1, len(cut) - 1)])
        sent = layers[-1].sent
        transfer = int(sent * ticks.per_byte(bandwidth)) if ticks else sent / bandwidth
        stages.append(StageTimes(took, transfer, convert(latency)))
    return stages


def stage_sizes(problem: Problem, cut: Sequence[int], owners: Sequence[int]) -> list[StageSizes]:
    """Add up each stage's bytes. `Chain` in _search/chain.pyx does the same for the search."""
    stages: list[StageSizes] = []
    has_working_memory = problem.has_working_memory
    for index, layers in enumerate(_layers(problem, cut)):
        given = stages[-1].output if index else 0
        output = layers[-1].sent if index + 1 < len(cut) else 0
        forward = [cost.held_after_forward for cost in layers]
        if forward[0] < layers[0].sent:  # it may write to its input, which is then copied
            forward[0] += given
        after_forward = sum(forward)
        after_input = waiting = sum(cost.held_after_input for cost in layers)
        # While a pass is in a layer, those before it are as F left them. In an input pass those
        # after it wait for W.
        whole_peak = input_peak = 0
        for cost, so_far, own in zip(layers, accumulate(forward), forward, strict=True):
            waiting -= cost.held_after_input
            peak = so_far + cost.transient
            whole_peak = max(whole_peak, peak)
            input_peak = max(input_peak, peak + max(0, cost.held_after_input - own) + waiting)
        if not has_working_memory:
            input_peak = max(after_forward, after_input)
        weight_rise = max(cost.transient for cost in layers)
        if index == 0:  # its input pass only keeps the gradient for W, which does all the work
            input_peak, weight_rise = after_forward, whole_peak - after_forward
            after_input = after_forward + output
        after_input += given  # a leaf, which the graph keeps until W whether or not W reads it
        held = after_forward + (given if index and owners[index - 1] != owners[index] else 0)
        change = {
            Kind.FORWARD: held,
            Kind.INPUT: after_input - held,
            Kind.WEIGHT: -after_input,
            Kind.WHOLE: -held,
        }
        rise = {
            Kind.FORWARD: whole_peak,
            Kind.INPUT: input_peak - after_forward,
            Kind.WEIGHT: weight_rise,
            Kind.WHOLE: whole_peak - after_forward,
        }
        stages.append(StageSizes(change, rise, output, sum(map(problem.resident, layers))))
    return stages


def lower_bound(
    stages: Sequence[StageTimes],
    owners: Sequence[int],
    microbatches: int,
    backward: Kind = Kind.INPUT,
) -> float:
    """Return a time that no order can beat, in any memory.

    With `backward=Kind.WHOLE` it holds only for orders that split no backward pass.
    """
    forwards = [stage.took[Kind.FORWARD] for stage in stages]
    # The first stage ends a microbatch's path, with all of its backward pass.
    urgent = [stage.took[backward if index else Kind.WHOLE] for index, stage in enumerate(stages)]
    before, after = [0.0], [0.0]  # from the start to a stage's F, and from its I to the end
    for index, stage in enumerate(stages[:-1]):
        before.append(before[-1] + forwards[index] + stage.transfer + stage.latency)
        after.append(after[-1] + urgent[index] + stage.transfer + stage.latency)
    round_trip = before[-1] + forwards[-1] + urgent[-1] + after[-1]
    bound = 0.0
    work, on_path = dict.fromkeys(owners, 0.0), dict.fromkeys(owners, 0.0)
    for index in reversed(range(len(stages))):
        # Each sum covers this stage and the later ones on its rank.
        rank, stage = owners[index], stages[index]
        work[rank] += forwards[index] + stage.took[Kind.WHOLE]
        on_path[rank] += forwards[index] + urgent[index]
        bound = max(
            bound,
            before[index] + microbatches * work[rank],
            before[index] + microbatches * on_path[rank] + after[index],
            round_trip + (microbatches - 1) * max(forwards[index], urgent[index], stage.transfer),
        )
    return bound
