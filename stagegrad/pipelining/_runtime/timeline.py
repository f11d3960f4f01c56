"""When each pass of a step ran, noted without waiting for the device."""

import time
from typing import Any

import torch

from stagegrad.pipelining._runtime.itinerary import Leg
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._stage.timing import TimedPass

KINDS = {"F": "F", "I": "B", "W": "W", "B": "B+W"}  # torch's letters, and those of a TimedPass


class Recording:
    """The passes of one step on one rank."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._passes: list[tuple[Leg, Any, Any]] = []
        self._end: Any = None

    def mark(self) -> Any:
        """Return the time, or on an accelerator an event that will know it."""
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(device=self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def add(self, leg: Leg, start: Any) -> None:
        """Note a pass that has just ended."""
        self._passes.append((leg, start, self.mark()))

    def close(self) -> None:
        """Note the collective that ends the step, by which the ranks' clocks are set."""
        self._end = self.mark()

    def gather(self, peers: Peers) -> list[list[TimedPass]]:
        """Return each rank's passes, in seconds since the first of them began."""
        since = self._since_end
        rows = peers.gather([(leg, since(start), since(end)) for leg, start, end in self._passes])
        first = min(row[0][1] for row in rows)
        return [
            [
                TimedPass(leg.stage, KINDS[leg.kind], leg.microbatch, start - first, end - first)
                for leg, start, end in row
            ]
            for row in rows
        ]

    def _since_end(self, mark: Any) -> float:
        if self._device.type == "cpu":
            return float(mark - self._end)
        self._end.synchronize()
        return float(-mark.elapsed_time(self._end) / 1e3)
