"""Stages for `torch.distributed.pipelining` whose backward pass stagegrad splits.

torch keeps the schedules and the communication. Only the backward pass is replaced.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import stage as _torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from stagegrad._engine.arguments import to_flag, to_limit
from stagegrad._engine.core import IN_ORDER
from stagegrad._engine.options import Options
from stagegrad._torch.releases import since
from stagegrad.pipelining._adapters.inference import Inferring
from stagegrad.pipelining._adapters.releases import forward_records
from stagegrad.pipelining._adapters.steps import Step
from stagegrad.pipelining._adapters.transport import Transport
from stagegrad.pipelining._stage.backlog import Backlog
from stagegrad.pipelining._stage.microbatch import Gradients, Microbatch
from stagegrad.pipelining._stage.monitor import Figures, Monitor
from stagegrad.pipelining._stage.side_channels import Anchor
from stagegrad.pipelining._stage.summary import StepSummary
from stagegrad.pipelining._stage.timing import PassHook, PassTimer


class _Stage(Transport):
    """The backward pass of both of torch's kinds of stage."""

    def __init__(
        self,
        *args: Any,
        fuse: bool = False,
        hold_limit: int | None = None,
        dynamic_shapes: bool = False,
        **kwargs: Any,
    ) -> None:
        self._options = Options(fuse=to_flag(fuse, "fuse"))
        limit = to_limit(hold_limit, "hold_limit")
        super().__init__(*args, dynamic_shapes=to_flag(dynamic_shapes, "dynamic_shapes"), **kwargs)
        self._timer = PassTimer(self.stage_index, self.device)
        self._monitor = Monitor(self.stage_index)
        self._backlog = Backlog(limit, self._monitor)
        self._backward_count = 0  # in this step
        self._anchor = Anchor.make()
        self._has_in_order_nodes = False
        self._taken_outputs: list[Any] | None = None

    def summary(self) -> StepSummary | None:
        """Return what the stage did in its last training step, or None before the first."""
        return self._monitor.summary()

    def register_pass_hook(self, hook: PassHook) -> RemovableHandle:
        """Call `hook` after each F, B and W, with a record of the pass and its times.

        While a hook is registered, the stage waits for its stream before and after each pass.
        The handle's `remove()` takes the hook off again.
        """
        return self._timer.register(hook)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        """Run one microbatch's forward pass."""
        with self._running("F", fwd_chunk_id):
            output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
            self._check_outputs(fwd_chunk_id, output)
            return output

    def _forward_keeping_no_output(self, microbatch: int, args: Any, kwargs: Any) -> Any:
        """Run the last stage's F. torch would keep its output until B, which never reads it."""
        taken: list[Any] = []
        self._taken_outputs = taken
        try:
            self.forward_one_chunk(microbatch, args, kwargs, save_forward_output=False)
        finally:
            self._taken_outputs = None
        return taken[0]

    def forward_maybe_with_nosync(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        output = super().forward_maybe_with_nosync(*args, **kwargs)  # type: ignore[no-untyped-call]
        if self._taken_outputs is None:
            return output
        self._taken_outputs.append(output)
        return ()

    def _forget_forward(self, microbatch: int) -> None:
        """Free the inputs and the outputs of a forward pass that no backward pass follows."""
        del forward_records(self)[microbatch]

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        """Run one microbatch's input pass, and with `full_backward` its weight pass too."""
        with self._running("B+W" if full_backward else "B", bwd_chunk_id):
            has_own_split = self.dw_builder is not None and not full_backward and self.has_backward
            if has_own_split and isinstance(self.submod, DistributedDataParallel):
                raise RuntimeError(
                    "With a dw_builder, a split schedule would never reduce the gradients of a "
                    "DistributedDataParallel module. Drop dw_builder: the stage splits by itself."
                )
            self._backward_count += 1
            last_backward = last_backward or (full_backward and self._must_reduce())
            super().backward_one_chunk(bwd_chunk_id, loss, full_backward, last_backward)
            if bwd_chunk_id not in self.backward_state:
                return
            # torch's record would keep the inputs, the outputs and their gradients alive.
            inputs, microbatch, outputs, gradients = self.backward_state.pop(bwd_chunk_id)
            del self.dw_runner[bwd_chunk_id]
            if microbatch is None:
                microbatch, held = self._begin_on_first_stage(outputs, gradients, inputs)
            else:
                held = microbatch.backward.core.held_bytes
            self._backlog.add(bwd_chunk_id, microbatch, held)

    def backward_maybe_with_nosync(
        self, backward_type: str, bwd_kwargs: dict[str, Any], last_backward: bool = False
    ) -> tuple[Gradients, Any]:
        """Run the part of a backward pass that `backward_type` names."""
        if backward_type == "weight":
            return self._backlog.run(bwd_kwargs["param_groups"], reduce=last_backward), None
        if backward_type not in ("full", "input"):
            raise ValueError(f"backward_type must be full, input or weight, not {backward_type!r}")
        outputs, gradients = bwd_kwargs["stage_output"], bwd_kwargs["output_grads"]
        inputs, received = bwd_kwargs["input_values"], len(self._inputs) * (not self.is_first)
        if backward_type == "full":
            microbatch = Microbatch(
                self.submod, outputs, gradients, inputs, received, self._options, whole=True
            )
            return self._backlog.run(microbatch, inputs, reduce=last_backward), None
        microbatch = self._plan_split(outputs, gradients, inputs, received)
        self._monitor.look_at(microbatch, self.submod, must_be_exact=False)
        input_gradients = self._backlog.run_input_pass(microbatch, self.submod, inputs)
        self._monitor.look_again(microbatch, self.submod)
        return input_gradients, microbatch

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        """Run one microbatch's weight pass."""
        with self._running("W", bwd_chunk_id):
            if bwd_chunk_id in self._backlog:
                reduce = last_backward or self._must_reduce(bwd_chunk_id)
                self._backlog.finish(bwd_chunk_id, self.submod, reduce=reduce)
            else:
                super().backward_weight_one_chunk(bwd_chunk_id, last_backward)

    def clear_runtime_states(self) -> None:
        """Free all that is held for microbatches, and discard their pending weight passes."""
        self._backlog.clear()
        self._backward_count = 0
        self.backward_state.clear()
        self.dw_runner.clear()
        self.bwd_cache.clear()
        super().clear_runtime_states()

    def _begin_step(self, step: Step) -> None:
        super()._begin_step(step)
        self._backward_count = 0
        step.warned |= self._monitor.warned
        self._monitor.warned = step.warned
        if self.has_backward:
            self._monitor.figures = Figures()

    def _must_reduce(self, microbatch: int | None = None) -> bool:
        """Whether this pass is the last with work to do, because `hold_limit` ran the others."""
        is_last = self._backward_count == self.chunks
        return is_last and self._backlog.leaves_only_finished_passes(microbatch)

    def _plan_split(
        self, outputs: Any, gradients: Any, inputs: Sequence[Any], received: int, unseen: int = 0
    ) -> Microbatch:
        microbatch = Microbatch(
            self.submod,
            outputs,
            gradients,
            inputs,
            received,
            self._options._replace(accumulates_early=True, hold_limit=self._backlog.room(unseen)),
            whole=not self._runs_input_pass(),
            anchor=self._anchor if self._has_in_order_nodes else None,
        )
        if self._has_in_order_nodes or not microbatch.backward.core.traits & IN_ORDER:
            return microbatch
        self._has_in_order_nodes = True
        microbatch.close()
        return self._plan_split(outputs, gradients, inputs, received, unseen)

    def _runs_input_pass(self) -> bool:
        """Nobody waits for the first stage, so its B does only what cannot be put off."""
        return not self.is_first or self._backlog.limit is not None or self._has_in_order_nodes

    def _begin_on_first_stage(
        self, outputs: Any, gradients: Any, inputs: Sequence[Any]
    ) -> tuple[Microbatch, int]:
        """Return the pass that is left after B, and the bytes that it holds."""
        has_limit, unseen = self._backlog.limit is not None, self._monitor.kept.by_checkpoints
        microbatch = self._plan_split(outputs, gradients, inputs, 0, unseen)
        self._monitor.look_at(microbatch, self.submod, must_be_exact=has_limit)
        kept = self._monitor.kept
        if not self._runs_input_pass():
            held = microbatch.backward.core.held_bytes
            return microbatch, held + kept.by_nodes + kept.by_checkpoints
        if has_limit and kept.by_checkpoints != unseen:
            microbatch.close()
            microbatch = self._plan_split(outputs, gradients, inputs, 0, kept.by_checkpoints)
        self._backlog.run_input_pass(microbatch, self.submod, (), kept.by_checkpoints)
        held = microbatch.backward.core.held_bytes
        return microbatch, held and held + kept.by_checkpoints

    @contextlib.contextmanager
    def _running(self, kind: str, microbatch: int) -> Iterator[None]:
        """Time a pass, and free all that the stage holds if it fails."""
        try:
            start = self._timer.now()
            yield
            if kind == "F" or self.has_backward:
                end = self._timer.now()
                if self.has_backward:
                    self._monitor.figures.times[kind, microbatch] = start, end
                self._timer.report(kind, microbatch, start, end)
        except BaseException:
            self.clear_runtime_states()
            raise


class PipelineStage(_Stage, Inferring):
    """torch's `PipelineStage`, with the backward pass run by stagegrad.

    It takes the arguments of `torch.distributed.pipelining.PipelineStage`, and works under
    every schedule. The zero-bubble schedules get input gradients first and weight gradients
    later from an unmodified module, which may be wrapped in DDP or sharded with FSDP2.

    Args:
        fuse: Keyword only. Where it is sound, add a matmul's weight gradient straight into
            an existing `.grad`. That is faster, but rounds differently.
        hold_limit: Keyword only. The most bytes that may wait for W, over all of the stage's
            microbatches. Weight gradients that do not fit are computed early.
        dynamic_shapes: Keyword only. Let the sizes of what passes between stages change from
            one `step()` or `eval()` to the next. Every stage of the pipeline must have it.
    """

    def _strides_are_agreed(self) -> bool:
        return since(2, 12) and getattr(self._inference_mode, "name", None) == "DYNAMIC"


class _TracedStage(_Stage, _torch._PipelineStage):
    """A stage of a model that `pipeline()` has traced."""

    def __init__(self, stage_module: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__(stage_module, *args, **kwargs)
        self._traced = stage_module

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        with self._unwrapped():
            return super()._prepare_forward_infra(*args, **kwargs)

    def _prepare_backward_infra(self, *args: Any, **kwargs: Any) -> Any:
        with self._unwrapped():
            return super()._prepare_backward_infra(*args, **kwargs)

    @contextlib.contextmanager
    def _unwrapped(self) -> Iterator[None]:
        """Let torch read the graph, which a wrapper that has replaced `submod` may hide."""
        module = self._submod
        self._submod = module if hasattr(module, "graph") else self._traced
        try:
            yield
        finally:
            self._submod = module


def build_stage(
    stage_module: nn.Module,
    stage_index: int,
    pipe_info: Any,
    device: torch.device,
    group: ProcessGroup | None = None,
    *,
    fuse: bool = False,
    hold_limit: int | None = None,
    dynamic_shapes: bool = False,
) -> _torch._PipelineStage:
    """Make a stage of a traced model, as `torch.distributed.pipelining.build_stage` does.

    Args:
        stage_module: `pipe.get_stage_module(stage_index)`, where `pipe` came from `pipeline()`.
        stage_index: The stage's place in the pipeline.
        pipe_info: `pipe.info()`.
        device: Where the stage runs.
        group: The pipeline's process group, or None for the default one.
        fuse: As for `PipelineStage`.
        hold_limit: As for `PipelineStage`.
        dynamic_shapes: As for `PipelineStage`. The traced graph must allow the new sizes.
    """
    options = {"fuse": fuse, "hold_limit": hold_limit, "dynamic_shapes": dynamic_shapes}
    return _TracedStage(stage_module, stage_index, pipe_info, device, group, **options)
