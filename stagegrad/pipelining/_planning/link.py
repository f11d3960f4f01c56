"""Times each hop between the ranks, and a pass that does no work, on the runtime itself."""

import statistics
import time
from typing import NamedTuple

import torch
from torch import nn

from stagegrad._partition.calls import Carried
from stagegrad.pipelining._runtime.interpreter import Work
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._runtime.runtime import Runtime
from stagegrad.pipelining._stage.stage import Output, Stage
from stagegrad.schedules import Cost, simulate

_ROUNDS = 7
_SMALLEST, _LARGEST = 2**18, 2**25  # of the message that shows the bandwidth
# In a step the layers have emptied a CPU's caches, and a pass's own work takes this much longer.
_COLD = 2.5


class Link(NamedTuple):
    """The arguments of `fit` that describe the ranks. Hop i joins rank i and the next."""

    latency: float | tuple[float, ...] = 0.0
    overhead: float = 0.0
    bandwidth: float | tuple[float | None, ...] | None = None


def measure_link(peers: Peers, message: int) -> Link:
    """Send one microbatch round the ranks and back, empty and of about `message` bytes."""
    if peers.size == 1:
        return Link()
    size = min(max(message, _SMALLEST), _LARGEST)
    empty, loaded = _round_trips(peers, 1), _round_trips(peers, size // 4)
    pairs = zip(empty.hops, loaded.hops, strict=True)
    rates = (size / (slow - fast) if slow > fast else None for fast, slow in pairs)
    # A CPU also moves the messages, so all that its thread does counts.
    overhead = _COLD * loaded.on_thread if peers.device.type == "cpu" else empty.on_device
    return Link(empty.hops, overhead, tuple(rates))


class _Trip(NamedTuple):
    """Median seconds."""

    on_thread: float  # of a pass, with its messages
    on_device: float  # of a pass
    hops: tuple[float, ...]  # of a message


def _round_trips(peers: Peers, numbers: int) -> _Trip:
    x, ranks = torch.zeros(numbers, dtype=torch.float32, device=peers.device), peers.size
    shift = nn.Parameter(x.new_zeros(()))

    def forward(index: int, _: int, __: nn.Module, given: Carried | None) -> Output:
        y = (given.tensors[0] if given else x) + shift
        return Output(Carried((y,))) if index < ranks else Output(None, y[0])

    order = [[f"{rank}F0", f"{rank}B0"] for rank in range(ranks)]
    order[0][1:1] = f"{ranks}F0", f"{ranks}B0"  # the stage that closes the ring
    plan = simulate([Cost(1, 1, 1, 0, 0)] * (ranks + 1), ranks, 1, order)
    own = range(peers.rank, ranks + 1, ranks)
    stages = [Stage(nn.Identity(), index, ranks + 1, peers.device) for index in own]
    runtime = Runtime(stages, plan, peers, remembers=True)
    on_thread, on_device, hops = [], [], []
    for _ in range(_ROUNDS):
        began = time.thread_time()
        runtime.run(Work(forward, [0], has_backward=True))
        on_thread.append((time.thread_time() - began) / (2 * len(stages)))
        timed = sorted((one for row in runtime.timeline() for one in row), key=lambda p: p.stage)
        on_device.append(statistics.mean(one.end - one.start for one in timed))
        # Each difference is on one rank's clock.
        inner, outer = (
            [
                getattr(b, until) - getattr(f, since)
                for f, b in zip(timed[::2], timed[1::2], strict=True)
            ]
            for since, until in (("end", "start"), ("start", "end"))
        )
        hops.append([max(0.0, inner[hop] - outer[hop + 1]) / 2 for hop in range(ranks)])
    by_hop = tuple(map(statistics.median, zip(*hops, strict=True)))
    return _Trip(statistics.median(on_thread), statistics.median(on_device), by_hop)
