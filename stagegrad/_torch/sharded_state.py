"""The parameters that FSDP2 manages, and the state that it keeps within a step.

This can go with the first torch that lists those parameters, and lets a step be paused or
given up. None does, through 2.16.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.nn import Module

from stagegrad._torch import fsdp
from stagegrad._torch.releases import since


def _parts(module: Module) -> list[Module]:
    """Return what `modules()` yields, several times as fast: each step asks for it twice."""
    parts, seen = [module], {id(module)}
    for part in parts:
        for child in part._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                parts.append(child)
    return parts


def _states(parts: list[Module]) -> list[Any]:
    units: list[Any] = [unit for unit in parts if isinstance(unit, FSDPModule)]
    return list(dict.fromkeys(unit._get_fsdp_state() for unit in units))


def _groups(state: Any) -> list[Any]:
    # One group to a state: this can go with 2.11.
    groups = state._fsdp_param_groups if since(2, 12) else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _managed(parts: list[Module]) -> list[Any]:
    groups = (group for state in _states(parts) for group in _groups(state))
    return [managed for group in groups for managed in group.fsdp_params]


def _gathered(managed: list[Any]) -> list[Tensor]:
    return [one._unsharded_param for one in managed if hasattr(one, "_unsharded_param")]


def _unreduced(managed: list[Any]) -> list[tuple[Any, str]]:
    """Return each (object, attribute) that may hold a gradient which is not yet reduced."""
    places = [(parameter, "grad") for parameter in _gathered(managed)]
    if not since(2, 15):  # the accumulator of another dtype: this can go with 2.14
        places += [(one, "unsharded_accumulated_grad") for one in managed]
    return places


def trained_parameters(module: Module) -> list[Tensor]:
    """Return the parameters that an optimizer sees, even while FSDP2 has gathered them."""
    parts = _parts(module)
    managed = _managed(parts)
    found = {id(p): p for part in parts for p in part._parameters.values() if p is not None}
    for gathered in _gathered(managed):
        found.pop(id(gathered), None)
    found.update((id(one.sharded_param), one.sharded_param) for one in managed)
    return list(found.values())


def origins(module: Module) -> Iterator[tuple[int, Tensor, str]]:
    """Yield what is left of each weight that was ever sharded: (its number, a copy, its name)."""
    for one in _managed(_parts(module)):
        if hasattr(one, "_orig_param_uid"):
            owner = one._module_info
            name = f"{type(owner.module).__name__}.{owner.param_name}"
            yield one._orig_param_uid, one.sharded_param, name
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "_fsdp_orig_uid"):
            yield parameter._fsdp_orig_uid, parameter, name


@contextlib.contextmanager
def gradients_set_aside(module: Module) -> Iterator[None]:
    """Take every gradient away, reduced or not, and put it back in place of any that is made."""
    places = [(parameter, "grad") for parameter in trained_parameters(module)]
    places += _unreduced(_managed(_parts(module)))
    kept = [getattr(*place) for place in places]
    for place in places:
        setattr(*place, None)
    try:
        yield
    finally:
        for place, gradient in zip(places, kept, strict=True):
            setattr(*place, gradient)


def gather(module: Module) -> None:
    """Gather each parameter that is sharded now."""
    for unit in _parts(module):
        if isinstance(unit, FSDPModule):
            unit.unshard()


def reshard(module: Module) -> None:
    """Free each parameter that is gathered now."""
    for unit in _parts(module):
        if isinstance(unit, FSDPModule):
            unit.reshard()


def reduce(root: Any) -> None:
    """Reduce the gradients that a step's backward passes have held back, and reshard."""
    root.set_reshard_after_backward(True)
    root.set_requires_gradient_sync(True)
    if since(2, 15):
        root.finalize_backward()
        root.set_manual_backward_finalization(False)
        return
    root.set_is_last_backward(True)
    for state in root._get_fsdp_state()._state_ctx.all_states:
        for group in _groups(state):
            group.post_backward()
    fsdp.end_backward(root)


def settle(root: Module) -> None:
    """End a backward pass, and move even the gradients that came late to their accumulators."""
    for state in _states(_parts(root)):
        for group in _groups(state):
            group._training_state = TrainingState.IDLE
    fsdp.end_backward(root)


@contextlib.contextmanager
def backward_paused(root: Module) -> Iterator[None]:
    """Let whole weight passes run in the middle of another microbatch's backward pass.

    They leave every unit idle, and an idle unit takes a checkpoint's recomputation for a new
    forward pass.
    """
    states = _states(_parts(root))
    holders = [*states, *(group for state in states for group in _groups(state))]
    phases = [holder._training_state for holder in holders]
    context = states[0]._state_ctx
    is_queued = context.post_backward_final_callback_queued
    settle(root)
    try:
        yield
    finally:
        context.post_backward_final_callback_queued = is_queued
        for holder, phase in zip(holders, phases, strict=True):
            holder._training_state = phase


def abandon_step(module: Module) -> None:
    """Reshard, and drop the unreduced gradients, which `zero_grad()` cannot reach."""
    for state in _states(_parts(module)):
        if state._is_root and since(2, 13):
            state._reset_iter_state()
        elif state._is_root:
            _reset(state)
    for place in _unreduced(_managed(_parts(module))):
        setattr(*place, None)


def _reset(root: Any) -> None:
    """Make every unit idle and sharded. This can go with 2.12."""
    context = root._state_ctx
    context.iter_forward_root, context.post_backward_final_callback_queued = None, False
    for state in context.all_states:
        state._training_state = TrainingState.IDLE
        state._modules_to_run_forward.clear()
        for group in _groups(state):
            group._training_state = TrainingState.IDLE
            group.wait_for_unshard()
            group.reshard()


def _number_origins() -> None:
    """Make FSDP2 note which weight each shard came from, as it does from 2.12. Goes with 2.11."""
    initialize, numbers = FSDPParam.__init__, itertools.count()

    @functools.wraps(initialize)
    def numbering(self: Any, param: Tensor, *args: Any, **kwargs: Any) -> None:
        initialize(self, param, *args, **kwargs)  # type: ignore[arg-type]
        self._orig_param_uid = vars(param).setdefault("_fsdp_orig_uid", next(numbers))

    FSDPParam.__init__ = numbering  # type: ignore[method-assign]


if not since(2, 12):
    _number_origins()
