"""Puts a rank's own tensors on its device, and makes those that were on the meta device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from stagegrad._partition.copies import joined
from stagegrad._partition.layers import Layers
from stagegrad._partition.sandbox import random_state_kept, seed_torch
from stagegrad._torch.tensors import version_of
from stagegrad.pipelining._training.ties import local_part


def materialize(
    model: nn.Module, layers: Layers, is_own: Callable[[str], bool], device: torch.device
) -> list[str]:
    """Return the names of the tensors that have no values yet."""
    made: dict[Tensor, Tensor] = {}
    fresh = []
    with torch.no_grad():
        for name, table, key in list(_slots(model)):
            tensor = table[key]
            if not is_own(name):
                continue
            if tensor.is_meta:
                table[key] = made[tensor] = (
                    made[tensor] if tensor in made else _unset(tensor, device)
                )
                fresh.append(name)
            elif tensor.device != device:
                _move(tensor, device)
        if not fresh:
            return []
        _initialise(model, layers, set(made.values()), device)
    saved = model.state_dict(keep_vars=True)
    tensors = {name: table[key] for name, table, key in _slots(model)}
    unset = [name for name in fresh if is_unset(tensors[name])]
    if lost := [name for name in unset if name not in saved]:
        raise ValueError(
            f"The buffer {lost[0]} is on the meta device, and neither a checkpoint nor "
            "reset_parameters() gives it a value. Make that buffer on a real device."
        )
    return unset


def is_unset(tensor: Tensor) -> bool:
    """Whether a tensor is still as `_unset` made it."""
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(local_part(tensor).isnan().any())
    return version_of(tensor) == 0


def _move(tensor: Tensor, device: torch.device) -> None:
    """Keep the object, which the layers and the user's model share."""
    moved, gradient = tensor.to(device), tensor.grad
    try:
        tensor.data = moved
    except RuntimeError:  # torch refuses that for an accelerator that comes as a plug-in
        if isinstance(tensor, nn.Parameter):
            moved = nn.Parameter(moved, tensor.requires_grad)
        vars(moved).update(vars(tensor))
        torch.utils.swap_tensors(tensor, moved)
    tensor.grad = None if gradient is None else gradient.to(device)


def _unset(like: Tensor, device: torch.device) -> Tensor:
    value = torch.nan if like.is_floating_point() or like.is_complex() else 0
    made = torch.full(like.shape, value, dtype=like.dtype, device=device)
    return nn.Parameter(made, like.requires_grad) if isinstance(like, nn.Parameter) else made


def _slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Tensor], str]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for table in (vars(module)["_parameters"], vars(module)["_buffers"]):
            yield from ((joined(path, key), table, key) for key in table if table[key] is not None)


def _initialise(model: nn.Module, layers: Layers, fresh: set[Tensor], device: torch.device) -> None:
    """Initialise children before parents, each from a seed of its own, whatever the cut."""
    first_seed = torch.initial_seed()
    with random_state_kept(device):
        for number, (name, module) in reversed(list(enumerate(model.named_modules()))):
            weights = list(module.parameters())
            has_values = any(not weight.is_meta and weight not in fresh for weight in weights)
            if not has_values and not fresh.isdisjoint([*weights, *module.buffers()]):
                seed_torch(device, (first_seed * 1_000_003 + number) % 2**63)
                layers.initialise(name, module)
