"""One rank's way through one step of a fitted schedule.

Note [A failed rank keeps its appointments]

A rank whose pass raises runs no more passes, but still posts every receive and sends zeros for
every result. So no rank waits for a timeout, and no message is left over for the next step to
take for its own. The ranks tell each other of the failure when the step is over.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import P2POp
from torch.distributed.pipelining import schedules as _schedules

from stagegrad._torch.tensors import tree_map_only
from stagegrad.pipelining._adapters.stage import _Stage
from stagegrad.pipelining._runtime.itinerary import SENDS_KEPT, Itinerary, Leg
from stagegrad.pipelining._runtime.timeline import Recording


class Work(NamedTuple):
    """What a step is to compute."""

    args: Sequence[Any]  # by microbatch
    kwargs: Sequence[Any]
    take_output: Callable[[int, Any], Any]  # the last stage's, for its loss or None
    finish: Callable[[_Stage], None]  # after a stage's last pass


class Journey:
    """The state of one step on one rank."""

    def __init__(
        self, itinerary: Itinerary, stages: Mapping[int, _Stage], work: Work, recording: Recording
    ) -> None:
        self._itinerary, self._stages, self._work = itinerary, stages, work
        self._recording = recording
        self._posted = 0
        self._arriving: dict[int, list[Any]] = {}  # by the receive's place, from 1
        self._leaving: deque[list[Any]] = deque()
        self._passes_left = dict.fromkeys(stages, len(work.args))
        self.losses: dict[int, Any] = {}
        self.error: Exception | None = None
        self.error_turn = 0

    def run(self) -> None:
        """Run every pass, or note the first error. Only an error of the transport is raised."""
        for leg in self._itinerary.legs:
            self._receive(leg.due)
            self._receive(leg.ahead, may_wait=False)
            _wait(self._arriving.pop(leg.due, ()))
            self._attempt(self._compute, leg)
            self._receive(leg.ahead)
            if leg.sends:
                self._send(leg)
            if leg.kind != "I":
                self._attempt(self._tidy, leg)
        while self._leaving:
            _wait(self._leaving.popleft())

    def _attempt(self, action: Callable[[_Stage, Leg], Any], leg: Leg) -> Any:
        """See Note [A failed rank keeps its appointments]."""
        if self.error is None:
            try:
                return action(self._stages[leg.stage], leg)
            except Exception as error:
                self.error, self.error_turn = error, leg.turn
                self.losses.clear()
                for stage in self._stages.values():
                    stage.clear_runtime_states()
        return None

    def _receive(self, count: int, *, may_wait: bool = True) -> None:
        while self._posted < count:
            index, kind, microbatch = self._itinerary.receives[self._posted]
            stage = self._stages[index]
            if kind == "F" and not may_wait and stage._awaits_announcement():
                return
            get_ops = stage.get_fwd_recv_ops if kind == "F" else stage.get_bwd_recv_ops
            self._posted += 1
            self._arriving[self._posted] = _schedules._batch_p2p(get_ops(microbatch))

    def _send(self, leg: Leg) -> None:
        ops = self._attempt(_sends_of, leg)
        if ops is None:
            stage = self._stages[leg.stage]
            blanks = stage._blank_outputs if leg.kind == "F" else stage._blank_gradients
            ops = blanks(leg.microbatch)
        self._leaving.append(_schedules._batch_p2p(ops))
        if len(self._leaving) > SENDS_KEPT:
            _wait(self._leaving.popleft())

    def _compute(self, stage: _Stage, leg: Leg) -> None:
        start, number = self._recording.mark(), leg.microbatch
        is_final = self._passes_left[leg.stage] == 1
        if leg.kind == "F":
            self._forward(stage, number)
        elif leg.kind == "W":
            stage.backward_weight_one_chunk(number, is_final)
        else:
            self._backward(stage, number, is_whole=leg.kind == "B", is_final=is_final)
        self._recording.add(leg, start)

    def _forward(self, stage: _Stage, number: int) -> None:
        inputs = self._work.args[number], self._work.kwargs[number]
        if stage.is_last:
            loss = self._work.take_output(number, stage._forward_keeping_no_output(number, *inputs))
            self.losses[number] = loss if stage.has_backward else _values_of(loss)
            return
        output = stage.forward_one_chunk(number, *inputs)
        if following := self._stages.get(stage.stage_index + 1):
            following.set_local_fwd_input(output, number)

    def _backward(self, stage: _Stage, number: int, *, is_whole: bool, is_final: bool) -> None:
        loss = self.losses[number] if stage.is_last else None
        stage.backward_one_chunk(number, loss, is_whole, is_whole and is_final)
        if stage.is_last:
            self.losses[number] = _values_of(loss)
        if previous := self._stages.get(stage.stage_index - 1):
            previous.set_local_bwd_input(stage.get_local_bwd_output(number), number)
        elif stage.is_first:
            del stage.bwd_cache[number]

    def _tidy(self, stage: _Stage, leg: Leg) -> None:
        if leg.kind == "F":
            if stage.has_backward:
                return
            stage._forget_forward(leg.microbatch)
        self._passes_left[leg.stage] -= 1
        if not self._passes_left[leg.stage]:
            self._work.finish(stage)


def _sends_of(stage: _Stage, leg: Leg) -> list[P2POp]:
    return (stage.get_fwd_send_ops if leg.kind == "F" else stage.get_bwd_send_ops)(leg.microbatch)


def _wait(works: Sequence[Any]) -> None:
    for work in works:
        work.wait()


def _values_of(loss: Any) -> Any:
    # A loss keeps the stage's input through its graph, and may lie in a storage as large as it.
    if isinstance(loss, Tensor):
        return loss.detach().clone()
    return tree_map_only(Tensor, _values_of, loss)
