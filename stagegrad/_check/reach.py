"""Finds the modules and tensors that a function refers to."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module

_DEEPEST_REFERENCE = 4
_LONGEST_CONTAINER = 1000


def _references(value: Any, path: str) -> list[tuple[str, object]]:
    """Return what a callable, container or object refers to, with a name for each."""
    if isinstance(value, types.FunctionType):
        code, found = value.__code__, {}
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                found[name] = cell.cell_contents
        arguments = reversed(code.co_varnames[: code.co_argcount])
        found |= zip(arguments, reversed(value.__defaults__ or ()), strict=False)
        scope = value.__globals__
        return [*found.items(), *((name, scope[name]) for name in code.co_names if name in scope)]
    if isinstance(value, types.MethodType):
        return [("self", value.__self__), (path, value.__func__)]
    if isinstance(value, functools.partial):
        return [(path, value.func), ("args", value.args), *value.keywords.items()]
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{path}[{k!r}]", v) for k, v in items] if len(value) <= _LONGEST_CONTAINER else []
    if isinstance(value, type | types.ModuleType):
        return []
    return [(f"{path}.{name}", item) for name, item in getattr(value, "__dict__", {}).items()]


def within_reach(fn: Callable[[], object]) -> Iterator[tuple[str, Module | Tensor]]:
    """Yield the modules and tensors that `fn` refers to, nearest first.

    A forward hook would find them all, but would change what torch.compile traces.
    """
    queue: deque[tuple[str, object, int]] = deque([("fn", fn, 0)])
    seen = set()
    while queue:
        path, value, depth = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Module | Tensor):
            yield path, value
        elif depth < _DEEPEST_REFERENCE:
            queue += [(name, item, depth + 1) for name, item in _references(value, path)]
