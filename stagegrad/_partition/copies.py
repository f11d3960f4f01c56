"""Copies of a model's structure that share its tensors, so that the model is never edited."""

import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def joined(path: str, name: str) -> str:
    """Return the full name of a module's child or tensor."""
    return f"{path}.{name}" if path else name


def is_copy(module: nn.Module) -> bool:
    """Whether a module stands for one of the model's, and may lack some of its state."""
    return "_stagegrad_copy" in vars(module)


def shallow(module: nn.Module) -> nn.Module:
    """Return a module with the same members, in tables of its own."""
    made = object.__new__(type(module))
    for name, value in vars(module).items():
        if name in _TABLES:
            value = copy.copy(value)
        elif isinstance(value, types.MethodType) and value.__self__ is module:
            value = types.MethodType(value.__func__, made)
        vars(made)[name] = value
    vars(made).update(_stagegrad_copy=True, _compiled_call_impl=None)
    return made


_TABLES = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}


def rebuilt(
    module: nn.Module,
    change: Callable[[str, Tensor], Any],
    substitutes: dict[str, nn.Module] | None = None,
    path: str = "",
) -> nn.Module:
    """Return the module with `change(name, tensor)` for each tensor, and with `substitutes`.

    Only a module with something new in it is copied. A tensor may be changed to a `Blank`.
    """
    if substitutes and path in substitutes:
        return substitutes[path]
    changed: list[tuple[str, str, Any]] = []
    for table in ("_parameters", "_buffers", "_modules"):
        for name, old in getattr(module, table).items():
            if isinstance(old, nn.Module):
                new: Any = rebuilt(old, change, substitutes, joined(path, name))
            else:
                new = old if old is None else change(joined(path, name), old)
            if new is not old:
                changed.append((table, name, new))
    if not changed:
        return module
    made, blanks = shallow(module), {}
    for table, name, new in changed:
        getattr(made, table)[name] = new
        if isinstance(new, Blank):
            blanks[name] = getattr(made, table).pop(name)
    if blanks:
        kind: type = type(module)
        made.__class__ = _with_blanks(kind, tuple(blanks))
        vars(made)["_stagegrad_blanks"] = blanks
        if not made._parameters and not made._modules:  # what hooks would see means nothing
            made._forward_hooks.clear()
    return made


class Place:
    """Where blanks are made, and what a wrapper has cast the weights around them to."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.casts: dict[torch.dtype, torch.dtype] = {}


class Blank:
    """Another stage's tensor. It reads as zeros, takes no memory, and is no part of any state."""

    def __init__(self, like: Tensor, place: Place) -> None:
        self._shape, self._dtype, self._place = like.shape, like.dtype, place

    def read(self) -> Tensor:
        """Return the zeros."""
        dtype = self._place.casts.get(self._dtype, self._dtype)
        return torch.zeros((), dtype=dtype, device=self._place.device).expand(self._shape)


@functools.cache
def _with_blanks(kind: type, names: tuple[str, ...]) -> type:
    def reader(name: str) -> property:
        return property(lambda module: module._stagegrad_blanks[name].read())

    members = {name: reader(name) for name in names}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **members})


def pieces_of(
    module: nn.Module, path: str = "", look_through: Callable[[Any], Any] = lambda child: child
) -> Iterator[tuple[str, nn.Module]]:
    """Yield each copy, and each outermost module that is the model's own."""
    yield path, module
    if is_copy(module):
        for name, child in module._modules.items():
            if (found := look_through(child)) is not None:
                yield from pieces_of(found, joined(path, name), look_through)
