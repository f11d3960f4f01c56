"""FSDP's state, reached without importing FSDP, which is slow.

This can go with the first torch in which a backward pass may pause under FSDP2. None lets
it, through 2.16.
"""

import sys
from typing import Any

from stagegrad._torch.releases import since

# From this release the schedule ends FSDP2's backward pass by hand.
_ENDS_MANUALLY = since(2, 15)


def is_sharded(module: object) -> bool:
    """Whether `fully_shard` or `replicate` has been applied to this very module."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def reducing_function() -> type | None:
    """Return the Function in whose backward FSDP2 reduces, or None if FSDP2 is not in use."""
    groups = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    return None if groups is None else groups.RegisterPostBackwardFunction


def begin_microbatch(root: Any) -> None:
    """Say before a forward pass that its backward pass will be ended by hand."""
    if _ENDS_MANUALLY:
        root.set_manual_backward_finalization(True)


def hold_reduction(root: Any) -> None:
    """Keep the next backward pass from reducing gradients or resharding."""
    if not _ENDS_MANUALLY:
        root.set_is_last_backward(False)
    root.set_reshard_after_backward(False)
    root.set_requires_gradient_sync(False)


def end_backward(root: Any) -> None:
    """Do what FSDP2 does at the end of a backward pass."""
    state = root._get_fsdp_state()
    # None means that no backward hook has fired in this step, and the callback then raises.
    if not _ENDS_MANUALLY or state._state_ctx.manual_backward_finalization_active is not None:
        state._root_post_backward_final_callback()


def flat_parameter_modules(leaf: Any) -> list[Any]:
    """Return the modules whose weights FSDP1 has joined into a leaf, or none for any other."""
    flat = sys.modules.get("torch.distributed.fsdp._flat_param")
    return list(leaf._modules) if flat and isinstance(leaf, flat.FlatParameter) else []


def flat_parameter_hook(leaf: Any) -> object:
    """Return FSDP1's record of the hook that reduces a leaf. A backward pass's end drops it."""
    return getattr(leaf, "_post_backward_hook_state", None)
