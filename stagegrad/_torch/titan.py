"""torchtitan's private names, as of 0.4.

This can go with the first torchtitan that has settings for a pipeline's stages and schedule.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch import Tensor

# What `pipeline_llm` calls to get each.
_BUILDERS = {
    "stage": "PipelineStage",
    "cut": "_generate_llm_fqn_per_model_part",
    "placement": "_get_pp_rank_to_stage_indices_mapping",
    "order": "_build_pipeline_schedule",
}


def building_with(**builders: Callable[..., Any]) -> AbstractContextManager[object]:
    """Swap what builds a pipeline's `stage`, `cut`, `placement` or `order`."""
    swaps: dict[str, Any] = {_BUILDERS[name]: builder for name, builder in builders.items()}
    target = "torchtitan.distributed.pipeline_parallel"
    patch: AbstractContextManager[object] = mock.patch.multiple(target, **swaps)
    return patch


def trainer_class(config: Any) -> Any:
    """Return the class that `config.build()` makes."""
    return config._owner


def build_for_trial(model_config: Any) -> Any:
    """Build a model that computes as under a split schedule, and that no trainer will notice."""
    from torchtitan.distributed.pipeline_parallel import _disable_inplace_wgrad_accum
    from torchtitan.models.common.aux_loss import AuxLoss

    # The process counts its auxiliary losses, and divides what it logs by that count.
    with mock.patch.dict(AuxLoss._group_counts):
        model = model_config.build()
    _disable_inplace_wgrad_accum([model])
    return model


def part_of(model: Any, names: list[str]) -> Any:
    """Return a copy of a decoder with only these modules, as a stage holds it."""
    from torchtitan.distributed.pipeline_parallel import _split_module

    return _split_module(model, names)


def leave_head_to_loss(part: Any, loss_fn: Any) -> None:
    """Let a chunked loss apply the output layer."""
    loss_fn.set_lm_head(part.lm_head)
    part._skip_lm_head = True


def attention_metadata(model: Any, positions: Tensor, **limits: int | None) -> Any:
    """Return a decoder's masks, or its documents' offsets."""
    return model._get_attention_metadata(positions, **limits)
