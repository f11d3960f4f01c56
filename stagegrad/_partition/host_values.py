"""Answers a model's questions about its masks and positions without waiting for the device.

Code that builds a mask asks whether anything is padded, or packed. Reading that from an accelerator
would drain its queue in every forward pass of every stage. So the calls on integer tensors between
the blocks are noted, and repeated on the host's copy of the batch if a result is read.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stagegrad._partition import operations
from stagegrad._partition.notes import tensors_of
from stagegrad._torch.tensors import tree_map, version_of

_READS = frozenset({"__bool__", "__int__", "__index__", "item", "tolist"})
_FACTORIES = frozenset({"arange", "zeros", "ones", "full", "tensor"})
_CPU = torch.device("cpu")


class _Recipe:
    """How to make a tensor's values on the host."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self.make = functools.cache(make)


class HostValues(TorchFunctionMode):
    """`copies` pairs tensors on the device with their like on the host."""

    def __init__(self, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._known = WeakIdKeyDictionary()  # each tensor's recipe, and the version that it gives
        for tensor, copy in copies:
            self._known[tensor] = _Recipe(copy.clone), version_of(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = operations.name_of(func)
        if name in _READS and (recipe := self._recipe(args[0])):
            return func(recipe.make())
        result = func(*args, **kwargs)
        if name == "data":  # a write through it would move no version
            self._known.pop(args[0], None)
        if type(result) is not Tensor or result.is_floating_point() or operations.runs_once(name):
            return result
        given = tensors_of((args, kwargs))
        # A tensor that the call has written to has no recipe any more.
        if all(map(self._recipe, given)) if given else name in _FACTORIES:
            arguments = tree_map(self._on_host, (args, kwargs))
            recipe = _Recipe(functools.partial(_repeated, func, arguments))
            self._known[result] = recipe, version_of(result)
        return result

    def _recipe(self, tensor: Tensor) -> _Recipe | None:
        recipe, version = self._known.get(tensor, (None, None))
        is_current = recipe and not tensor.is_inference() and version == version_of(tensor)
        return recipe if is_current else None

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._recipe(value)
        return _CPU if isinstance(value, torch.device) else value


def _repeated(function: Any, arguments: Any) -> Tensor:
    args, kwargs = tree_map(lambda one: one.make() if isinstance(one, _Recipe) else one, arguments)
    result: Tensor = function(*args, **kwargs)
    return result.cpu()  # the call may have named its device in words
