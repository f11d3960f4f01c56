"""Keeps the uncut model from being saved once it lacks what other ranks have learned."""

import weakref
from collections.abc import Mapping
from typing import Any

from torch import nn

_MESSAGE = (
    "This model is trained by a Pipeline, and does not have the other ranks' weights. Save it with "
    "pipeline.save_pretrained(), or take pipeline.full_state_dict(), on every rank. For this "
    "rank's part alone there is pipeline.state_dict()."
)


class StaleModules:
    """The model's modules with a weight that is not this rank's. It keeps none of them alive."""

    def __init__(self, model: nn.Module, state: nn.Module, is_cut: bool) -> None:
        own = set(state.parameters())
        stale = [part for part in model.modules() if not own.issuperset(part.parameters(False))]
        # The root too, so that saving it fails on every rank, and before anything is read.
        self._unguarded = weakref.WeakSet([model, *stale] if stale or is_cut else ())
        self._guards: list[_Guard] = []

    def guard(self) -> None:
        """Make their `state_dict()` raise, until they have been loaded anew."""
        while self._unguarded:
            module = self._unguarded.pop()
            self._guards.append(guard := _Guard())
            module.register_state_dict_pre_hook(guard)
            module.register_load_state_dict_pre_hook(_Release(guard))
        for guard in self._guards:
            guard.is_on = True


class _Guard:
    def __init__(self, is_on: bool = False) -> None:
        self.is_on = is_on

    def __call__(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if self.is_on and not keep_vars:  # with it, the caller is after the parameters themselves
            raise RuntimeError(_MESSAGE)

    def __deepcopy__(self, memo: Any) -> "_Guard":
        return _Guard(self.is_on)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_on:
            raise RuntimeError(_MESSAGE)
        return _Guard, ()


class _Release:
    def __init__(self, guard: _Guard) -> None:
        self._guard = guard

    def __call__(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        if all(prefix + name in state for name, _ in module.named_parameters(recurse=False)):
            self._guard.is_on = False
