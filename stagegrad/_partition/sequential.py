"""An `nn.Sequential` as a chain of layers."""

import inspect
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.copies import pieces_of
from stagegrad._partition.sandbox import Sandbox
from stagegrad._partition.signatures import arguments_for, signature_of
from stagegrad._partition.trees import tensors_in
from stagegrad._torch.tensors import version_of


class _Slot(NamedTuple):
    """A tensor's place in a `_Packing`."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def _is_slot(value: object) -> bool:
    return isinstance(value, _Slot)


class _Packing:
    """How tensors, which are all that can be sent, make up the value between two layers."""

    def __init__(self, example: Any, name: str) -> None:
        self._name = name
        self._outline = tree_map_only(Tensor, lambda t: _Slot(tuple(t.shape), t.dtype), example)
        leaves, _ = tree_flatten(self._outline, _is_slot)
        strangers = [leaf for leaf in leaves if not isinstance(leaf, _Slot | _CONSTANT)]
        if strangers or not tensors_in(example):
            raise TypeError(
                f"{name} has {type(strangers[0]).__name__ if strangers else 'no tensor'} in it, "
                "and cannot pass between stages. Use a tensor, or tuples, lists and dicts of them."
            )

    def pack(self, value: Any) -> tuple[Tensor, ...]:
        if isinstance(value, Tensor) and _is_slot(self._outline):
            return (value,)
        leaves, structure = tree_flatten(value)
        known, expected = tree_flatten(self._outline, _is_slot)
        if structure != expected or not all(map(_matches, leaves, known)):
            raise ValueError(
                f"{self._name} is not built as it was for the example. Only the values and the "
                "sizes of its tensors may change, so put any number that changes in a tensor."
            )
        return tuple(tensors_in(leaves))

    def unpack(self, tensors: Collection[Tensor]) -> Any:
        if _is_slot(self._outline):
            return next(iter(tensors))
        known, structure = tree_flatten(self._outline, _is_slot)
        given = iter(tensors)
        return tree_unflatten([next(given) if _is_slot(one) else one for one in known], structure)


_CONSTANT = bool | int | float | str | torch.dtype | None


def _matches(leaf: object, known: object) -> bool:
    is_tensor = isinstance(leaf, Tensor)
    return is_tensor if _is_slot(known) else not is_tensor and leaf == known


def _call(layer: nn.Module, value: Any, kwargs: Mapping[str, Any]) -> Any:
    """Call a layer as `nn.Sequential` does, or else as `measure` does."""
    if isinstance(value, Tensor) and not kwargs:
        return layer(value)
    args, taken = arguments_for(layer, value, kwargs)
    try:
        signature_of(layer).bind(value, **taken)
    except TypeError:
        return layer(*args, **taken)
    return layer(value, **taken)


class Part(nn.Sequential):
    """Consecutive layers of a model, under the names that they have in it."""

    _entry: _Packing
    _exit: _Packing | None = None
    _writes_input = False

    def forward(self, *tensors: Tensor, **kwargs: Any) -> Any:
        """Run the layers on what the previous stage has sent."""
        if self._writes_input:  # autograd allows that on no leaf
            tensors = tuple(tensor.clone() for tensor in tensors)
        value = self._entry.unpack(tensors)
        for layer in self:
            value = _call(layer, value, kwargs)
        return value if self._exit is None else self._exit.pack(value)


class _Measured(nn.Module):
    """One layer. Its input and output are boxed, or `measure` might spread a tuple."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.costs_as = layer

    def forward(self, box: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {"value": _call(self.costs_as, box["value"], kwargs)}


class SequentialPart(NamedTuple):
    """A stage's module, and how it is called."""

    module: Part

    def run(self, module: nn.Module, received: Carried | None, task: Task) -> Any:
        """Return what crosses the next cut, or the task's result."""
        tensors = received.tensors if received else self.module._entry.pack(task.args[0])
        output = module(*tensors, **task.kwargs)
        return Carried(output) if self.module._exit else task.finish(output, task.target)


class SequentialLayers:
    """The members of an `nn.Sequential`. See `Layers`."""

    varies = False

    def __init__(self, model: nn.Sequential, example: Task, device: torch.device) -> None:
        if inspect.unwrap(getattr(model.forward, "__func__", model.forward)) is not _FORWARD:
            raise ValueError(
                f"{type(model).__name__} has a forward of its own, which cutting it would skip. "
                "Move that code into layers, and pass a plain nn.Sequential."
            )
        hooks = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
        if any(getattr(model, f"_{kind}") for kind in hooks):
            raise ValueError(
                "The nn.Sequential has hooks, which cutting it would skip. Put them on its layers."
            )
        self._model, self._device = model, device
        self._places = {name: index for index, name in enumerate(model._modules)}
        self.count = len(model)
        self._entries: list[tuple[_Packing, bool]] = []
        self.trial(example._replace(finish=lambda *_: None))

    def refresh(self) -> None:
        """Do nothing: the parts have the model's own layers."""

    def trial(self, task: Task) -> Any:
        """Run the uncut model, and leave no trace."""
        value, entries = tree_map_only(Tensor, Tensor.clone, task.args[0]), []
        for index, layer in enumerate(self._model):
            given = tensors_in(value)
            packing, versions = (
                _Packing(value, f"Layer {index}'s input"),
                list(map(version_of, given)),
            )
            with Sandbox(self._device) as sandbox:
                sandbox.stand_in(layer)
                value = _call(layer.requires_grad_(False), value, task.kwargs)
            may_write = any(getattr(module, "inplace", False) for module in layer.modules())
            entries.append((packing, may_write or versions != list(map(version_of, given))))
        self._entries = self._entries or entries
        with Sandbox(self._device):
            return task.finish(value, task.target)

    def users_of(self, name: str) -> Collection[int]:
        """Return the layer that a tensor is in. One on the container goes with the first."""
        return [self._places.get(name.partition(".")[0], 0)]

    def for_measuring(self, task: Task) -> dict[str, Any]:
        """Return the arguments of `measure`."""
        return {
            "modules": [_Measured(layer) for layer in self._model],
            "x": {"value": task.args[0]},
            "kwargs": task.kwargs,
            "target": task.target,
            "loss_fn": lambda box, target: task.finish(box["value"], target),
        }

    def part(self, members: range) -> SequentialPart:
        """Return a stage's part."""
        layers: list[Any] = list(self._model._modules.items())
        part = Part(OrderedDict(layers[i] for i in members))
        vars(part).update(_stagegrad_copy=True, _entry=self._entries[members.start][0])
        part._writes_input = any(self._entries[i][1] for i in members)
        if members.stop < self.count:
            part._exit = self._entries[members.stop][0]
        for table in ("_parameters", "_buffers", "_non_persistent_buffers_set") * (0 in members):
            getattr(part, table).update(getattr(self._model, table))
        return SequentialPart(part)

    def pieces(self, part: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        """Yield the part, and its layers."""
        return pieces_of(part)

    def initialise(self, name: str, module: nn.Module) -> None:
        """Do what torch's own layers do when they are made."""
        if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
            reset()


_FORWARD = inspect.unwrap(nn.Sequential.forward)
