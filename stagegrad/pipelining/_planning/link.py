"""Times a message, and a pass that does no work, on the runtime itself."""

import statistics
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stagegrad.pipelining._adapters.fitted import FittedSchedule
from stagegrad.pipelining._adapters.stage import PipelineStage
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.schedules import Cost, simulate

_ROUNDS = 7
_SMALLEST, _LARGEST = 2**16, 2**25  # of the message that shows the bandwidth


class Link(NamedTuple):
    """The arguments of `fit` that describe the ranks."""

    latency: float = 0.0
    overhead: float = 0.0
    bandwidth: float | None = None


class _Shift(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros((), dtype=torch.float32, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.shift


def measure_link(peers: Peers, message: int) -> Link:
    """Send one microbatch to the last rank and back, empty and of about `message` bytes."""
    if peers.size == 1:
        return Link()
    size = min(max(message, _SMALLEST), _LARGEST)
    (overhead, latency), (_, loaded) = _round_trips(peers, 1), _round_trips(peers, size // 4)
    return Link(latency, overhead, size / (loaded - latency) if loaded > latency else None)


def _round_trips(peers: Peers, numbers: int) -> tuple[float, float]:
    """Return the median seconds of a pass, and of a message."""
    order = [[f"{rank}F0", f"{rank}B0"] for rank in range(peers.size)]
    plan = simulate([Cost(1, 1, 1, 0, 0)] * peers.size, peers.size, 1, order)
    stage = PipelineStage(
        _Shift(peers.device), peers.rank, peers.size, peers.device, group=peers.group
    )
    schedule = FittedSchedule(stage, plan, lambda output, _: output[0])
    x = torch.zeros(numbers, dtype=torch.float32, device=peers.device)
    passes, messages = [], []
    for _ in range(_ROUNDS):
        schedule._run([(x,)], [{}], [x], trains=True)
        rows = schedule.timeline()
        working = sum(timed.end - timed.start for row in rows for timed in row)
        passes.append(working / (2 * peers.size))
        messages.append((rows[0][1].end - rows[0][0].start - working) / (2 * peers.size - 2))
    return statistics.median(passes), max(0.0, statistics.median(messages))
