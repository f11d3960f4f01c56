"""Runs a rank's instructions.

Note [A failed rank keeps its appointments]

A rank whose pass raises runs no more passes, but still posts every receive and sends zeros for
every result. So no rank waits for a timeout, and no message is left over for the next step to
take for its own. The ranks tell each other of the failure when the step is over.
"""

import functools
import math
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from stagegrad._partition.calls import Carried
from stagegrad.pipelining._runtime.forms import Meshes
from stagegrad.pipelining._runtime.messages import Headers, Messages, SenderError
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._stage.stage import Output, Stage
from stagegrad.schedules.program import (
    Compute,
    Free,
    Instruction,
    Kind,
    Receive,
    Reduce,
    Send,
    Value,
    Wait,
)

# What a `TimedPass` calls each kind. There B is the input pass.
LABELS = {Kind.FORWARD: "F", Kind.INPUT: "B", Kind.WEIGHT: "W", Kind.WHOLE: "B+W"}


class Work(NamedTuple):
    """What a step is to compute."""

    forward: Callable[[int, int, nn.Module, Carried | None], Output]  # of a stage and a microbatch
    keys: Sequence[Hashable]  # one for each microbatch that there is; equal for those alike
    has_backward: bool
    reduce: Callable[[Stage], None] = Stage.reduce


class Interpreter:
    """The state of one step on one rank."""

    def __init__(
        self,
        stages: Mapping[int, Stage],
        work: Work,
        peers: Peers,
        headers: Headers,
        meshes: Meshes,
    ) -> None:
        self._stages, self._work, self._meshes = stages, work, meshes
        self._messages = Messages(peers, headers, work.keys, self._fail)
        self._values: dict[Value, Carried] = {}  # that this rank has computed
        self._turn = 0
        self.error: Exception | None = None
        self.error_turn: float = 0

    def run(self, instructions: Sequence[Instruction]) -> None:
        """Run every pass, or note the first error. Only an error of the transport is raised."""
        messages, count = self._messages, len(self._work.keys)
        for instruction in instructions:
            match instruction:
                case Compute(microbatch=number) if number < count:
                    self._turn = instruction.turn
                    self._attempt(self._compute, instruction)
                case Receive(value, rank) if value.microbatch < count:
                    messages.receive(value, rank)
                case Wait(value) if value.microbatch < count:
                    messages.wait(value)
                case Send(value, rank) if value.microbatch < count:
                    messages.send(value, rank, self._attempt(self._pack, value))
                case Free(value):
                    self._values.pop(value, None)
                    messages.free(value)
                case Reduce(stage):
                    self._attempt(self._work.reduce, self._stages[stage])
        del self._messages  # it refers back to this

    def _attempt(self, action: Callable[[Any], Any], subject: object) -> Any:
        """See Note [A failed rank keeps its appointments]."""
        if self.error is None:
            try:
                return action(subject)
            except Exception as error:
                self._fail(error)
        return None

    def _fail(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self.error_turn = math.inf if isinstance(error, SenderError) else self._turn
        if isinstance(error, torch.OutOfMemoryError):  # the messages that are left need room
            traceback.clear_frames(error.__traceback__)
        self._values.clear()
        for stage in self._stages.values():
            stage.clear()

    def _pack(self, value: Value) -> Any:
        return self._messages.pack(value, self._values.pop(value))

    def _compute(self, instruction: Compute) -> None:
        kind, index, number, reads, writes, _ = instruction
        stage, given, result = self._stages[index], None, None
        if reads is not None:
            given = self._values.get(reads) or self._messages.take(reads, self._meshes)
        with stage.running(LABELS[kind], number):
            if kind is Kind.FORWARD:
                function = functools.partial(self._work.forward, index, number)
                result = stage.forward(number, given, function)
            elif kind is Kind.WEIGHT:
                stage.weight_pass(number)
            else:
                seeds = given.tensors if given else ()
                gradients: Any = stage.backward(number, seeds, is_whole=kind is Kind.WHOLE)
                result = Carried(gradients)
        if writes is not None and result is not None:
            self._values[writes] = result
