"""FittedSchedule: any `Schedule`, run on stagegrad's stages."""

import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import schedules as _schedules

from stagegrad._engine.arguments import to_flag
from stagegrad._plan.text import as_time
from stagegrad._torch import fsdp, sharded_state
from stagegrad._torch.releases import since
from stagegrad.pipelining._adapters.stage import _Stage
from stagegrad.pipelining._runtime.interpreter import Journey, Work
from stagegrad.pipelining._runtime.itinerary import itineraries
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._runtime.timeline import KINDS, Recording
from stagegrad.pipelining._stage.timing import TimedPass
from stagegrad.schedules import Schedule
from stagegrad.schedules.program import Kind, Pass
from stagegrad.schedules.timeline import Panel, draw_timelines

_SKIPS = "A stage sends past the next stage. Pass that tensor on through the stages between."


class FittedSchedule(_schedules.PipelineScheduleMulti):
    """Runs a `Schedule` on this rank's stages, with the `step()` and `eval()` of torch's schedules.

    It frees each message when it is done with it. If a pass raises, the step raises on every
    rank, and the next step is right.

    Args:
        stages: This rank's stagegrad stages, which `schedule.placement` names.
        schedule: The same on every rank, from `fit`, `simulate` or `Schedule.load`.
        loss_fn: Called as `loss_fn(output, target)` on each microbatch.
        scale_grads: Whether a step adds the gradient of the losses' mean, or else of their sum.
        options: torch's `args_chunk_spec`, `kwargs_chunk_spec` and `output_merge_spec`.
    """

    _stages: list[Any]

    def __init__(
        self,
        stages: Any,
        schedule: Schedule,
        loss_fn: Callable[..., Any] | None = None,
        *,
        scale_grads: bool = True,
        **options: Any,
    ) -> None:
        own = _checked(stages, schedule)
        scale_grads = to_flag(scale_grads, "scale_grads")
        super().__init__(
            list(own), schedule.microbatches, loss_fn, scale_grads=scale_grads, **options
        )
        self.schedule = schedule
        self.stage_index_to_group_rank = dict(enumerate(schedule.placement))
        self._peers = Peers(own[0].group, own[0].device)
        self._itineraries = {
            has_backward: itineraries(schedule, has_backward=has_backward)[self.rank]
            for has_backward in (False, True)
        }
        self._recording: Recording | None = None
        self._is_agreed = False
        self._left_no_messages = False  # by the step that has just failed
        # The exchange that ends a step carries these numbers about each rank's losses.
        self._sum_up: Callable[[list[Any]], Sequence[float]] = lambda losses: ()
        self._sums: list[list[float]] = []

    def timeline(self) -> list[list[TimedPass]]:
        """Return each rank's passes in the last step, in seconds since it began.

        Every rank must call this.
        """
        if self._recording is None:
            raise RuntimeError("There is no timeline before a step has finished.")
        return self._recording.gather(self._peers)

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Save the last step's timeline above the plan's, as `Schedule.draw` does.

        Every rank must call this, and the first writes the file.
        """
        rows = self.timeline()
        with self._peers.together():
            if self.rank == 0:
                took = max(row[-1].end for row in rows)
                measured = _panel_of(rows, f"Measured step: {as_time(took)}")
                draw_timelines([measured, self.schedule.panel()], path)

    def _run(
        self, args: list[Any], kwargs: list[Any], targets: list[Any], trains: bool
    ) -> list[float]:
        """Run microbatches that are split already, and return the last stage's `_sum_up`."""
        self._has_backward = trains
        for stage in self._stages:
            stage.has_backward = trains
        self._step_microbatches(args, kwargs, targets, [], False)
        return self._sums[self.schedule.placement[-1]]

    def _step_microbatches(  # type: ignore[override]
        self,
        arg_mbs: Any = None,
        kwarg_mbs: Any = None,
        target_mbs: Any = None,
        losses: Any = None,
        return_outputs: bool = True,
        **options: Any,
    ) -> None:
        self._left_no_messages = False
        arg_mbs, kwarg_mbs = self._check_inputs(arg_mbs, kwarg_mbs, target_mbs, losses)
        last, outputs = self._stages[-1], {}

        def take_output(number: int, output: Any) -> Any:
            if return_outputs:
                outputs[number] = output
            if self._loss_fn is None:
                return None
            if target_mbs is None:
                raise ValueError("The rank with the last stage must pass target= for loss_fn.")
            self._maybe_compute_loss(last, output, target_mbs, number, **options)  # type: ignore[no-untyped-call]
            return self._internal_losses.pop()

        self._prepare(arg_mbs[0], kwarg_mbs[0], target_mbs and target_mbs[0], options)
        recording = Recording(self._peers.device)
        journey = Journey(
            self._itineraries[self._has_backward],
            {stage.stage_index: stage for stage in self._stages},
            Work(arg_mbs, kwarg_mbs, take_output, self._finish),
            recording,
        )
        with torch.set_grad_enabled(self._has_backward):
            journey.run()
        own = [journey.losses[number] for number in sorted(journey.losses)]
        self._sums = self._raise_together(journey.error, journey.error_turn, self._sum_up(own))
        recording.close()
        self._recording = recording
        last.output_chunks[:] = (outputs[number] for number in sorted(outputs))
        if losses is not None and last.is_last:
            losses[:] = own

    def _prepare(self, args: Any, kwargs: Any, target: Any, options: dict[str, Any]) -> None:
        """Have the stages find their shapes, if they do not know them."""
        if not self._is_agreed:
            digest = zlib.crc32(repr(self.schedule.actions).encode())
            if len({row[0] for row in self._peers.table([digest])}) > 1:
                raise ValueError(
                    "The ranks were given different schedules. Measured costs differ from rank to "
                    "rank, so fit on one rank and send the schedule to the others."
                )
            self._is_agreed = True
        for stage in self._stages:  # they may have served another schedule since
            stage.stage_index_to_group_rank = self.stage_index_to_group_rank
        known = self._stages_forward_initialized, self._stages_backward_initialized
        errors: list[tuple[int, Exception]] = []
        self._stages[0]._step.inference_errors = errors
        given: Any = args, kwargs, target if isinstance(target, Tensor) else torch.empty(0)
        self._initialize_stages(*given[: 3 if since(2, 12) else 2], **options)
        if known != (self._stages_forward_initialized, self._stages_backward_initialized):
            errors += (
                (stage.stage_index, ValueError(_SKIPS)) for stage in self._stages if _skips(stage)
            )
            try:
                turn, error = errors[0] if errors else (0, None)
                self._raise_together(error, turn)
            except Exception:
                self._stages_forward_initialized = self._stages_backward_initialized = False
                raise

    def _finish(self, stage: _Stage) -> None:
        is_sharded = isinstance(stage.submod, nn.Module) and fsdp.is_sharded(stage.submod)
        if not self._has_backward:
            if is_sharded:
                sharded_state.reshard(stage.submod)
        elif not is_sharded or getattr(self, "_finalize_gradients", True):  # new in torch 2.15
            stage.perform_reduce_grad(self._n_microbatches if self.scale_grads else 1)

    def _raise_together(
        self, error: Exception | None, turn: int, numbers: Sequence[float] = ()
    ) -> list[list[float]]:
        failure, rows = self._peers.outcome(error, turn, numbers)
        if failure:
            self._left_no_messages = True
            if error is not None and failure.rank == self.rank:
                raise error
            raise RuntimeError(str(failure))
        return rows


