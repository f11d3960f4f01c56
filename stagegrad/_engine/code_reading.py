"""Tells from the names in a Function's backward what it may do. Each answer is only a forecast."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

import torch
from torch.autograd import Function

_DEEPEST_CALL = 3
# C++ extensions and other Functions have a `backward` too, so that name alone says nothing.
_SIGNS_OF_AUTOGRAD = {"autograd", "enable_grad", "set_grad_enabled", "grad"}


class _Reading(NamedTuple):
    names: set[str]
    values: list[object]  # what those may stand for


def _read(function: type[Function]) -> Iterator[_Reading]:
    """Yield the backward, and the user's functions near it that it names."""
    seen: set[FunctionType] = set()
    level: list[object] = [function.backward, function.vjp]
    for _ in range(_DEEPEST_CALL + 1):
        fresh = {found for found in map(_users_function, level) if found} - seen
        seen |= fresh
        level = []
        for found in fresh:
            names = {name for code in _codes(found.__code__) for name in code.co_names}
            values = _referents(found, names, function)
            yield _Reading(names, values)
            level += values


def starts_backward(function: type[Function]) -> bool:
    """Whether the backward seems to call torch's.

    Such a node runs before the leaves inside it are yielded. A wrong yes only runs the node
    early. A wrong no is caught when the node runs: see reentrant.py.
    """
    return any(
        "run_backward" in names
        or ("backward" in names and bool(names & _SIGNS_OF_AUTOGRAD))
        or any(v is torch.autograd.backward or v is torch.Tensor.backward for v in values)
        for names, values in _read(function)
    )


def frees_storage(function: type[Function]) -> bool:
    """Whether the backward seems to resize a storage, which no operator would show.

    A wrong no is an error when the matmul that lost its operand is due.
    """
    return any(
        "resize_" in names and any(name.endswith("storage") for name in names)
        for names, _ in _read(function)
    )


def _users_function(value: object) -> FunctionType | None:
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    found = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if isinstance(found, FunctionType) and not (found.__module__ or "").startswith("torch."):
        return found
    return None


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _referents(found: FunctionType, names: set[str], owner: type) -> list[object]:
    """Return what a function's names may stand for, without running any of the user's code."""
    values = [found.__globals__[name] for name in names & found.__globals__.keys()]
    for cell in found.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            continue
    scopes = [value for value in values if inspect.isclass(value) or inspect.ismodule(value)]
    ours = [scope for scope in scopes if scope.__name__.partition(".")[0] != "torch"]
    members = (
        inspect.getattr_static(scope, name, None) for scope in (owner, *ours) for name in names
    )
    return [*values, *members]
