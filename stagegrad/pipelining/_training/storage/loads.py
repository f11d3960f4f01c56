"""Which of a meta model's tensors a load has reached.

A load is seen if it goes through `load_state_dict`, or writes into the tensors of a state dict, as
`torch.distributed.checkpoint` does. A write to a parameter itself may as well be an initialisation
or an update. So it gives that parameter its value, and asks nothing of the others.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagegrad._torch.tensors import version_of
from stagegrad.pipelining._runtime.forms import local_part
from stagegrad.pipelining._training.storage.names import listed, plain, tensors_of


class _Alias(NamedTuple):
    """A tensor as state dicts give it out. It counts its writes apart from the parameter's."""

    tensor: Tensor
    version: tuple[int, int]


class Loads:
    """Follows the tensors that were on the meta device, until each has been loaded."""

    def __init__(
        self, state: nn.Module, made: Mapping[str, bool], names: dict[str, list[str]]
    ) -> None:
        """`made` tells of each such tensor whether it has been initialised."""
        self._state, self._names = state, names
        self.has_begun = False
        tensors = self._tensors()
        saved = {names[name][0]: is_set for name, is_set in made.items()}
        # A few of the values that each started with, by its first name.
        self._waiting = {name: _sample(tensors[name]) for name in saved if name in tensors}
        self._unset = {name for name in self._waiting if not saved[name]}
        self._new: set[str] = set()
        self._aliases: dict[str, _Alias] = {}
        self._by_identity = {id(tensors[name]): name for name in self._waiting}

    def watch(self, *roots: nn.Module) -> None:
        """See each `load_state_dict` of these modules, or of any within them."""
        if self._waiting:
            for module in {part for root in roots for part in root.modules()}:
                module.register_load_state_dict_pre_hook(_Hook(self))

    def allow_new(self, names: Iterable[str]) -> None:
        """Let these keep the values that they were initialised with."""
        self._new.update(self._names[name][0] for name in names)

    def is_new(self, name: str) -> bool:
        """Whether `allow_new` has named it."""
        return self._names[name][0] in self._new

    def is_waiting(self, name: str) -> bool:
        """Whether it was on the meta device, and no load has reached it."""
        return self._names[name][0] in self._waiting

    def record(self, names: Iterable[str]) -> None:
        """Note a load, and the tensors that it reached."""
        self.has_begun = True
        for name in names:
            self._settle(self._names[name][0])

    def record_module(self, module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
        """Note that a module is about to copy its own tensors out of a state dict."""
        self.has_begun = True
        for key, own in tensors_of(module, recurse=False).items():
            name, value = self._by_identity.get(id(own)), state.get(prefix + key)
            fits = isinstance(value, Tensor) and value.shape == own.shape and not value.is_meta
            if name is not None and fits and not _is_same(value, own):
                self._settle(name)

    def give_out(self, name: str, value: Any) -> Any:
        """Return what a state dict should hold for a tensor."""
        name = self._names.get(plain(name), [""])[0]
        if name not in self._waiting:
            return value
        if name not in self._aliases or not _is_same(self._aliases[name].tensor, value):
            self._note_writes([name] if name in self._aliases else [])
            alias = value.data
            self._aliases[name] = _Alias(alias, _versions(alias))
        return self._aliases[name].tensor

    def check(self) -> None:
        """Refuse a step on tensors that have no values, or that a load has missed."""
        self._note_writes(list(self._aliases))
        due = [
            name
            for name in (self._waiting if self.has_begun or self._unset else ())
            if name in self._unset or (self.has_begun and name not in self._new)
        ]
        if not due:
            return
        tensors = self._tensors()
        for name in due:
            if _has_changed(self._waiting[name], tensors[name]):
                self._settle(name)
        due = [name for name in due if name in self._waiting]
        if missed := [name for name in due if name not in self._unset]:
            raise RuntimeError(
                f"No load has reached {listed(missed)}, which would keep random values. The names "
                "in a transformers checkpoint are not always the model's: read it with "
                "pipeline.load_pretrained(). Name weights that are new, such as a new head, with "
                "pipeline.mark_new()."
            )
        if due:
            raise RuntimeError(
                f"{due[0]} was on the meta device, and has no value yet. Load a checkpoint that "
                "has it into the pipeline, or fill it."
            )

    def _tensors(self) -> dict[str, Tensor]:
        found = tensors_of(self._state).items()
        return {self._names[name][0]: tensor for name, tensor in found if name in self._names}

    def _note_writes(self, names: list[str]) -> None:
        for name in names:
            if _versions(self._aliases[name].tensor) != self._aliases[name].version:
                self.record([name])

    def _settle(self, name: str) -> None:
        self._waiting.pop(name, None)
        self._aliases.pop(name, None)
        self._unset.discard(name)


class _Hook:
    """Keeps nothing alive, and does nothing in a copy of its module."""

    def __init__(self, loads: Loads | None = None) -> None:
        self._loads = None if loads is None else weakref.ref(loads)

    def __call__(
        self, module: nn.Module, state: Mapping[str, Any], prefix: str, options: Any, *_: Any
    ) -> None:
        if self._loads is not None and (loads := self._loads()) is not None:
            is_assigned = options.get("assign_to_params_buffers")  # and so is not copied
            loads.record_module(module, {} if is_assigned else state, prefix)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


@torch.no_grad()
def _versions(tensor: Tensor) -> tuple[int, int]:
    return version_of(tensor), version_of(local_part(tensor))


@torch.no_grad()
def _is_same(one: Any, other: Tensor) -> bool:
    return local_part(one).data_ptr() == local_part(other).data_ptr() != 0


@torch.no_grad()
def _sample(tensor: Tensor) -> Tensor:
    values = local_part(tensor).detach().flatten()
    return values[:: max(1, len(values) // 61) | 1].to("cpu", copy=True)


def _has_changed(sample: Tensor, tensor: Tensor) -> bool:
    """An empty shard has nothing to load."""
    now = _sample(tensor)
    return not len(now) or not torch.allclose(sample.to(now.dtype), now, 0, 0, equal_nan=True)