def _skips(stage: _Stage) -> bool:
    takers = {taker for takers in stage.act_send_info.values() for taker in takers}
    return not takers <= {None, stage.stage_index + 1}


def _panel_of(rows: list[list[TimedPass]], title: str) -> Panel:
    """Return what draws each rank's timed passes."""
    letters = {kind: letter for letter, kind in KINDS.items()}
    actions = [[Pass(p.stage, Kind(letters[p.kind]), p.microbatch) for p in row] for row in rows]
    return Panel(title, actions, [[(p.start, p.end) for p in row] for row in rows])


def _checked(stages: Any, schedule: object) -> list[_Stage]:
    """Return the stages in order, if they are the ones that the schedule gives this rank."""
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"schedule must be a Schedule from fit, simulate or Schedule.load, not "
            f"{type(schedule).__name__}"
        )
    own = list(stages) if isinstance(stages, Iterable) else [stages]
    if not own or not all(isinstance(stage, _Stage) for stage in own):
        raise TypeError("stages must be stagegrad.pipelining's PipelineStage, or from build_stage")
    own.sort(key=lambda stage: stage.stage_index)
    rank, ranks = own[0].group_rank, own[0].group_size
    if ranks != len(schedule.actions):
        raise ValueError(
            f"The schedule is for {len(schedule.actions)} ranks, and the stages' group has {ranks}."
        )
    count = len(schedule.stages)
    wanted = [index for index, owner in enumerate(schedule.placement) if owner == rank]
    if [(stage.stage_index, stage.num_stages) for stage in own] != [(i, count) for i in wanted]:
        raise ValueError(
            f"The schedule gives rank {rank} stages {wanted} of {count}, and it was handed "
            f"{[stage.stage_index for stage in own]} of {own[0].num_stages}. Build the stages "
            "from schedule.stages and schedule.placement."
        )
    return own
