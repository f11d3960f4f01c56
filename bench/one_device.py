"""What one device can show of `Pipeline`: its memory, its step, and the cost of the split.

On CUDA the blocks are Llama 3 8B's in width, in bfloat16, on 2,048 tokens. On the CPU they are
small, which only rehearses the method.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from common.clock import now
from common.gpt import Block
from torch import Tensor, nn

import stagegrad
from bench import allocations
from bench.harness import markdown, pair
from stagegrad.pipelining import Pipeline

BLOCKS, MICROBATCHES = 4, 4


def table(device: torch.device) -> str:
    """Return each figure beside what it should be."""
    sizes = {"cuda": (4096, 2048, torch.bfloat16), "cpu": (128, 128, torch.float32)}
    width, length, dtype = sizes[device.type]
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(width) for _ in range(BLOCKS))).to(device, dtype)
    x, y = torch.randn(2, MICROBATCHES, length, width, dtype=dtype).to(device)
    weights = sum(weight.nbytes for weight in model.parameters())
    limit = 4 * weights + 40 * BLOCKS * x[0].nbytes
    pipeline = Pipeline(
        model,
        x,
        target=y,
        loss_fn=F.mse_loss,
        microbatches=MICROBATCHES,
        device_memory=limit,
        device=device,
    )
    optimizer = torch.optim.AdamW(pipeline.parameters(), fused=True)

    def train() -> Iterator[None]:
        for _ in range(2):  # the second has the optimizer's state beside it
            pipeline.step(x, y)
            optimizer.step()
            optimizer.zero_grad()
            yield

    def seconds(work: Callable[[], object]) -> float:
        start = now(device)
        work()
        return now(device) - start

    def backward(run: Callable[[Tensor, Tensor], object]) -> list[float]:
        given = x[:1].detach().requires_grad_()
        loss = F.mse_loss(model(given), y[:1])
        return [seconds(lambda: run(loss, given))]

    def split(loss: Tensor, given: Tensor) -> None:
        stagegrad.split_backward(loss, given)[1].finish()

    peak = weights + allocations.watch(train, device).peak
    step = sorted(seconds(lambda: pipeline.step(x, y)) for _ in range(7))[3]
    ratio = pair(lambda: backward(split), lambda: backward(lambda loss, _: loss.backward())).ratio()
    rows: list[list[str | float | None]] = [
        ["Peak with Adam, to device_memory", peak / limit],
        ["Peak with Adam, to the plan's", peak / (4 * weights + pipeline.schedule.memory[0])],
        ["Step, to its plan", step / pipeline.schedule.time],
        ["B + W, to loss.backward()", ratio],
    ]
    return markdown(["Figure", "Ratio"], rows)
