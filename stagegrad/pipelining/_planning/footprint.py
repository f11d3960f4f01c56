"""The most that a step allocates on each rank, with the messages that the plan leaves out."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from stagegrad.pipelining._runtime.itinerary import SENDS_KEPT, Itinerary, itineraries
from stagegrad.schedules import Cost, Schedule


class _Sizes:
    """One stage's bytes for one microbatch."""

    def __init__(self, layers: Sequence[Cost], given: int) -> None:
        self.input, self.output = given, layers[-1].sent
        forward = [cost.held_after_forward for cost in layers]
        if forward[0] < layers[0].sent:  # it may write to its input, which is then copied
            forward[0] += given
        waiting = [cost.held_after_input for cost in layers]
        self.after_forward, self.after_input = sum(forward), sum(waiting)
        self.transient = max(cost.transient for cost in layers)
        # While B is in a layer, those before it are as F left them, and those after it wait for W.
        self.during = {"I": 0, "B": 0}
        left = self.after_input
        for cost, so_far, own in zip(layers, accumulate(forward), forward, strict=True):
            left -= cost.held_after_input
            whole = so_far + cost.transient + self.output - self.after_forward
            split = whole + max(0, cost.held_after_input - own) + left
            self.during = {"I": max(self.during["I"], split), "B": max(self.during["B"], whole)}


def footprints(schedule: Schedule) -> list[int]:
    """Return bytes that no rank exceeds under `FittedSchedule`, by the schedule's own costs."""
    costs = schedule._problem.layers
    sizes = [
        _Sizes([costs[i] for i in layers], costs[layers[0] - 1].sent if layers[0] else 0)
        for layers in schedule.stages
    ]
    return [_peak(itinerary, sizes) for itinerary in itineraries(schedule)]


def _peak(itinerary: Itinerary, sizes: list[_Sizes]) -> int:
    held = peak = posted = 0
    leaving: deque[int] = deque()
    until_weight_pass: dict[tuple[int, int], int] = {}
    for leg in itinerary.legs:
        for index, kind, _ in itinerary.receives[posted : leg.ahead]:
            held += sizes[index].input if kind == "F" else sizes[index].output
        posted = leg.ahead
        stage, key, made = sizes[leg.stage], (leg.stage, leg.microbatch), 0
        if leg.kind == "F":
            held += stage.after_forward
            peak = max(peak, held + stage.transient)
            until_weight_pass[key] = stage.input if leg.due else 0
            made = stage.output if leg.sends else 0  # a copy, if it is not laid out as agreed
        elif leg.kind == "W":
            peak = max(peak, held + stage.transient + (0 if leg.stage else stage.during["B"]))
            held -= until_weight_pass.pop(key)
        else:
            peak = max(peak, held + stage.during[leg.kind])
            freed = stage.after_forward + stage.output + until_weight_pass.pop(key)
            if leg.kind == "I":  # the graph keeps its input, and the first stage keeps everything
                until_weight_pass[key] = stage.after_input + stage.input if leg.stage else freed
            held += until_weight_pass.get(key, 0) - freed
            made = stage.input
        held += made
        peak = max(peak, held)
        if leg.sends:
            leaving.append(made)
            held -= leaving.popleft() if len(leaving) > SENDS_KEPT else 0
    return peak
