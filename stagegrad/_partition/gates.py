"""Routes the calls of some modules and hooks through a run, for as long as that lasts."""

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagegrad._partition.plan import Plan
from stagegrad._torch import modules

_NOT_SET = object()


class Tree(NamedTuple):
    """The modules that a stage calls, each with its name."""

    root: nn.Module
    gated: list[tuple[str, nn.Module]]  # the blocks and the opaque modules
    hooked: list[tuple[str, nn.Module]]  # those whose hooks are replayed
    open: list[tuple[str, nn.Module]]  # those whose Python is replayed
    hooks: Container[int]  # the ids of the hooks that every rank has
    state: Container[int] = ()  # the ids of the buffers that count as weights
    captured: Mapping[int, Tensor] = {}  # this stage's weights, by the ids of the user's


class Gates:
    """Each handler is given what it stands in for, and then that one's arguments.

    Args:
        plan: The run's.
        tree: Its modules, which are as they were again after `close`.
        module: Takes `(name, call, *args, **kwargs)`.
        shared_hook: Takes `(label, hook, module, *given)`, for the hooks that are replayed.
        local_hook: Takes `(hook, is_after, is_outer, module, *given)`, for those that the trial did
            not see, unless they are inside an opaque module.
    """

    def __init__(
        self,
        plan: Plan,
        tree: Tree,
        module: Callable[..., Any],
        shared_hook: Callable[..., Any],
        local_hook: Callable[..., Any],
    ) -> None:
        self._undo: list[tuple[dict[Any, Any], Any, Any]] = []
        self.hooks: dict[str, Callable[..., Any]] = {}  # the shared ones, bound to their modules
        for path, one in tree.gated:
            if plan.by_forward and path in plan.blocks and path not in plan.slices:
                self._put(vars(one), "forward", functools.partial(module, path, one.forward))
                continue
            call = modules.usual_call(one) if path in plan.compiled else modules.eager_call(one)
            self._put(vars(one), modules.CALL, functools.partial(module, path, call))
        for path, one in tree.hooked:
            tables = modules.forward_hook_tables(one)
            known = [(table, key) for table in tables for key in table if key in tree.hooks]
            for number, (table, key) in enumerate(known):
                self.hooks[label := f"hook {number} of {path}"] = functools.partial(table[key], one)
                self._put(table, key, functools.partial(shared_hook, label, table[key]))
        for path, owner in (("", None), *tree.open):
            for is_after, table in enumerate(modules.forward_hook_tables(owner)):
                for key in [key for key in table if key not in tree.hooks] if table else ():
                    hook = functools.partial(local_hook, table[key], is_after, path in plan.outer)
                    self._put(table, key, hook)

    def close(self) -> None:
        """Put everything back."""
        while self._undo:
            table, key, old = self._undo.pop()
            if old is _NOT_SET:
                table.pop(key, None)
            elif key in table:  # a hook may remove itself
                table[key] = old

    def _put(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        self._undo.append((table, key, table.get(key, _NOT_SET)))
        table[key] = value
