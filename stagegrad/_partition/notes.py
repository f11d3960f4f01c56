"""Python values as JSON, with numbers in place of the tensors."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stagegrad._partition.blanks import Pending, Unsent

_NESTED = tuple, list, dict
_PLAIN = frozenset({type(None), bool, int, float, str})
_CONTAINERS: dict[str, Any] = {
    "tuple": tuple,
    "list": list,
    "Size": torch.Size,
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
}


def leaves_of(value: Any, found: list[Any] | None = None) -> list[Any]:
    """Return what nested tuples, lists, dicts and slices hold. Much quicker than a pytree."""
    found = [] if found is None else found
    for member in value.values() if isinstance(value, dict) else value:
        if isinstance(member, _NESTED):
            leaves_of(member, found)
        elif type(member) is slice:
            found += member.start, member.stop, member.step
        elif not isinstance(member, Pending):
            found.append(member)
    return found


def tensors_of(*values: Any) -> list[Tensor]:
    """Return the tensors among the leaves."""
    return [leaf for leaf in leaves_of(values) if isinstance(leaf, Tensor)]


def replaced(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Return a value with each tensor changed. A container in which none is, is not copied."""
    if isinstance(value, Tensor):
        return change(value)
    if not isinstance(value, tuple | list) and type(value) not in (dict, collections.OrderedDict):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [replaced(member, change) for member in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    return _built(type(value), zip(value, new, strict=True) if isinstance(value, dict) else new)


def _built(kind: Any, members: Any) -> Any:
    return kind(*members) if hasattr(kind, "_fields") else kind(members)


class Codec:
    """A tensor is written as a number, and anything else as a list that starts with its kind.

    A note only names types. Every rank learns the named tuples from its own trial.
    """

    def __init__(self) -> None:
        self._kinds = dict(_CONTAINERS)
        self.unsent: list[str] = []  # the types that `encode` could not write

    def encode(self, value: Any, number: Callable[[Any], int | None]) -> Any:
        """Return JSON's form of a value. `number` takes the tensors, and may take other objects."""
        kind = type(value)
        if isinstance(value, Tensor) and not isinstance(value, Pending):
            return number(value)
        if kind in _PLAIN:
            return ["plain", value]
        if isinstance(value, torch.dtype | torch.layout):
            return ["torch", name_in_torch(value)]
        name = kind.__qualname__
        if isinstance(value, tuple) and hasattr(kind, "__match_args__"):
            self._kinds[name := f"{kind.__module__}.{name}"] = kind
        if self._kinds.get(name) is kind:
            members = value.items() if isinstance(value, dict) else value
            return [name, *(self.encode(member, number) for member in members)]
        if not isinstance(value, Pending) and (code := number(value)) is not None:
            return code
        self.unsent.append(name)
        return ["unsent", name]

    def decode(self, code: Any, numbered: Callable[[int], Any]) -> Any:
        """Return the value that `encode` was given."""
        if type(code) is int:
            return numbered(code)
        name = code[0]
        if name == "plain":
            return code[1]
        if name == "torch":
            return getattr(torch, code[1])
        kind = self._kinds.get(name) or vars(torch.return_types).get(name.rpartition(".")[2])
        if kind is None:
            return Unsent(code[1] if name == "unsent" else name)
        members = [self.decode(member, numbered) for member in code[1:]]
        return tuple(members) if kind is tuple else _built(kind, members)


def name_in_torch(constant: torch.dtype | torch.layout) -> str:
    """Return the name that a dtype or a layout has in `torch`."""
    return str(constant).removeprefix("torch.")
