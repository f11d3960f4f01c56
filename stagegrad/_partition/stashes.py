"""The containers in which a model's Python can leave something for later."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from stagegrad._torch.modules import CALL, TABLES, forward_hook_tables, tensor_tables

_DEEPEST = 5
_LARGEST = 4096  # members of a container that is searched
_NOTHING = object()
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"} - {"types", "argparse"}
_ATOMS = frozenset({type(None), bool, int, float, str})


class Stash:
    """A list, a set, a closure's cell, or a dict, and what it held when it was found."""

    def __init__(self, container: Any, keys: Iterable[str] | None = None) -> None:
        self.container, self._keys = container, keys
        self._held = self.contents()

    def contents(self) -> dict[Any, Any]:
        """Return what it holds now."""
        container = self.container
        if isinstance(container, types.CellType):
            with contextlib.suppress(ValueError):
                return {0: container.cell_contents}
            return {}
        if self._keys is not None:
            return {key: container[key] for key in self._keys if key in container}
        return dict(container if isinstance(container, dict) else enumerate(container))

    def changes(self) -> dict[Any, Any]:
        """Return the entries that are new."""
        held = self._held
        return {
            k: value for k, value in self.contents().items() if held.get(k, _NOTHING) is not value
        }

    def has_changed(self) -> bool:
        """Whether an entry is new, or has gone."""
        return bool(self.changes()) or len(self.contents()) != len(self._held)

    def put(self, key: Any, value: Any) -> None:
        """Set an entry of a dict, or a cell's contents."""
        if isinstance(self.container, types.CellType):
            self.container.cell_contents = value
        else:
            self.container[key] = value

    def restore(self, chosen: Callable[[Any], bool] | None = None) -> None:
        """Put back what it held: everything, or where the new value is `chosen`."""
        container, held = self.container, self._held
        changed = [k for k, value in self.changes().items() if chosen is None or chosen(value)]
        if chosen is None:
            changed += held.keys() - self.contents().keys()
        if isinstance(container, dict):
            for key in changed:
                if key in held:
                    container[key] = held[key]
                else:
                    del container[key]
        elif changed and isinstance(container, types.CellType):
            container.cell_contents = held.get(0)
        elif changed:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(held.values())


class Stashes:
    """All the containers that some modules and functions can reach in a few steps."""

    def __init__(self, modules: Iterable[nn.Module], *functions: Any) -> None:
        self.found: list[Stash] = []
        self.of_modules: list[Stash] = []  # their own tables of attributes and buffers
        self.strangers: list[nn.Module] = []  # the other modules that they can reach
        modules = list(modules)
        self._seen = {id(vars(module)) for module in modules}
        for module in modules:
            self.of_modules += Stash(attributes := vars(module)), Stash(_buffers_of(module))
            values = [v for name, v in attributes.items() if name not in TABLES and name != CALL]
            hooks = (hook for table in forward_hook_tables(module) for hook in table.values())
            self._search([*values, *hooks, getattr(type(module), "forward", None)], 1)
        self._search(functions, 0)

    def __iter__(self) -> Iterator[Stash]:
        return iter((*self.of_modules, *self.found))

    def restore(self, chosen: Callable[[Any], bool] | None = None) -> None:
        """Put back what each held. See `Stash.restore`."""
        for stash in self:
            stash.restore(chosen)

    def _search(self, values: Iterable[Any], depth: int) -> None:
        for value in values if depth <= _DEEPEST else ():
            if type(value) not in _ATOMS and not isinstance(value, Tensor):
                key = id(vars(value)) if isinstance(value, nn.Module) else id(value)
                if key not in self._seen:
                    self._seen.add(key)
                    self._search(list(self._members(value)), depth + 1)

    def _members(self, value: Any) -> Iterator[Any]:
        if isinstance(value, nn.Module):
            self.strangers.append(value)
        elif isinstance(value, list | dict | set | tuple):
            if len(value) <= _LARGEST and type(value).__module__ in ("builtins", "collections"):
                if not isinstance(value, tuple):
                    self.found.append(Stash(value))
                yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, types.MethodType):
            yield from (value.__self__, value.__func__)
        elif isinstance(value, types.BuiltinMethodType):  # such as a list's `append`
            yield value.__self__
        elif isinstance(value, functools.partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, types.FunctionType):
            yield from self._of_function(value)
        elif _is_ours(type(value)) and not isinstance(value, type | types.ModuleType):
            yield getattr(value, "__dict__", None)

    def _of_function(self, function: types.FunctionType) -> Iterator[Any]:
        if not _is_ours(function):
            yield getattr(function, "__wrapped__", None)
            return
        stashes = [Stash(cell) for cell in function.__closure__ or ()]
        scope = function.__globals__
        stashes.append(Stash(scope, [name for name in function.__code__.co_names if name in scope]))
        self.found += stashes
        yield from function.__defaults__ or ()
        for stash in stashes[:-1]:
            yield from stash.contents().values()
        # Other global functions would lead through the whole library.
        yield from (one for one in stashes[-1].contents().values() if not callable(one))


def _buffers_of(module: nn.Module) -> dict[str, Any]:
    table = tensor_tables(module)[1]
    return table if isinstance(table, dict) else {}  # TorchScript's is none


def _is_ours(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] not in _LIBRARIES
