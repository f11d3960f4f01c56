"""Steps on 4 and 8 ranks, with emulated compute: layers that sleep for their F, B and W.

The ranks, the messages and the runtimes are real, so this shows what a runtime adds to a plan.
`Pipeline` measures the layers as it would any others. torch's schedules get as many blocks in
each stage. The output layer costs three blocks, and there are two microbatches for each rank.
In a second table it costs eight and has a cross-entropy, with and without `spread_output`.
"""

import time
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import gpt
from common.by_hand import BASELINE, INTERLEAVED, TORCH, VARIANTS, ByHand
from common.launch import launch
from common.race import paired_ratio, race, typical
from torch import Tensor, nn

from bench.harness import markdown
from stagegrad.pipelining import Pipeline
from stagegrad.schedules import simulate

BLOCK = 0.010  # the seconds of each of a block's passes
WIDTH, CLASSES, BLOCKS_PER_RANK, ROUNDS = 1024, 64, 4, 3
NAMES = {BASELINE: "1F1B", INTERLEAVED: "Interleaved1F1B", TORCH: "ZBVZeroBubble"}


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seconds: float) -> Tensor:
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        time.sleep(ctx.seconds)
        return gradients[0], None


class _Sleeper(nn.Module):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.weight = seconds, nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        time.sleep(self.seconds)
        sleep: Any = _Sleep.apply
        output: Tensor = sleep(x, self.seconds) + sleep(self.weight, self.seconds)
        return output


def _rows(device: torch.device) -> list[list[str | float]]:
    ranks = dist.get_world_size()
    blocks, count = BLOCKS_PER_RANK * ranks, 2 * ranks
    batch = torch.ones(count, WIDTH), torch.zeros(count, WIDTH)

    def model() -> nn.Sequential:
        return nn.Sequential(*map(_Sleeper, [0.0, *[BLOCK] * blocks, 3 * BLOCK]))

    ours = Pipeline(model(), batch[0], target=batch[1], loss_fn=F.mse_loss, microbatches=count)
    problem = ours.schedule.problem
    plan = partial(simulate, problem.layers, ranks, count, latency=problem.latency)
    pipelines: dict[str, ByHand | Pipeline] = {}
    planned = {"Pipeline": ours.schedule.time}
    for name, order in NAMES.items():
        stages = VARIANTS[name].stage_count(ranks)
        starts = [1 + stage * blocks // stages for stage in range(1, stages)]
        pipelines[name] = ByHand(
            gpt.cut(model(), starts), VARIANTS[name], count, device, F.mse_loss
        )
        cut = list(map(range, [0, *starts], [*starts, blocks + 2]))
        planned[name] = plan(order, stages=cut, overhead=problem.overhead).time
    steps = race(pipelines | {"Pipeline": ours}, batch, ROUNDS, device)
    return [
        [
            f"{ranks} ranks, {name}",
            typical(own).seconds,
            typical(own).seconds / planned[name],
            paired_ratio(own, steps[BASELINE]),
            planned[name] / planned[BASELINE],
        ]
        for name, own in steps.items()
    ]


def _sleeping_linear(x: Tensor, weight: Tensor, bias: None) -> Tensor:
    """Take eight blocks' time for the whole output layer, and a share of that for a slice."""
    time.sleep(seconds := 8 * BLOCK * len(weight) / CLASSES)
    sleep: Any = _Sleep.apply
    output: Tensor = sleep(x, seconds) @ weight.T + sleep(weight[:, 0], seconds)
    return output


def _spread_rows(device: torch.device) -> list[list[str | float]]:
    ranks = dist.get_world_size()
    x, labels = torch.ones(2 * ranks, WIDTH), torch.arange(2 * ranks)

    def pipeline(is_spread: bool) -> Pipeline:
        blocks = map(_Sleeper, [0.0, *[BLOCK] * BLOCKS_PER_RANK * ranks])
        model = nn.Sequential(*blocks, nn.Linear(WIDTH, CLASSES, bias=False))
        loss: dict[str, Any] = {"target": labels, "loss_fn": F.cross_entropy}
        return Pipeline(model, x, microbatches=len(x), spread_output=is_spread, **loss)

    with mock.patch.object(F, "linear", _sleeping_linear):
        pipelines = {"whole": pipeline(False), "spread": pipeline(True)}
        steps = race(dict(pipelines), (x, labels), ROUNDS, device)
    return [
        [
            f"{ranks} ranks, {name}",
            typical(own).seconds,
            typical(own).seconds / pipelines[name].schedule.time,
            paired_ratio(own, steps["whole"]),
            pipelines[name].schedule.time / pipelines["whole"].schedule.time,
        ]
        for name, own in steps.items()
    ]


def table(device: torch.device) -> str:
    """Return a row for each schedule on each number of ranks. They run on the CPU."""
    kinds = ("Emulated", BASELINE, _rows), ("Output layer", "the whole one", _spread_rows)
    return "\n\n".join(
        markdown(
            [title, "step, s", "to its plan", f"to {baseline}", "the same, simulated"],
            [row for ranks in (4, 8) for row in launch(rows, ranks, gpus=False)],
        )
        for title, baseline, rows in kinds
    )
