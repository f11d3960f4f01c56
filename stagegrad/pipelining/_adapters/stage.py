"""Stages for `torch.distributed.pipelining`, whose backward pass is that of a `Stage`.

torch keeps the schedules and the communication.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import stage as _torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from stagegrad._engine.arguments import to_flag, to_limit
from stagegrad._torch.releases import since
from stagegrad.pipelining._adapters.inference import Inferring
from stagegrad.pipelining._adapters.transport import Transport
from stagegrad.pipelining._stage.microbatch import Gradients, Graph
from stagegrad.pipelining._stage.stage import Stage
from stagegrad.pipelining._stage.summary import StepSummary
from stagegrad.pipelining._stage.timing import PassHook


class Adapter(Transport):
    """What both of torch's kinds of stage hand over to a `Stage`."""

    def __init__(
        self,
        *args: Any,
        fuse: bool = False,
        hold_limit: int | None = None,
        dynamic_shapes: bool = False,
        **kwargs: Any,
    ) -> None:
        fuse, hold_limit = to_flag(fuse, "fuse"), to_limit(hold_limit, "hold_limit")
        super().__init__(*args, dynamic_shapes=to_flag(dynamic_shapes, "dynamic_shapes"), **kwargs)
        place = self.stage_index, self.num_stages, self.device
        self.core = Stage(self.submod, *place, fuse=fuse, hold_limit=hold_limit)

    def summary(self) -> StepSummary | None:
        """Return what the stage did in its last training step, or None before the first."""
        return self.core.summary()

    def register_pass_hook(self, hook: PassHook) -> RemovableHandle:
        """Call `hook` after each F, B and W, with a record of the pass and its times.

        While a hook is registered, the stage waits for its stream before and after each pass.
        The handle's `remove()` takes the hook off again.
        """
        return self.core.register_pass_hook(hook)

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        """Run one microbatch's forward pass."""
        with self._running("F", fwd_chunk_id):
            output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
            self._check_outputs(fwd_chunk_id, output)
            return output

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: Any = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        """Run one microbatch's input pass, and with `full_backward` its weight pass too."""
        if not self.has_backward:
            return
        with self._running("B+W" if full_backward else "B", bwd_chunk_id):
            if not full_backward:
                self._refuse_builder_under_ddp()
            super().backward_one_chunk(bwd_chunk_id, loss, full_backward, last_backward)
            if bwd_chunk_id not in self.backward_state:
                return
            # torch's record would keep the inputs, the outputs and their gradients alive.
            inputs, microbatch, outputs, gradients = self.backward_state.pop(bwd_chunk_id)
            del self.dw_runner[bwd_chunk_id]
            if microbatch is None:  # torch leaves out the first stage's B
                _, microbatch = self.core.input_pass(Graph.of(outputs, gradients, inputs, 0))
            self.core.postpone(bwd_chunk_id, microbatch)

    def backward_maybe_with_nosync(
        self, backward_type: str, bwd_kwargs: dict[str, Any], last_backward: bool = False
    ) -> tuple[Gradients, Any]:
        """Run the part of a backward pass that `backward_type` names."""
        if backward_type == "weight":
            return self.core.backlog.run(bwd_kwargs["param_groups"], reduce=last_backward), None
        if backward_type not in ("full", "input"):
            raise ValueError(f"backward_type must be full, input or weight, not {backward_type!r}")
        given = (bwd_kwargs[name] for name in ("stage_output", "output_grads", "input_values"))
        graph = Graph.of(*given, received=len(self._inputs) * (not self.is_first))  # type: ignore[misc]
        if backward_type == "full":
            return self.core.whole_pass(graph, reduce=last_backward), None
        return self.core.input_pass(graph)

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        """Run one microbatch's weight pass."""
        if not self.has_backward:
            return
        with self._running("W", bwd_chunk_id):
            if bwd_chunk_id in self.core.backlog:
                self.core.weight_pass(bwd_chunk_id, reduce=last_backward)
            else:
                super().backward_weight_one_chunk(bwd_chunk_id, last_backward)

    def clear_runtime_states(self) -> None:
        """Free all that is held for microbatches, and discard their pending weight passes."""
        self.core.clear()
        self.backward_state.clear()
        self.dw_runner.clear()
        self.bwd_cache.clear()
        super().clear_runtime_states()

    def _refuse_builder_under_ddp(self) -> None:
        if self.dw_builder is not None and isinstance(self.submod, DistributedDataParallel):
            raise RuntimeError(
                "With a dw_builder, a split schedule would never reduce the gradients of a "
                "DistributedDataParallel module. Drop dw_builder: the stage splits by itself."
            )

    def _passed_on(self, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the outputs as torch would let the next stage have them."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _running(self, kind: str, microbatch: int) -> Iterator[None]:
        """Time a pass, and free all that the stage holds if it fails."""
        try:
            with self.core.running(kind, microbatch):
                yield
        except BaseException:
            self.clear_runtime_states()
            raise


class PipelineStage(Adapter, Inferring):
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

    def _passed_on(self, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        declared = getattr(getattr(self, "_user_meta", None), "outputs", None) or ()
        if not any(meta.requires_grad for meta in declared):
            return outputs
        pairs = zip(outputs, declared, strict=True)
        return tuple(one if meta.requires_grad else one.detach() for one, meta in pairs)


class _TracedStage(Adapter, _torch._PipelineStage):
    """A stage of a model that `pipeline()` has traced."""

    def __init__(self, stage_module: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__(stage_module, *args, **kwargs)
        self._traced = stage_module

    def _passed_on(self, outputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.act_send_info:
            with self._unwrapped():
                self.act_send_info = self._create_act_send_info()  # type: ignore[no-untyped-call]
        takers = [set(self.act_send_info.get(i, ())) - {None} for i in range(len(outputs))]
        if not set().union(*takers) <= {self.stage_index + 1}:
            raise ValueError(
                "A stage sends past the next stage. Pass that tensor on through the stages between."
            )
        return tuple(one for one, stages in zip(outputs, takers, strict=True) if stages)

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
