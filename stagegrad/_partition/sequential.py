"""An `nn.Sequential` as a chain of layers."""

import inspect
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from stagegrad._partition.copies import pieces_of
from stagegrad._partition.layers import Inputs
from stagegrad._partition.sandbox import leaving_no_trace
from stagegrad._partition.signatures import arguments_for, keywords_of, signature_of
from stagegrad._partition.trees import tensors_in
from stagegrad._torch.tensors import version_of
from stagegrad.pipelining._runtime.peers import Peers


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

    def zeros(self, device: torch.device) -> list[Tensor]:
        slots = filter(_is_slot, tree_flatten(self._outline, _is_slot)[0])
        return [torch.zeros(slot.shape, dtype=slot.dtype, device=device) for slot in slots]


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


class _Inputs(NamedTuple):
    packing: _Packing
    keywords: set[str] | None  # that some layer takes; None for any

    def __call__(self, x: Any, kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self.keywords is not None and (unused := kwargs.keys() - self.keywords):
            raise TypeError(f"No layer of the model takes the keyword {min(unused)!r}")
        return self.packing.pack(x), dict(kwargs)


class SequentialLayers:
    """The members of an `nn.Sequential`. See `Layers`."""

    def __init__(
        self, model: nn.Sequential, x: Any, kwargs: Mapping[str, Any], device: torch.device
    ) -> None:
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
        self._model, self._x, self._kwargs, self._device = model, x, kwargs, device
        self._places = {name: index for index, name in enumerate(model._modules)}
        self.count = len(model)
        taken = [keywords_of(layer) for layer in model]
        names = None if None in taken else {name for one in taken for name in one or ()}
        self._packing = _Packing(x, "x")
        self.inputs: Inputs = _Inputs(self._packing, names)
        self.inputs(x, kwargs)

    def users_of(self, name: str) -> Collection[int]:
        """Return the layer that a tensor is in. One on the container goes with the first."""
        return [self._places.get(name.partition(".")[0], 0)]

    def for_measuring(self) -> dict[str, Any]:
        """Return the arguments of `measure`."""
        modules = [_Measured(layer) for layer in self._model]
        return {"modules": modules, "x": {"value": self._x}, "kwargs": self._kwargs}

    def output_of(self, measured: Any) -> Any:
        """Return the model's output."""
        return measured["value"]

    def parts(self, stages: Mapping[int, range], peers: Peers, count: int) -> dict[int, nn.Module]:
        """Run each stage once, on its own rank, to tell the next what it will be given."""
        layers: list[Any] = list(self._model._modules.items())
        parts: dict[int, nn.Module] = {}
        entry: _Packing | None = self._packing
        for index in range(count):
            own = None
            with peers.together():
                if index in stages and entry is not None:
                    part = parts[index] = Part(OrderedDict(layers[i] for i in stages[index]))
                    vars(part).update(_stagegrad_copy=True, _entry=entry)
                    output = self._try_out(part, is_first=index == 0)
                    if index < count - 1:
                        own = part._exit = _Packing(output, f"Layer {stages[index][-1]}'s output")
            entry = next(filter(None, peers.gather(own)), None)
        if 0 in parts:
            for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
                getattr(parts[0], table).update(getattr(self._model, table))
        return parts

    def _try_out(self, part: Part, *, is_first: bool) -> Any:
        given = tensors_in(self._x) if is_first else part._entry.zeros(self._device)
        given = [tensor.detach().to(self._device, copy=True) for tensor in given]
        kwargs = tree_map_only(Tensor, lambda t: t.to(self._device, copy=True), dict(self._kwargs))
        versions = list(map(version_of, given))
        with leaving_no_trace(part, self._device), torch.no_grad():
            output = part(*given, **kwargs)
        # A dropout writes only in training.
        may_write = any(getattr(module, "inplace", False) for module in part[0].modules())
        part._writes_input = may_write or versions != list(map(version_of, given))
        return output

    def pieces(self, part: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        """Yield the part, and its layers."""
        return pieces_of(part)

    def initialise(self, name: str, module: nn.Module) -> None:
        """Do what torch's own layers do when they are made."""
        if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
            reset()


_FORWARD = inspect.unwrap(nn.Sequential.forward)
