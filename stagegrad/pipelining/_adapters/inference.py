"""torch's inference of shapes, made to leave no trace.

torch runs the module forward and backward on uninitialised memory. Here it runs on zeros, and
forward only: a gradient has the shape and the layout of its tensor. Only a DTensor's needs a
backward pass, to show its placements.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import stage as _torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from stagegrad._engine.options import Options
from stagegrad._partition.sandbox import leaving_no_trace
from stagegrad._torch import sharded_state, subclasses
from stagegrad._torch.releases import since
from stagegrad._torch.tensors import dense_parts
from stagegrad.pipelining._adapters.steps import ALL_OR_NONE
from stagegrad.pipelining._stage.microbatch import Gradients, Graph, Microbatch


@contextlib.contextmanager
def _trial(module: object, device: torch.device) -> Iterator[None]:
    with leaving_no_trace(module, device), contextlib.ExitStack() as stack:
        if isinstance(module, DistributedDataParallel):
            stack.enter_context(module.no_sync())  # or the reducer would be left armed
            # The buffers that it broadcasts now are put back, so it must broadcast them again.
            flag = "require_forward_param_sync"
            stack.callback(setattr, module, flag, getattr(module, flag))
        yield


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _copied(tensor: Tensor) -> Tensor:
    """Keep a module that writes to its input away from the caller's tensor."""
    return subclasses.copy(tensor.detach()).requires_grad_(tensor.requires_grad)


class Inferring(_torch.PipelineStage):
    """torch's hand-built stage, from 2.12."""

    _probes_backward = False
    _dynamic_shapes: bool

    def _send_meta(self, meta: Any, dst_stage: int) -> None:
        # A stage that expects no announcement would take one for data, so it is told now.
        super()._send_meta([meta] if self._dynamic_shapes else meta, dst_stage)

    def _recv_meta(self, src_stage: int) -> Any:
        meta = super()._recv_meta(src_stage)
        if isinstance(meta, list) != self._dynamic_shapes:
            raise ValueError(ALL_OR_NONE)
        return meta[0] if self._dynamic_shapes else meta

    def _to_tensor(self, arg: Any) -> Tensor:
        if isinstance(arg, Tensor):
            return _copied(arg)
        tensor = super()._to_tensor(arg)
        for part in dense_parts(tensor):
            part.detach().zero_()
        return tensor.requires_grad_(arg.requires_grad)  # torch leaves out complex ones

    def _compute_outputs(self, *args: Any, module: Any, **kwargs: Any) -> Any:
        self._probes_backward = not self.is_first and any(
            isinstance(arg, DTensor) and arg.requires_grad for arg in args
        )
        with _trial(self.submod, self.device):
            outputs = module(*args, **kwargs)
        return outputs if self._probes_backward else tree_map_only(Tensor, _detached, outputs)

    def _backward_metadata_inference(self, loss_fn: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self._probes_backward:  # a loss may keep counts, or run a backward pass itself
            no_loss: Any = loss_fn and (lambda *_, **__: None)
            return super()._backward_metadata_inference(no_loss, *args, **kwargs)
        with _trial(self.submod, self.device):
            return super()._backward_metadata_inference(loss_fn, *args, **kwargs)

    def _compute_input_grads(
        self, outputs: Any, all_fwd_inputs: Sequence[Tensor], grad_outputs: Any = None
    ) -> Gradients:
        found: Gradients = (None,) * len(all_fwd_inputs)
        is_seeded = grad_outputs is None or any(one is not None for one in grad_outputs)
        if self._probes_backward and is_seeded:
            graph = Graph.of(outputs, grad_outputs, all_fwd_inputs, len(all_fwd_inputs))
            with contextlib.closing(
                Microbatch(self.submod, graph, Options(), whole=False)
            ) as probe:
                found = probe.run_input_pass(all_fwd_inputs)
        return tuple(
            torch.empty_like(tensor) if gradient is None and tensor.requires_grad else gradient
            for tensor, gradient in zip(all_fwd_inputs, found, strict=True)
        )

    def _pre_metadata_inference_backup(self) -> None:
        """Skip the copy of the buffers that 2.14 added. It fails on lazy and expanded ones."""

    def _post_metadata_inference_cleanup(self) -> None:
        if isinstance(self.submod, nn.Module):
            with sharded_state.gradients_set_aside(self.submod):  # torch clears FSDP2's
                super()._post_metadata_inference_cleanup()


class _Torch211Inferring(_torch.PipelineStage):
    """2.11 runs the module forward only, on zeros. This can go with 2.11."""

    def __init__(
        self,
        submodule: nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device,
        input_args: Any = None,
        output_args: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        place = submodule, stage_index, num_stages, device
        runs_module = input_args is not None and output_args is None
        with _trial(submodule, device) if runs_module else contextlib.nullcontext():
            super().__init__(*place, input_args, output_args, *args, **kwargs)

    def _shape_inference(self, args: Any, kwargs: Any = None) -> Any:
        kwargs = tree_map_only(Tensor, _copied, kwargs)
        with _trial(self.submod, self.device):
            return super()._shape_inference(args, kwargs)  # type: ignore[misc]


if not TYPE_CHECKING and not since(2, 12):
    Inferring = _Torch211Inferring
