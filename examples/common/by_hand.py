"""A rank's share of a pipeline that is cut by hand, on one of torch's schedules."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from common import gpt
from common.torch_stage import TorchStage
from stagegrad.pipelining import PipelineStage


@dataclass(frozen=True)
class Variant:
    """A schedule, and the class of its stages."""

    schedule: Callable[..., Any]
    stage: Callable[..., Any]
    shape: str  # of its placement: "line", "loop" or "v"

    def stage_count(self, ranks: int) -> int:
        return ranks if self.shape == "line" else 2 * ranks

    def stages_of(self, rank: int, ranks: int) -> list[int]:
        second = {"line": [], "loop": [rank + ranks], "v": [2 * ranks - 1 - rank]}
        return [rank, *second[self.shape]]


BASELINE, INTERLEAVED, TORCH = "torch 1F1B", "torch interleaved", "torch ZBV"
OURS, FUSED = "stagegrad ZBV", "stagegrad ZBV, fused"
VARIANTS = {
    BASELINE: Variant(pipelining.Schedule1F1B, TorchStage, "line"),
    INTERLEAVED: Variant(pipelining.ScheduleInterleaved1F1B, TorchStage, "loop"),
    TORCH: Variant(pipelining.ScheduleZBVZeroBubble, TorchStage, "v"),
    # The stage's class is all that changes.
    OURS: Variant(pipelining.ScheduleZBVZeroBubble, PipelineStage, "v"),
    FUSED: Variant(pipelining.ScheduleZBVZeroBubble, partial(PipelineStage, fuse=True), "v"),
}


class ByHand(nn.ModuleList):
    """Runs this rank's stages of `parts`, the model as a sequence of stages."""

    def __init__(
        self,
        parts: nn.Sequential,
        variant: Variant,
        microbatches: int,
        device: torch.device,
        loss_fn: Callable[[Tensor, Tensor], Tensor] = gpt.cross_entropy,
    ) -> None:
        own = variant.stages_of(dist.get_rank(), dist.get_world_size())
        super().__init__(parts[index].to(device) for index in own)
        self.stages = [variant.stage(parts[index], index, len(parts), device) for index in own]
        stages = self.stages if len(own) > 1 else self.stages[0]
        self._schedule = variant.schedule(stages, microbatches, loss_fn=loss_fn)

    def step(self, x: Tensor, target: Tensor) -> None:
        """Add a batch's gradients to `.grad`."""
        self._schedule.step(
            *([x] if self.stages[0].is_first else []),
            target=target if self.stages[-1].is_last else None,
            return_outputs=False,
        )


class Uncut(nn.ModuleList):
    """The ideal step: each rank takes its share of the microbatches through the whole model."""

    def __init__(self, model: nn.Module, microbatches: int) -> None:
        super().__init__([model])
        self._count = microbatches

    def step(self, x: Tensor, target: Tensor) -> None:
        """Add this rank's microbatches' gradients to `.grad`."""
        parts = list(zip(x.chunk(self._count), target.chunk(self._count), strict=True))
        for rows, labels in parts[dist.get_rank() :: dist.get_world_size()]:
            torch.autograd.backward(gpt.cross_entropy(self[0](rows), labels) / self._count)


def evenly_cut(config: gpt.Config, name: str, device: torch.device) -> ByHand:
    """Return a GPT under one of the `VARIANTS`, with as many blocks in each stage."""
    parts = gpt.build(config, VARIANTS[name].stage_count(dist.get_world_size()))
    return ByHand(parts, VARIANTS[name], config.microbatches, device)
