"""Times the steps of several pipelines in turn, and the passes inside each step."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from common.by_hand import ByHand, Uncut
from common.clock import now
from common.launch import gather
from common.text import Batch
from stagegrad.pipelining import Pipeline, TimedPass

Runner = ByHand | Uncut | Pipeline


@dataclass
class Step:
    """A step's length, and each rank's passes, in seconds from its start."""

    seconds: float
    ranks: list[list[TimedPass]]


class Stopwatch:
    """Times a pipeline's steps."""

    def __init__(self, pipeline: Runner, device: torch.device, *, passes: bool) -> None:
        self._pipeline, self._device = pipeline, device
        self._passes: list[TimedPass] = []
        for stage in pipeline.stages if passes and isinstance(pipeline, ByHand) else []:
            stage.register_pass_hook(self._passes.append)

    def step(self, batch: Batch) -> Step:
        """Run a step on all the ranks. It lasts until the slowest is done."""
        self._passes.clear()
        self._pipeline.zero_grad()
        dist.barrier()
        origin = now(self._device)
        self._pipeline.step(*batch)
        seconds = max(gather(now(self._device) - origin))
        if isinstance(self._pipeline, Pipeline):
            return Step(seconds, self._pipeline.timeline())
        own = [replace(p, start=p.start - origin, end=p.end - origin) for p in self._passes]
        return Step(seconds, gather(own))


def race(
    pipelines: Mapping[str, Runner],
    batch: Batch,
    rounds: int,
    device: torch.device,
    *,
    passes: bool = False,
) -> dict[str, list[Step]]:
    """Return each pipeline's steps. They take turns, in an order that alternates.

    With `passes`, each F, B and W is timed too, which on a GPU means waiting for it.
    """
    for pipeline in pipelines.values():
        pipeline.step(*batch)  # the first step also exchanges shapes
    watches = {name: Stopwatch(one, device, passes=passes) for name, one in pipelines.items()}
    steps: dict[str, list[Step]] = {name: [] for name in watches}
    for turn in range(rounds):
        for name in reversed(watches) if turn % 2 else watches:
            steps[name].append(watches[name].step(batch))
    return steps


def typical(steps: Sequence[Step]) -> Step:
    """Return the step of median length."""
    return sorted(steps, key=lambda step: step.seconds)[len(steps) // 2]


def paired_ratio(steps: Sequence[Step], baseline: Sequence[Step]) -> float:
    """Return the median, over the rounds, of a step's time to the baseline's."""
    return statistics.median(a.seconds / b.seconds for a, b in zip(steps, baseline, strict=True))
