"""`Pipeline` under a limit on memory, on two ranks: its peak, and its time when it must recompute.

The GPT does not fit in its limit without recomputation, so torch's schedules checkpoint every
block. They are timed as in `whole_step`.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from common import gpt, text
from common.by_hand import BASELINE, INTERLEAVED, VARIANTS, ByHand, Uncut
from common.launch import gather, launch
from common.race import Runner, race
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from bench import allocations
from bench.harness import Row, markdown
from bench.pipeline import lacks_gpus
from bench.whole_step import TIMES, compared
from bench.workloads import CheckpointedBlock
from stagegrad.pipelining import Pipeline

CONFIG = gpt.Config(width=128, layers=12, length=128, vocabulary=1024, microbatches=8)
CUTS = {BASELINE: [7], INTERLEAVED: [4, 7, 10]}
ROUNDS, MIB, LIMIT, TIGHT_LIMIT = 20, 2**20, 20, 14


def _peak(pipeline: Runner, x: torch.Tensor, y: torch.Tensor) -> float:
    def step() -> Iterator[None]:
        pipeline.step(x, y)
        yield

    next(step())  # makes every `.grad`
    return max(gather(allocations.watch(step, x.device).peak)) / MIB


def _memory_rows(device: torch.device) -> list[Row]:
    def model() -> nn.Sequential:
        torch.manual_seed(0)
        return nn.Sequential(*(CheckpointedBlock(256) for _ in range(8))).to(device)

    rows: list[Row] = []
    for count in (4, 32):
        x, y = torch.randn(2, count, 256, 256, generator=torch.Generator().manual_seed(0)).to(
            device
        )
        theirs = ByHand(
            gpt.cut(model(), [2, 4, 6]), VARIANTS[INTERLEAVED], count, device, F.mse_loss
        )
        options = {"microbatches": count, "memory": LIMIT * MIB}
        ours = Pipeline(model(), x, target=y, loss_fn=F.mse_loss, **options)  # type: ignore[arg-type]
        rows.append([str(count), _peak(theirs, x, y), _peak(ours, x, y)])
    return rows


def _time_rows(device: torch.device) -> list[Row]:
    x, y = batch = next(text.word_batches(CONFIG, device))
    count, variants = CONFIG.microbatches, dict[str, Runner]()
    for name, starts in CUTS.items():
        first, *blocks, last = gpt.layers(CONFIG)
        model = nn.Sequential(first, *map(checkpoint_wrapper, blocks), last)
        variants[name] = ByHand(gpt.cut(model, starts), VARIANTS[name], count, device)
    variants["ideal"] = Uncut(gpt.layers(CONFIG).to(device), count)
    variants["Pipeline"] = Pipeline(
        gpt.layers(CONFIG).to(device),
        x,
        target=y,
        loss_fn=gpt.cross_entropy,
        microbatches=count,
        memory=TIGHT_LIMIT * MIB,
    )
    rows = compared(variants, race(variants, batch, ROUNDS, device))
    return [[*row, _peak(one, x, y)] for row, one in zip(rows, variants.values(), strict=True)]


def table(device: torch.device) -> str:
    """Return the peaks as microbatches are added, and the times under a tight limit."""
    if lacks_gpus(device):
        return "Skipped: it needs two GPUs."
    peaks = ["Microbatches", f"{INTERLEAVED}, MiB", f"Pipeline with memory of {LIMIT} MiB, MiB"]
    tables = (peaks, _memory_rows), ([*TIMES, f"MiB, of {TIGHT_LIMIT}"], _time_rows)
    gpus = device.type == "cuda"
    return "\n\n".join(markdown(header, launch(rows, gpus=gpus)) for header, rows in tables)
