"""Puts a rank's own tensors on its device, and makes those that were on the meta device."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stagegrad._partition.layers import Layers
from stagegrad._partition.sandbox import random_state_kept, seed_torch
from stagegrad._partition.skeleton import joined
from stagegrad._torch.tensor_hooks import copy_hooks
from stagegrad._torch.tensors import swap_values, version_of
from stagegrad.pipelining._training.storage.adapters import (
    initialise_adapter,
    original_names,
    settings_of,
)
from stagegrad.pipelining._training.storage.names import plain, synonyms


class Inventory(NamedTuple):
    """The model's tensors as they were before any wrapper replaced or untied them."""

    names: dict[str, list[str]]  # for each name in its state dict, all the names of that tensor
    made: dict[str, bool]  # this rank's that were on the meta device: has each been initialised?
    is_partly_loaded: bool  # as after `load_state_dict` with `assign` and without `strict`


def materialize(
    model: nn.Module, layers: Layers, is_own: Callable[[str], bool], device: torch.device
) -> Inventory:
    """Change the model's own tables, so that its ties stay."""
    names = synonyms(model.state_dict(keep_vars=True))
    is_partly_loaded = _is_partly_loaded(model)
    slots = [(name, table, key, table[key]) for name, table, key in _slots(model)]
    made: dict[Tensor, Tensor] = {}
    with torch.no_grad():
        for tensor in dict.fromkeys(tensor for name, *_, tensor in slots if is_own(name)):
            if tensor.is_meta:
                made[tensor] = _unset(tensor, device)
            elif tensor.device != device:
                _move(tensor, device)
        for _, table, key, tensor in slots:
            table[key] = made.get(tensor, tensor)
        if made:
            _initialise(model, layers, set(made.values()), device)
    for like, tensor in made.items():  # only now, since an attribute may say "initialised"
        _take_attributes(tensor, like)
    is_set = {
        plain(name): not _is_unset(table[key]) for name, table, key, old in slots if old in made
    }
    if lost := [name for name in is_set if not is_set[name] and name not in names]:
        raise ValueError(
            f"The buffer {lost[0]} is on the meta device, and neither a checkpoint nor "
            "reset_parameters() gives it a value. Make that buffer on a real device."
        )
    saved = {name: is_set[name] for name in is_set if name in names}
    return Inventory(names, saved, is_partly_loaded)


def _is_partly_loaded(model: nn.Module) -> bool:
    """Adapters do not count, nor vectors, which some layers make on the CPU in any case."""
    originals = original_names(model)
    return (
        len(
            {
                weight.is_meta
                for name, weight in model.named_parameters()
                if weight.is_meta or (weight.dim() > 1 and originals[plain(name)] is not None)
            }
        )
        > 1
    )


def _is_unset(tensor: Tensor) -> bool:
    """Whether a tensor is still as `_unset` made it."""
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return version_of(tensor) == 0


def _take_attributes(tensor: Tensor, like: Tensor) -> None:
    if issubclass(type(like), nn.Parameter):
        tensor.__class__ = type(like)
    vars(tensor).update(vars(like))
    if isinstance(like, nn.Parameter) and like.grad_dtype != like.dtype:
        tensor.grad_dtype = like.grad_dtype
    copy_hooks(like, tensor)


def _move(tensor: Tensor, device: torch.device) -> None:
    """Keep the object, which the layers and the user's model share."""
    moved, gradient = tensor.to(device), tensor.grad
    try:
        tensor.data = moved
    except RuntimeError:  # torch refuses that for an accelerator that comes as a plug-in
        swap_values(tensor, moved.detach().requires_grad_(tensor.requires_grad))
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
    first_seed, adapters = torch.initial_seed(), settings_of(model)
    with random_state_kept(device):
        for number, (name, module) in reversed(list(enumerate(model.named_modules()))):
            weights = list(module.parameters())
            has_values = any(not weight.is_meta and weight not in fresh for weight in weights)
            if not has_values and not fresh.isdisjoint([*weights, *module.buffers()]):
                seed_torch(device, (first_seed * 1_000_003 + number) % 2**63)
                layers.initialise(name, module)
                initialise_adapter(module, adapters)
