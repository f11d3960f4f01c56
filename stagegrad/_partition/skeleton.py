"""Copies of a model's structure, so that the model is neither edited nor kept alive."""

import collections
import contextlib
import copy
import functools
import itertools
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stagegrad._partition.blanks import Blank
from stagegrad._partition.notes import tensors_of
from stagegrad._partition.spread.head import Head, named_modules
from stagegrad._torch import modules as tables
from stagegrad._torch.interception import mark_as_parameter

_DEEPEST = 3  # in the containers that a module has as attributes
_PLAIN = frozenset({type(None), bool, int, float, str})


def joined(path: str, name: str) -> str:
    """Return the full name of a module's child or tensor."""
    return f"{path}.{name}" if path else name


def own_tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the table and the key of each of a module's own parameters and buffers."""
    for table in tables.tensor_tables(module):
        yield from [(table, key) for key, tensor in table.items() if tensor is not None]


def shallow(module: nn.Module) -> nn.Module:
    """Return a module with the same members, in tables of its own."""
    made = object.__new__(type(module))
    attributes = vars(module).items()
    vars(made).update({k: copy.copy(v) if k in tables.TABLES else v for k, v in attributes})
    return made


def hollow(module: nn.Module) -> nn.Module:
    """Return a module with the same settings, and with no members and no hooks."""
    made = shallow(module)
    vars(made).update({key: None for table in tables.tensor_tables(module) for key in table})
    for name in tables.TABLES:
        vars(made)[name].clear()
    return made


class Copies:
    """A copy of each module, which can follow the changes to its source.

    Args:
        sources: The modules, by name.
        change: Gives a copy's parameter or buffer, from its name and the source's.
        kept: Modules to use in place of copies.
        other: Gives a copy's tensor that is a plain attribute.
    """

    def __init__(
        self,
        sources: Mapping[str, nn.Module],
        change: Callable[[str, Any], Tensor] = lambda _, tensor: tensor,
        kept: Mapping[str, nn.Module] = types.MappingProxyType({}),
        other: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        scripted = {k: one for k, one in sources.items() if isinstance(one, torch.jit.ScriptModule)}
        kept = {**scripted, **kept}
        self.made = {path: shallow(one) for path, one in sources.items() if path not in kept}
        self.modules = {
            path: self.made.get(path, kept.get(path, sources[path])) for path in sources
        }
        self._of = weakref.WeakKeyDictionary({sources[k]: one for k, one in self.modules.items()})
        for module in self.modules.values():
            if isinstance(module, Head) and (whole := module.stands_for()) is not None:
                self._of[whole] = module
        self._seen: dict[str, dict[Any, tuple[int, Any]]] = {}
        changed: dict[int, Tensor] = {}
        for path, module in self.made.items():
            for table, key in own_tensors(module):
                old = table[key]
                table[key] = change(joined(path, key), old)
                changed.setdefault(id(old), table[key])

        def tensor(old: Tensor) -> Tensor:
            return changed[id(old)] if id(old) in changed else other(old)

        for path, module in self.made.items():
            attributes = vars(module)
            for name, value in attributes.items():
                if value.__class__ not in _PLAIN and name not in tables.TENSOR_TABLES:
                    attributes[name] = self._translated(value, tensor)
            tables.uncompile(module)
            self.settle(path, sources[path])

    def settle(self, path: str, source: nn.Module) -> None:
        """Take a source as it is now for the state whose changes are followed."""
        # Holding a value keeps its id from being used again. One that was translated is not held.
        ours = vars(self.made[path])
        seen = {k: (id(v), v if ours.get(k) is v else None) for k, v in vars(source).items()}
        hooks = (key for name in tables.HOOK_TABLES for key in vars(source)[name])
        self._seen[path] = seen | dict.fromkeys(hooks, (0, None))

    def follow(self, path: str, source: nn.Module, takes_hooks: bool) -> None:
        """Copy the attributes that have changed on a source, and drop the hooks that are gone."""
        if path not in self.made:
            return
        ours, theirs, seen = vars(self.made[path]), vars(source), self._seen[path]
        ours["training"] = source.training
        for name, value in theirs.items():
            if name in tables.TABLES or seen.get(name, (0,))[0] == id(value):
                continue
            if name != tables.CALL and not any(one.requires_grad for one in tensors_of(value)):
                ours[name] = self._translated(value, lambda tensor: tensor)
            seen[name] = id(value), value if ours.get(name) is value else None
        added = []
        for name in tables.HOOK_TABLES:
            for key in [key for key in ours[name] if key in seen and key not in theirs[name]]:
                del ours[name][key]
            if takes_hooks:
                added += [(name, key) for key in theirs[name] if key not in seen]
        for name, key in added:
            ours[name][key] = self._translated(theirs[name][key], lambda tensor: tensor)
            seen[key] = 0, None

    def copy_of(self, source: nn.Module) -> nn.Module | None:
        """Return what stands for a module here."""
        return self._of.get(source)

    def _translated(self, value: Any, tensor: Callable[[Tensor], Tensor], depth: int = 0) -> Any:
        """Return a value that refers to the copies. One that refers to no source stays shared."""
        kind, inner = (
            type(value),
            functools.partial(self._translated, tensor=tensor, depth=depth + 1),
        )
        if isinstance(value, nn.Module):
            return self._of.get(value, value)
        if isinstance(value, Tensor):
            return tensor(value)
        if kind is types.MethodType and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, inner(value.__self__))
        if kind is functools.partial:
            old = value.func, value.args, value.keywords
            function, args, keywords = new = inner(old, depth=depth)
            return value if new is old else functools.partial(function, *args, **keywords)
        if depth < _DEEPEST and kind in (tuple, list, dict, collections.OrderedDict) and value:
            is_dict = isinstance(value, dict)
            before = list(value.values() if is_dict else value)
            after = [one if type(one) in _PLAIN else inner(one) for one in before]
            if any(one is not other for one, other in zip(before, after, strict=True)):
                return kind(zip(value, after, strict=True) if is_dict else after)
        return value


