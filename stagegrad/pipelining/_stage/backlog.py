"""The weight passes that a stage has yet to run, and the limit on what they hold.

Note [Oldest first]

A pass that is over the limit first has the older ones finished, and only then runs nodes of its
own early. So each `.grad` gets its microbatches in their order, and the same bits as without a
limit. That happens in the middle of B, since only then is it known how much B leaves behind.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import nn

from stagegrad._torch import fsdp, sharded_state
from stagegrad.pipelining._stage.microbatch import Gradients, Microbatch
from stagegrad.pipelining._stage.monitor import Monitor


class Backlog:
    """One stage's microbatches between their B and their W."""

    def __init__(self, limit: int | None, monitor: Monitor) -> None:
        self.limit = limit
        self._monitor = monitor
        self._waiting: dict[int, tuple[Microbatch, int]] = {}  # with its bytes, oldest first
        self._finished_early: set[int] = set()  # until the schedule asks for their W
        self._held = 0

    def __contains__(self, number: int) -> bool:
        return number in self._waiting or number in self._finished_early

    def room(self, unseen: int = 0) -> int | None:
        """Return what the engine may hold for a new pass that keeps `unseen` bytes besides."""
        return None if self.limit is None else max(0, self.limit - self._held - unseen)

    def run_input_pass(
        self, microbatch: Microbatch, module: nn.Module, inputs: Sequence[Any], unseen: int = 0
    ) -> Gradients:
        """Run B within the limit. See Note [Oldest first]."""
        if self.limit is None:
            return microbatch.run_input_pass(inputs)
        is_sharded = fsdp.is_sharded(module)

        def make_room() -> int:
            room = self.room(unseen)
            if self._waiting:
                paused = sharded_state.backward_paused if is_sharded else contextlib.nullcontext
                with paused(module):
                    while self._waiting and self.room(unseen) == room:
                        self._finish_oldest()
            return self.room(unseen) or 0

        self._gather(module)
        microbatch.backward.core.make_room = make_room
        gradients = microbatch.run_input_pass(inputs)
        microbatch.backward.core.make_room = None
        if is_sharded:
            sharded_state.settle(module)
        return gradients

    def add(self, number: int, microbatch: Microbatch, held: int) -> None:
        """Keep a pass for W."""
        self._waiting[number] = microbatch, held
        self._held += held
        self._monitor.after_input_pass(held, self._held, has_limit=self.limit is not None)

    def finish(self, number: int, module: nn.Module, *, reduce: bool) -> None:
        """Run a microbatch's W, unless the limit has had it run already."""
        if number in self._finished_early:
            self._finished_early.remove(number)
            self._gather(module)
        else:
            microbatch, held = self._waiting.pop(number)
            self._held -= held
            self.run(microbatch, reduce=reduce)

    def run(self, microbatch: Microbatch, inputs: Sequence[Any] = (), *, reduce: bool) -> Gradients:
        """Do all that is left of a pass."""
        gradients = microbatch.finish(reduce, inputs)
        self._monitor.figures.fused_matmuls += microbatch.backward.core.fused_count
        return gradients

    def has_no_other(self, number: int | None) -> bool:
        """Whether no weight pass is left to run, but for this microbatch's."""
        return self._waiting.keys() <= {number}

    def clear(self) -> None:
        """Discard every pass."""
        while self._waiting:
            self._waiting.popitem()[1][0].close()
        self._finished_early.clear()
        self._held = 0

    def _finish_oldest(self) -> None:
        number = next(iter(self._waiting))
        microbatch, held = self._waiting.pop(number)
        self._held -= held
        self._finished_early.add(number)
        self._monitor.figures.finished_early += 1
        self.run(microbatch, reduce=False)

    def _gather(self, module: nn.Module) -> None:
        # Replicas with other lengths run other passes early, and must still gather in step.
        if fsdp.is_sharded(module):
            sharded_state.gather(module)
