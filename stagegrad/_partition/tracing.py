"""Runs a language model twice, to learn whether skipping its blocks is exact.

The first run is whole, with one block's weights on the device at a time. The second is as the last
stage will run it: every block skipped, and blanks for the embedding. If the blocks are given the
same masks and positions in both, and the logits are the same, only the hidden state carries
anything through the model. The weights outside the blocks are random, so that a path which starts
at zero shows too.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from stagegrad._partition.copies import Blank, Place, rebuilt
from stagegrad._partition.gates import Call, Gate, Habits
from stagegrad._partition.sandbox import Sandbox, seed_torch, stand_in_for
from stagegrad._torch.tensors import version_of

_DEEPEST = 3  # in an argument that is an object


class Trace(NamedTuple):
    """What cutting a model needs to know."""

    habits: list[Habits]  # of each block
    before: set[str]  # the parameters that the first block's input depends on
    after: set[str]  # those that the logits depend on after the last block


class Tracer:
    """The two runs. A ValueError says what in the model stands in the way."""

    def __init__(
        self, model: nn.Module, path: str, run: Callable[[nn.Module], Any], device: torch.device
    ) -> None:
        self._model, self._path, self._run, self._device = model, path, run, device
        self._blocks = list(model.get_submodule(path).children())
        self._outer: dict[str, Tensor] = {}
        self._habits: list[Habits] = []
        self._others: list[
            list[tuple[str, Any]]
        ] = []  # each block's arguments but the hidden state
        self._first_input = self._last_output = torch.empty(0)

    def trace(self) -> Trace:
        """Return what the runs show."""
        output = self._run(self._copy(self._outer_tensor, self._watch))
        if len(self._habits) != len(self._blocks):
            raise ValueError(f"it does not call each block of {self._path} once, in order")
        if not isinstance(getattr(output, "logits", None), Tensor):
            raise ValueError("it returns no logits")
        if losses := [key for key, value in output.items() if "loss" in key and value is not None]:
            raise ValueError(f"it computes {losses[0]}, an auxiliary loss that would be dropped")

        names = {id(tensor): name for name, tensor in self._outer.items()}
        early, late = _graph_of(self._first_input), _graph_of(output.logits)
        before, after = (
            {names.get(leaf, "") for leaf in _leaves(nodes)} for nodes in (early, late)
        )
        strangers = _leaves(late) - names.keys() - {id(self._last_output)}
        if strangers or any(node.next_functions for node in early & late):
            raise ValueError("its output layer reads more than the last block's hidden state")

        def kept(name: str, tensor: Tensor) -> Any:
            is_kept = name in after or not isinstance(tensor, nn.Parameter)
            return self._outer[name] if is_kept else Blank(tensor, Place(self._device))

        with torch.no_grad():
            skipping = self._run(self._copy(kept, self._skip))
        if not _is_same(skipping.logits, output.logits):
            raise ValueError("its logits depend on more than the last block's hidden state")
        return Trace(self._habits, before, after)

    def _copy(
        self, change: Callable[[str, Tensor], Any], run: Callable[[int, Any, Call], Any]
    ) -> nn.Module:
        gates = (Gate(functools.partial(run, i), block) for i, block in enumerate(self._blocks))
        return rebuilt(self._model, change, {self._path: nn.ModuleList(gates)})

    def _outer_tensor(self, name: str, tensor: Tensor) -> Tensor:
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        made = stand_in_for(tensor.detach().to("meta") if is_weight else tensor, self._device)
        self._outer[name] = nn.Parameter(made) if is_weight else made
        return self._outer[name]

    def _watch(self, index: int, _: object, call: Call) -> Any:
        if index != len(self._habits):
            raise ValueError(f"it does not call each block of {self._path} once, in order")
        if index == 0:
            self._first_input = call.hidden
        elif not _is_same(call.hidden, self._last_output):
            raise ValueError(f"it changes the hidden state between blocks {index - 1} and {index}")
        self._others.append(list(_other_arguments(call)))
        for name, value in self._others[-1]:
            if isinstance(value, Tensor) and value.requires_grad:
                raise _shared_state(index, name)

        block, call = self._blocks[index], call.with_hidden(call.hidden.detach().clone())
        with Sandbox(self._device) as sandbox, torch.no_grad():
            sandbox.stand_in(block)
            version = version_of(call.hidden)
            leaves, structure = tree_flatten(block(*call.args, **call.kwargs))
        if not leaves or not isinstance(leaves[0], Tensor):
            raise ValueError("its blocks do not return the hidden state first")
        self._habits.append(Habits(structure, version_of(call.hidden) != version))
        leaves = [_as_leaf(leaf) for leaf in leaves]
        self._last_output = leaves[0]
        seed_torch(self._device, index)  # for a dropout after the blocks
        return tree_unflatten([leaves[0].clone(), *leaves[1:]], structure)

    def _skip(self, index: int, _: object, call: Call) -> Any:
        found, wanted = dict(_other_arguments(call)), dict(self._others[index])
        for name in (*wanted, *found):
            if not _is_same(found.get(name), wanted.get(name)):
                raise _shared_state(index, name)
        if index < len(self._blocks) - 1:
            return self._habits[index].result_of(call.hidden)
        seed_torch(self._device, index)
        return self._habits[index].result_of(self._last_output.clone())


def _shared_state(index: int, name: str) -> ValueError:
    return ValueError(
        f"block {index} takes {name}, which depends on weights or on earlier blocks, and only the "
        "hidden state passes between stages"
    )


def _as_leaf(value: Any) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.detach().requires_grad_() if is_float else value


def _other_arguments(call: Call) -> Iterator[tuple[str, Any]]:
    call = call.with_hidden(None)
    for position, value in enumerate(call.args):
        yield from _contents(f"argument {position}", value)
    for name, value in call.kwargs.items():
        yield from _contents(name, value)


def _contents(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the tensors and the numbers in a value as it is now, since blocks may add to it."""
    if isinstance(value, Tensor | bool | int | float | str):
        yield name, value
    elif depth < _DEEPEST:
        members = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        members = members if isinstance(members, Mapping) else getattr(value, "__dict__", {})
        for key, member in members.items():
            yield from _contents(f"{name}[{key!r}]", member, depth + 1)


def _is_same(one: Any, other: Any) -> bool:
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and one == other
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def _graph_of(tensor: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    waiting = [tensor.view_as(tensor).grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (following for following, _ in node.next_functions)
    return nodes


def _leaves(nodes: set[Any]) -> set[int]:
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}