class Skeleton:
    """A model with blanks for its tensors, and weak references to the real ones.

    A module that has several names goes by the first. A `head` takes the output layer's place.
    """

    def __init__(self, model: nn.Module, device: torch.device, head: Head | None = None) -> None:
        self.device, self.name = device, type(model).__name__
        self.takes_hooks = True  # on saved tensors, with which a trial frees each layer's
        self.slices = tuple(joined(head.path, name) for name in head.names) if head else ()
        sources = dict(named_modules(model, head))
        paths = {module: path for path, module in sources.items()}
        self.first = {name: paths[one] for name, one in named_modules(model, head, False)}
        self._originals = {path: weakref.ref(module) for path, module in sources.items()}
        self.blanks: dict[str, Blank] = {}
        self.trained: dict[str, bool] = {}  # whether each required grad when it was last seen
        self._copies = Copies(sources, self._blank)
        self.modules = self._copies.modules
        self._paths = {module: path for path, module in self.modules.items()}
        self._tensors: dict[str, weakref.ref[Tensor]] = {}
        self._earlier: list[tuple[str, weakref.ref[Tensor]]] = []
        self.note_tensors()
        names: dict[int, str] = {}
        self.tied = {k: names.setdefault(id(one()), k) for k, one in self._tensors.items()}
        self.hooks: set[int] = set()  # the ids of those that every rank has
        self._note_hooks(self.modules)
        self._looks: dict[str, list[int]] = {}  # of each module, when it was last followed
        self._followers: weakref.WeakKeyDictionary[Copies, Container[str]]
        self._followers = weakref.WeakKeyDictionary({self._copies: ()})

    def add_follower(self, copies: Copies, takers: Container[str]) -> None:
        """Keep more copies of the user's modules up to date. The `takers` get all new hooks."""
        self._followers[copies] = takers

    def original(self, path: str) -> nn.Module | None:
        """Return the user's module, if it is alive."""
        return self._originals[path]()

    def tensor(self, name: str) -> Tensor | None:
        """Return the user's tensor as it was before any wrapper, if it is alive."""
        return self._tensors[name]()

    def known_tensors(self) -> list[tuple[str, Tensor]]:
        """Return every living tensor that has ever had one of the model's names."""
        return [(name, one) for name, held in self._earlier if (one := held()) is not None]

    def first_name(self, name: str) -> str:
        """Return the name that a tensor goes by."""
        path, _, key = name.rpartition(".")
        return joined(self.first[path], key)

    def path_of(self, module: nn.Module) -> str:
        """Return the name of one of the skeleton's modules."""
        return self._paths[module]

    def within(self, path: str) -> list[str]:
        """Return the names of a module and of all within it."""
        return [self._paths[module] for module in self.modules[path].modules()]

    def tensors_within(self, path: str) -> list[str]:
        """Return the names of all the tensors within a module."""
        inner = self.within(path)
        return [joined(one, key) for one in inner for _, key in own_tensors(self.modules[one])]

    def note_tensors(self) -> None:
        """Look the tensors up again, since those of a meta model are replaced."""
        for name in self.blanks:
            path, _, key = name.rpartition(".")
            tensor = None if (module := self.original(path)) is None else getattr(module, key)
            if tensor is not None and (
                name not in self._tensors or self.tensor(name) is not tensor
            ):
                self._tensors[name] = weakref.ref(tensor)
                self._earlier.append((name, self._tensors[name]))

    def settle(self) -> None:
        """Overlook what has changed so far, which is the work of a wrapper."""
        for copies in self._followers:
            for path in copies.made:
                if (module := self.original(path)) is not None:
                    copies.settle(path, module)

    def follow(self, paths: Iterable[str], outer: Container[str]) -> None:
        """Follow the changes to these modules. The `outer` ones take new hooks too."""
        followers = list(self._followers.items())
        for path in paths:
            if (module := self.original(path)) is None:
                continue
            hooks = map(vars(module).__getitem__, tables.HOOK_TABLES)
            looks = [*map(id, vars(module).values()), *itertools.chain.from_iterable(hooks)]
            if self._looks.get(path) != looks:
                self._looks[path] = looks
                for copies, takers in followers:
                    copies.follow(path, module, path in outer or path in takers)
                if path in outer:
                    self._note_hooks([path])

    def replaced(self, paths: Iterable[str]) -> str | None:
        """Return the name of a member of these modules that is not what it was."""
        for path in paths:
            if (module := self.original(path)) is None:
                continue
            ours, theirs = map(tables.child_table, (self.modules[path], module))
            for key in ours.keys() | theirs.keys():
                child = theirs.get(key)
                copied = child if child is None else self._copies.copy_of(child)
                if copied is not ours.get(key) or (copied is None) != (child is None):
                    return joined(path, key)
            for table, key in own_tensors(module):
                if (name := joined(path, key)) not in self.blanks or table[key] is not self.tensor(
                    name
                ):
                    return name
        return None

    def train(self, mode: bool) -> None:
        """Set the mode as the model's own `train` does, which may leave some modules out."""
        if (root := self.original("")) is not None:
            root.train(mode)
            return
        for path, module in self.modules[""].train(mode).named_modules():
            for version in self._versions(path):
                vars(version)["training"] = module.training

    def adopt_hooks(self, attributes: Mapping[str, dict[str, Any]]) -> bool:
        """Keep the hooks that a trial's modules have gained, and say whether there are any.

        A model may install hooks in its first call, and note that in a flag. The user's model
        gets both, as from any first call, or a stage would install them twice on its blocks.
        """
        gained = [
            (path, name, key, hook)
            for path in self._copies.made
            for name in tables.HOOK_TABLES
            for key, hook in attributes[path][name].items()
            if key not in vars(self.modules[path])[name]
        ]
        for path, name, key, hook in gained:
            for module in self._versions(path):
                vars(module)[name][key] = hook
        for path in self._copies.made if gained else ():
            new = attributes[path].keys() - vars(self.modules[path]).keys()
            for module in self._versions(path):
                vars(module).update({name: True for name in new if attributes[path][name] is True})
        self._note_hooks(self.modules)
        return bool(gained)

    @contextlib.contextmanager
    def lending(self, copies: Mapping[str, nn.Module]) -> Iterator[None]:
        """Give the user's modules these copies' attributes, since closures refer to the former."""
        lent = []
        try:
            for path, module in copies.items():
                if (original := self._originals[path]()) is not None and original is not module:
                    lent.append((original, vars(original)))
                    object.__setattr__(original, "__dict__", vars(module))
            yield
        finally:
            for original, attributes in reversed(lent):
                object.__setattr__(original, "__dict__", attributes)

    def _versions(self, path: str) -> list[nn.Module]:
        found = self.original(path), *(copies.made.get(path) for copies in self._followers)
        return [module for module in found if module is not None]

    def _note_hooks(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.hooks.update(*tables.forward_hook_tables(self.modules[path]))

    def _blank(self, name: str, tensor: Tensor) -> Blank:
        blank = self.blanks[name] = Blank.make(name, tensor.shape, tensor.dtype, self.device)
        blank.is_state, self.trained[name] = True, tensor.requires_grad
        if isinstance(tensor, nn.Parameter):
            mark_as_parameter(blank)
        return blank
