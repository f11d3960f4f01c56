"""Reports each pass of a stage, with its times, to whoever asks."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.utils.hooks import RemovableHandle


@dataclass(frozen=True)
class TimedPass:
    """One pass of one stage over one microbatch.

    Attributes:
        stage: The stage's place in the pipeline.
        kind: "F", "B", "W", or "B+W" for a backward pass that was not split.
        microbatch: Its number in the step.
        start: When it began, by `time.perf_counter()`.
        end: When it was over, on the device too.
    """

    stage: int
    kind: str
    microbatch: int
    start: float
    end: float


PassHook: TypeAlias = Callable[[TimedPass], object]


class PassTimer:
    """The hooks of one stage. With none, it waits for no device."""

    def __init__(self, stage: int, device: torch.device) -> None:
        self._stage, self._device = stage, torch.device(device)
        self._hooks: OrderedDict[int, PassHook] = OrderedDict()  # a dict takes no weak reference

    def register(self, hook: PassHook) -> RemovableHandle:
        """Call `hook` after each pass, until the handle's `remove()`."""
        if not callable(hook):
            raise TypeError(f"hook must be callable, not {type(hook).__name__}")
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def now(self) -> float:
        """Return the time, once the device has caught up if anybody listens."""
        if self._hooks and self._device.type != "cpu":
            # The whole device would also wait for receives that are posted ahead.
            torch.accelerator.current_stream(self._device).synchronize()
        return time.perf_counter()

    def report(self, kind: str, microbatch: int, start: float, end: float) -> None:
        """Tell the hooks of a pass that has just ended."""
        if self._hooks:
            timed = TimedPass(self._stage, kind, microbatch, start, end)
            for hook in list(self._hooks.values()):
                hook(timed)
