"""DistributedDataParallel's reducer.

This can go with the first torch that lets a backward pass, and not only a forward pass, ask
for a reduction. None does, through 2.16.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def parameters_of(module: DistributedDataParallel) -> Sequence[Tensor]:
    """Return the parameters that the reducer was built for."""
    return module._module_parameters


def fixed_schedule_option(module: DistributedDataParallel) -> str | None:
    """Return the option, if any, under which DDP decides by itself when to reduce."""
    if module.static_graph:
        return "static_graph=True"
    return "delay_all_reduce_named_params" if module._delay_all_reduce_params else None


def arm(module: DistributedDataParallel, outputs: list[Tensor]) -> None:
    """Make the next gradients set off a reduction, as a forward pass would."""
    # The reducer notes the order of its first reduction, and fails if a second adds to the notes.
    if module.reducer._rebuild_buckets():
        module._has_rebuilt_buckets = True
    module.reducer.prepare_for_backward(outputs)


def require_reduced(module: DistributedDataParallel) -> None:
    """Raise if a reduction has begun but a parameter got no gradient."""
    module._check_reducer_finalized()


def abandon_reduction(module: DistributedDataParallel) -> None:
    """Reset a reducer that an error has left in the middle of a reduction."""
    try:
        require_reduced(module)
    except RuntimeError:
        module.reducer._reset_state()


def was_armed_by_forward(module: DistributedDataParallel) -> bool:
    """Whether the latest forward pass armed the reducer, and `note_reduced` has not followed."""
    return module.require_forward_param_sync is True


def note_reduced(module: DistributedDataParallel) -> None:
    """Mark the flag that each forward pass sets, leaving it as true as it was."""
    module.require_forward_param_sync = int(module.require_forward_param_sync)  # type: ignore[assignment]
