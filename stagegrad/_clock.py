"""The clock by which passes are timed."""

import time
from collections.abc import Sequence
from typing import TypeAlias

import torch

Mark: TypeAlias = float | torch.Event


class Clock:
    """Notes moments in a device's work, without making the host wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.device(device)
        self._is_host = self._device.type == "cpu"

    def mark(self) -> Mark:
        """Return the time, or on an accelerator an event that will know it."""
        # An event inside a CUDA graph has no time.
        if self._is_host or (
            self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        ):
            return time.perf_counter()
        event = torch.Event(device=self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def now(self) -> float:
        """Wait for the current stream, and return the time."""
        if not self._is_host:  # the whole device would also wait for receives that are posted
            torch.accelerator.current_stream(self._device).synchronize()
        return time.perf_counter()

    def read(self, marks: Sequence[Mark]) -> list[float]:
        """Return each mark's time by `time.perf_counter()`, having waited for the device."""
        events = [mark for mark in marks if not isinstance(mark, float)]
        if events and not isinstance(latest := self.mark(), float):
            for event in (*events, latest):
                event.synchronize()
            # Differences are in single precision, so all but one are taken from a mark nearby.
            start = time.perf_counter() - events[0].elapsed_time(latest) / 1e3
        return [
            mark if isinstance(mark, float) else start + events[0].elapsed_time(mark) / 1e3
            for mark in marks
        ]
