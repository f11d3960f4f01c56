"""What a stage sends and receives. See Note [What is sent is raw memory].

torch decides who talks to whom, and when. This decides what each message holds. A buffer is
made for each receive and handed over for good, so that no hook, gradient or value of one
microbatch is met by another, and its memory goes with its last reader.
"""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.distributed import P2POp
from torch.distributed.pipelining import stage as _torch
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from stagegrad._torch.releases import since
from stagegrad.pipelining._adapters.announcements import Announcements
from stagegrad.pipelining._adapters.releases import declared
from stagegrad.pipelining._adapters.steps import Step, Stepped
from stagegrad.pipelining._runtime.forms import Form, order_of, sizes_of, strides_for

Forms: TypeAlias = list[Form | None]  # None where nothing passes

# Before 2.15, torch takes a record without a buffer for one that receives nothing.
_NO_BUFFER = None if since(2, 15) else torch.empty(0)


class Transport(Stepped):
    """The messages of both of torch's kinds of stage."""

    def __init__(self, *args: Any, dynamic_shapes: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._dynamic_shapes = dynamic_shapes
        if dynamic_shapes:
            self._runtime_validate = False  # torch's debug mode would insist on the first shapes
        self._inputs: Forms = []
        self._outputs: Forms = []
        self._input_gradients: Forms = []
        self._output_gradients: Forms = []
        self._forget_messages()

    def _begin_step(self, step: Step) -> None:
        super()._begin_step(step)
        self._forget_messages()

    def clear_runtime_states(self) -> None:
        """Free all that is held for microbatches."""
        super().clear_runtime_states()
        self._forget_messages()

    def _forget_messages(self) -> None:
        self._announcements = Announcements(self.device)
        self._inputs_of: dict[int, Forms] = {}  # by microbatch, under dynamic_shapes
        self._outputs_of: dict[int, Forms] = {}
        self._from_peer: set[int] = set()  # the microbatches whose inputs are messages
        for infos in (*self.args_recv_info.values(), *self.grad_recv_info.values()):
            _drop_buffers(infos)

    # ---- Setting up

    def _strides_are_agreed(self) -> bool:
        """Whether the stages have told each other their strides. Examples may disagree."""
        return False

    def _prepare_forward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> Any:
        self.args_recv_info.clear()
        result = super()._prepare_forward_infra(1, *args, **kwargs)  # type: ignore[safe-super]
        self._inputs = self._forms(declared.received(self.args_recv_info[0]))
        self._outputs = [] if self.is_last else self._forms(declared.outputs(self))
        _repeat(self.args_recv_info, num_microbatches)
        return result

    def _prepare_backward_infra(self, num_microbatches: int, *args: Any, **kwargs: Any) -> Any:
        self.grad_recv_info.clear()
        result = super()._prepare_backward_infra(1, *args, **kwargs)  # type: ignore[safe-super]
        self.chunks = num_microbatches
        self._output_gradients = self._forms(declared.received(self.grad_recv_info[0]))
        metas = declared.input_gradients(self)
        self._input_gradients = self._inputs if metas is None else self._forms(metas)
        _repeat(self.grad_recv_info, num_microbatches)
        return result

    def _forms(self, metas: Sequence[Any]) -> Forms:
        is_agreed = self._strides_are_agreed()
        return [None if meta is None else _declared_form(meta, is_agreed) for meta in metas]

    def _get_init_p2p_neighbors_ops(self) -> list[P2POp]:
        # The two stages at the bottom of a V share a rank, and gloo cannot send to itself.
        ops = super()._get_init_p2p_neighbors_ops()
        return [op for op in ops if op.group_peer != self.group_rank]

    # ---- Forward

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        """Return the receives of a microbatch's inputs."""
        ops, forms = super().get_fwd_recv_ops(fwd_chunk_id), self._inputs
        if self._dynamic_shapes and ops:
            heard, is_uneven = self._announcements.listen(ops, [f for f in forms if f])
            if self._step is not None:
                self._step.is_uneven |= is_uneven
            resized = iter(heard)
            forms = self._inputs_of[fwd_chunk_id] = [form and next(resized) for form in forms]
        self._from_peer.add(fwd_chunk_id)
        return self._into_new_buffers(ops, self.args_recv_info[fwd_chunk_id], forms)

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        """Take the outputs of a stage on the same rank as inputs."""
        super().set_local_fwd_input(prev_stage_outputs, mb_index)
        if self._dynamic_shapes:
            tensors = _torch._normalize_model_output_as_tuple(prev_stage_outputs)
            pairs = zip(self._inputs, tensors, strict=True)
            self._inputs_of[mb_index] = [form and form.resized(sizes_of(t)) for form, t in pairs]

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> Any:
        infos = self.args_recv_info[fwd_chunk_id]
        forms = self._inputs_of.get(fwd_chunk_id, self._inputs)
        if fwd_chunk_id in self._from_peer:
            self._from_peer.remove(fwd_chunk_id)
            for info, form in zip(infos, forms, strict=True):
                if form is not None and info.buffer is not None:
                    info.buffer = form.for_module(info.buffer)
        if self._dynamic_shapes:
            _resize_dtensors(infos, forms)
        activations = super()._retrieve_recv_activations(fwd_chunk_id)
        _drop_buffers(infos)
        return activations

    def _check_outputs(self, microbatch: int, output: Any) -> None:
        """Refuse outputs that the next stage would misread, and note the sizes of the others."""
        if self.is_last:
            return
        tensors = _torch._normalize_model_output_as_tuple(output)
        if len(tensors) != len(self._outputs):
            raise RuntimeError(
                f"Stage {self.stage_index} returned {len(tensors)} outputs, and the next stage "
                f"expects {len(self._outputs)}. Return the same number for every microbatch."
            )
        is_sent = self.stage_index_to_group_rank[self.stage_index + 1] != self.group_rank
        forms: Forms = []
        for position, (form, tensor) in enumerate(zip(self._outputs, tensors, strict=True)):
            if form is not None and isinstance(tensor, Tensor):
                if fault := _fault(form, tensor, is_sent, self._dynamic_shapes):
                    raise RuntimeError(f"Output {position} of stage {self.stage_index} {fault}")
                if self._dynamic_shapes:
                    form = form.resized(sizes_of(tensor))
            forms.append(form)
        if self._dynamic_shapes:
            self._outputs_of[microbatch] = forms

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> list[P2POp]:
        """Return the sends of a microbatch's outputs."""
        ops = super().get_fwd_send_ops(fwd_chunk_id)
        forms = [
            form
            for position, form in enumerate(self._outputs_of.get(fwd_chunk_id, self._outputs))
            for stage in self.act_send_info[position]
            if form is not None and stage is not None
        ]
        for op, form in zip(ops, forms, strict=True):
            op.tensor = form.message(op.tensor)
        if self._dynamic_shapes:
            self._announcements.announce(ops, forms, self._step is None or self._step.is_uneven)
        return ops

    # ---- Backward

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        """Return the receives of the gradients of a microbatch's outputs."""
        if not (ops := super().get_bwd_recv_ops(bwd_chunk_id)):
            return ops
        forms = self._output_gradients_of(bwd_chunk_id)
        return self._into_new_buffers(ops, self.grad_recv_info[bwd_chunk_id], forms)

    def set_local_bwd_input(self, next_stage_bwd_outputs: Any, mb_index: int) -> None:
        """Take the input gradients of a stage on the same rank. `eval()` has none."""
        if self.has_backward:
            gradients = self._or_zeros(next_stage_bwd_outputs, self._output_gradients_of(mb_index))
            super().set_local_bwd_input(gradients, mb_index)

    def _retrieve_recv_grads(self, bwd_chunk_id: int) -> Any:
        infos = self.grad_recv_info[bwd_chunk_id]
        if self._dynamic_shapes:
            _resize_dtensors(infos, self._output_gradients_of(bwd_chunk_id))
        gradients = super()._retrieve_recv_grads(bwd_chunk_id)
        _drop_buffers(infos)
        return gradients

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> list[P2POp]:
        """Return the sends of a microbatch's input gradients."""
        if self.has_backward and not self.is_first and bwd_chunk_id in self.bwd_cache:
            forms = self._input_gradients_of(bwd_chunk_id)
            gradients = self._or_zeros(self.bwd_cache[bwd_chunk_id], forms)
            self.bwd_cache[bwd_chunk_id] = tuple(
                gradient if form is None else form.message(form.placed(gradient))
                for gradient, form in zip(gradients, forms, strict=True)
            )
        return super().get_bwd_send_ops(bwd_chunk_id)

    def get_local_bwd_output(self, mb_index: int) -> Any:
        """Return a microbatch's input gradients, for a stage on the same rank."""
        if not self.has_backward:
            return ()
        gradients = super().get_local_bwd_output(mb_index)  # type: ignore[no-untyped-call]
        pairs = zip(gradients, self._input_gradients, strict=False)
        return tuple(form.placed(gradient) if form else gradient for gradient, form in pairs)

    def _input_gradients_of(self, microbatch: int) -> Forms:
        tensors = self._inputs_of.get(microbatch)
        return self._sized_like(self._input_gradients, tensors, declared.inputs)

    def _output_gradients_of(self, microbatch: int) -> Forms:
        tensors = self._outputs_of.get(microbatch)
        return self._sized_like(self._output_gradients, tensors, declared.outputs)

    def _sized_like(
        self, gradients: Forms, tensors: Forms | None, metas: Callable[[Any], Sequence[Any]]
    ) -> Forms:
        if tensors is None:
            return gradients
        pairs = enumerate(zip(gradients, tensors, strict=True))
        forms: Forms = []
        for position, (gradient, tensor) in pairs:
            if gradient is None or tensor is None:
                forms.append(None)
            elif gradient.placements == tensor.placements:
                forms.append(gradient.resized(tensor.sizes))
            else:  # such as a partial gradient of a sharded DTensor
                mesh = self._mesh_cache.get_mesh(metas(self)[position].mesh_cache_key)
                whole = tensor.global_shape
                part, _ = compute_local_shape_and_global_offset(whole, mesh, gradient.placements)
                forms.append(gradient.resized((*part, *whole)))
        return forms

    def _or_zeros(self, gradients: Sequence[Tensor | None], forms: Forms) -> tuple[Any, ...]:
        """Put zeros where a gradient is expected and there is none."""
        # On 2.11 the gradients of keyword arguments come last, and go nowhere.
        return tuple(
            form.buffer(self.device).zero_() if gradient is None and form else gradient
            for gradient, form in zip(gradients, forms, strict=False)
        )

    def _into_new_buffers(
        self, ops: list[P2POp], infos: Sequence[Any], forms: Forms
    ) -> list[P2POp]:
        expected = [(info, form) for info, form in zip(infos, forms, strict=True) if form]
        for op, (info, form) in zip(ops, expected, strict=True):
            info.buffer = form.buffer(self.device)
            op.tensor = info.buffer if form.sent_order is None else form.message(info.buffer)
        return ops


def _declared_form(meta: Any, is_agreed: bool) -> Form:
    """Read torch's record of a tensor. The other end has the same strides if `is_agreed`."""
    if isinstance(meta, Tensor):  # torch 2.11, whose buffers are all contiguous
        return Form(tuple(meta.shape), meta.dtype, None, None)
    order = order_of(meta.shape, meta.stride)
    return Form(
        tuple(meta.shape),
        meta.dtype,
        order,
        order if is_agreed else None,
        tuple(getattr(meta, "global_shape", ())),
        tuple(getattr(meta, "placements", ())),
    )


def _drop_buffers(infos: Sequence[Any]) -> None:
    for info in infos:
        if getattr(info, "buffer", None) is not None:
            info.buffer = _NO_BUFFER


def _repeat(infos: dict[int, Any], microbatches: int) -> None:
    """Give every microbatch the first one's records, without the buffers that torch would make."""
    _drop_buffers(infos[0])
    for microbatch in range(1, microbatches):
        infos[microbatch] = tuple(map(copy.copy, infos[0]))


def _resize_dtensors(infos: Sequence[Any], forms: Forms) -> None:
    """Tell torch the sizes with which to wrap the local parts that arrive."""
    for info, form in zip(infos, forms, strict=True):
        if form is not None and form.placements:
            meta = info.tensor_meta
            order = order_of(meta.global_shape, meta.global_stride)
            info.tensor_meta = dataclasses.replace(
                meta,
                global_shape=torch.Size(form.global_shape),
                global_stride=strides_for(form.global_shape, order),
            )


def _fault(form: Form, tensor: Tensor, is_sent: bool, may_resize: bool) -> str | None:
    """Say how a tensor differs from what the next stage expects, and what to do."""
    rebuild = "Declare the right one in output_args and input_args, or build new stages."
    if is_sent and tensor.dtype != form.dtype:
        return f"has dtype {tensor.dtype}, and the next stage expects {form.dtype}. {rebuild}"
    if since(2, 12) and (placements := getattr(tensor, "placements", ())) != form.placements:
        return f"is placed {placements}, and the next stage expects {form.placements}. {rebuild}"
    sizes = sizes_of(tensor) if form.placements else tuple(tensor.shape)
    if sizes == form.sizes or (may_resize and len(sizes) == len(form.sizes)):
        return None
    shapes = (
        f"has shape {tuple(tensor.shape)}, and the next stage expects "
        f"{form.global_shape or form.shape}."
    )
    if may_resize:
        return f"{shapes} dynamic_shapes lets sizes change, but not the number of dimensions."
    return f"{shapes} To let shapes change, pass dynamic_shapes=True to every stage on every rank."
