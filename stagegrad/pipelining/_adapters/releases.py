"""torch's base class of pipeline stages, with older releases brought level with 2.13.

Before 2.13 a stage has no answer for an input without a gradient, such as a mask or an
unused tensor. 2.11 also keeps its records of shapes elsewhere. Each class can go with the
release that it is named for.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch.distributed.pipelining import stage as _torch

from stagegrad._torch.releases import since


class _Declared:
    """Finds torch's record of each tensor that passes, or None where nothing does."""

    def received(self, infos: Sequence[Any]) -> list[Any]:
        return [None if info.is_root_arg else info.tensor_meta for info in infos]

    def inputs(self, stage: Any) -> Sequence[Any]:
        return self.received(stage.args_recv_info[0])

    def outputs(self, stage: Any) -> Sequence[Any]:
        return list(stage._stage_meta.outputs)

    def input_gradients(self, stage: Any) -> Sequence[Any] | None:
        """Return None if they are just like the inputs."""
        return list(stage._stage_meta.input_grads or ())


class _Torch211Declared(_Declared):
    def received(self, infos: Sequence[Any]) -> list[Any]:
        return [getattr(info, "buffer", None) for info in infos]

    def outputs(self, stage: Any) -> Sequence[Any]:
        return list(stage.get_outputs_meta())

    def input_gradients(self, stage: Any) -> None:
        return None


class _Torch211Stage(_torch._PipelineStageBase):
    """2.11 expects a gradient for every input, and makes even a mask require grad."""

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        # Keeps torch from marking every buffer. `_retrieve_recv_activations` marks those it can.
        has_backward, self.has_backward = self.has_backward, False
        try:
            return super()._prepare_forward_infra(*args, **kwargs)  # type: ignore[safe-super]
        finally:
            self.has_backward = has_backward

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        """Take the outputs of a stage on the same rank as inputs."""
        outputs = _torch._normalize_model_output_as_tuple(prev_stage_outputs)
        for info, output in zip(self.args_recv_info[mb_index], outputs, strict=True):
            info.buffer = output.detach()

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> Any:
        activations = super()._retrieve_recv_activations(fwd_chunk_id)
        for activation in activations:
            if activation.is_floating_point() or activation.is_complex():
                activation.requires_grad_(self.has_backward)
        return activations

    def _validate_fwd_input(self, *_: Any) -> None:
        """Leave the checks to `Transport`, which knows which changes it can carry."""

    _validate_fwd_outputs = _validate_fwd_input


class _Torch212Stage(_torch._PipelineStageBase):
    """2.12 knows which gradients are expected, but tries to send the others too."""

    def _create_grad_send_info(self, args_recv_info: tuple[Any, ...]) -> list[int | None]:
        stages = super()._create_grad_send_info(args_recv_info)
        pairs = zip(stages, self._stage_meta.input_grads or (), strict=True)
        return [None if expected is None else stage for stage, expected in pairs]


declared = _Declared() if since(2, 12) else _Torch211Declared()

if TYPE_CHECKING or since(2, 13):
    StageBase = _torch._PipelineStageBase
else:
    StageBase = _Torch212Stage if since(2, 12) else _Torch211Stage
