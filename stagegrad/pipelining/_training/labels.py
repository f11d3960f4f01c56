"""Finds the cross-entropies in a loss, and counts the labels that each averages over.

The counts are needed before a step's first backward pass, when most microbatches have not reached
the loss. So a trial records the calls that lead from the batch to each cross-entropy's target, and
each step repeats just those. The step also counts for real, and so checks this forecast.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagegrad._partition.calls import Task
from stagegrad._partition.trees import tensors_in
from stagegrad._torch.tensors import base_of, tree_map
from stagegrad.pipelining._training.batches import Batch, named_tensors

_ENTROPIES = {F.cross_entropy, F.nll_loss, getattr(F, "linear_cross_entropy", F.nll_loss)}
_SIZED = re.compile("view|reshape|expand|repeat|narrow|unflatten|^new_")
_RESHAPES = {"view", "reshape", "flatten", "contiguous", "view_as", "reshape_as"}


def _is_mean_entropy(function: Any, kwargs: dict[str, Any]) -> bool:
    if function not in _ENTROPIES:
        return False
    old = kwargs.get("size_average"), kwargs.get("reduce")  # these overrule `reduction`
    return kwargs.get("reduction") == "mean" if old == (None, None) else False not in old


def count_labels(target: Tensor, weight: Tensor | None, ignored: int | None) -> Tensor:
    """Return what a cross-entropy with a mean divides by."""
    target = target.full_tensor() if hasattr(target, "full_tensor") else target
    if target.is_floating_point():  # probabilities, with the classes in the second dimension
        classes = target.shape[min(1, target.dim() - 1)]
        return torch.full((), target.numel() / classes, dtype=torch.float64, device=target.device)
    is_counted = target != (-100 if ignored is None else ignored)
    if weight is None:
        return is_counted.sum().double()
    weights = weight.detach().to(target.device)[(target * is_counted).long()]
    return (weights * is_counted).sum(dtype=torch.float64)


def _count_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    return count_labels(args[-1], kwargs.get("weight"), kwargs.get("ignore_index"))


class Counter(TorchFunctionMode):
    """Counts the labels of a microbatch's means. One with a factor is multiplied by it.

    Attributes:
        taken: How many means the microbatch has taken, on this stage and those before.
        counts: Of those that this rank has taken, by their numbers.
    """

    def __init__(self, factors: Sequence[float | None]) -> None:
        super().__init__()
        self._factors, self.taken = factors, 0
        self.counts: dict[int, Tensor] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_mean_entropy(function, kwargs) and not torch.compiler.is_compiling():
            number = self.taken
            factor = self._factors[number] if number < len(self._factors) else None
            result = _weighed(function, args, kwargs, factor)  # a stage may end in a spread one
            self.counts[number], self.taken = _count_of(args, kwargs), number + 1
            return result
        return function(*args, **kwargs)


def _weighed(function: Any, args: Any, kwargs: dict[str, Any], factor: float | None) -> Any:
    if factor == 0:  # it has no labels, and its mean would be NaN
        summed = {k: v for k, v in kwargs.items() if k not in ("size_average", "reduce")}
        return function(*args, **summed | {"reduction": "sum"})
    return function(*args, **kwargs) if factor is None else function(*args, **kwargs) * factor


class _Slot(NamedTuple):
    """A tensor that a recorded call takes or makes."""

    number: int


class _Call(NamedTuple):
    function: Any
    arguments: Any  # args and kwargs, with slots
    reads: list[int]
    makes: list[int]
    writes: int | None  # the slot of the memory that it changes in place
    takes_sizes: bool  # whether its numbers may come of a shape, and are not values of labels


class Term(NamedTuple):
    """One cross-entropy with a mean, and how its target comes of the batch."""

    sources: dict[int, str]  # the inputs' names, by slot. Without any, the count is unknown.
    calls: list[_Call]
    target: int
    weight: Tensor | None
    ignored: int | None
    shapes: dict[str, torch.Size]  # of the example's inputs, with the sources last

    def forecast(self, task: Task) -> Tensor | None:
        """Return a microbatch's count, or None if that cannot be told from the batch."""
        inputs = _inputs_of(task)
        if not self.sources or not inputs.keys() >= set(self.sources.values()):
            return None
        values = {slot: inputs[name].detach().clone() for slot, name in self.sources.items()}
        device, (lengths, sizes) = next(iter(values.values())).device, self._new_sizes(inputs)

        def bound(end: Any) -> Any:
            if isinstance(end, _Slot):
                return values[end.number]
            is_from_end = type(end) is int and end < 0
            return -_resized(-end, lengths) if is_from_end else _resized(end, lengths)

        def filled(call: _Call, value: Any) -> Any:
            if isinstance(value, _Slot):
                return values[value.number]
            if isinstance(value, slice):
                return slice(bound(value.start), bound(value.stop), value.step)
            if isinstance(value, torch.device):
                return device
            if call.function.__name__.startswith("clamp"):  # of positions in the sequence
                return _resized(value, lengths)
            return _resized(value, sizes) if call.takes_sizes else value

        try:
            for call in self.calls:
                fill = functools.partial(filled, call)
                args, kwargs = tree_map(fill, call.arguments, is_leaf=_is_slot)
                made = tensors_in(call.function(*args, **kwargs))
                values.update(zip(call.makes, made, strict=True))
            return count_labels(values[self.target], self.weight, _resized(self.ignored, lengths))
        except (RuntimeError, IndexError, ValueError):  # they hold only for the example's sizes
            return None

    def _new_sizes(self, inputs: dict[str, Tensor]) -> tuple[dict[int, int], dict[int, int]]:
        """Return what has become of the numbers that may stand for a length, and for any size."""
        lengths, others = {}, {}
        for name, shape in self.shapes.items():
            if name in inputs and len(now := inputs[name].shape) == len(shape) > 0:
                others[shape[0]] = now[0]
                for old, new in zip(shape[1:2], now[1:2], strict=True):
                    for shift in 1, 0:
                        lengths[old - shift] = new - shift
                        others[shape[0] * (old - shift)] = now[0] * (new - shift)
        return lengths, others | lengths


def _resized(value: Any, sizes: dict[int, int]) -> Any:
    if isinstance(value, torch.Size):
        return torch.Size(_resized(size, sizes) for size in value)
    return sizes.get(value, value) if type(value) is int and value > 1 else value


def _is_slot(value: object) -> bool:
    return isinstance(value, _Slot | torch.Size)


def _inputs_of(task: Task) -> dict[str, Tensor]:
    return dict(named_tensors(Batch(task.args, task.target, task.kwargs)))


class Recorder(TorchFunctionMode):
    """Watches a trial, in which no weight requires grad.

    Attributes:
        terms: Each cross-entropy with a mean, in order.
        means: For each, the leaf that has stood for its result.
        before_finish: How many of them the model itself has taken.
        before_last: How many of them came before the last layer.
    """

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.terms: list[Term] = []
        self.means: list[Tensor] = []
        self.before_finish = self.before_last = 0
        self._inputs = _inputs_of(task)
        self._tensors: list[Tensor] = []  # by slot. Keeping them keeps their ids apart.
        self._slots: dict[int, int] = {}
        self._sources = {self._new_slot(tensor): name for name, tensor in self._inputs.items()}
        self._from_batch = set(self._sources)  # the slots that depend on an input's values
        self._calls: list[_Call] = []

    def watching(self, task: Task) -> Task:
        """Return a task that tells the recorder how far it has come."""

        def enter(_: int) -> None:
            self.before_last = len(self.terms)

        def finish(output: Any, target: Any) -> Any:
            self.before_finish = len(self.terms)
            return task.finish(output, target)

        return task._replace(enter=enter, finish=finish)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if _is_mean_entropy(function, kwargs):
            self.terms.append(self._term(args[-1], kwargs))
            self.means.append(torch.ones_like(result).requires_grad_())
            return self.means[-1].clone()
        name = getattr(function, "__name__", "")
        is_in_place = name.endswith("_") and bool(args) and result is args[0]
        is_write = is_in_place or name == "__setitem__"
        made = tensors_in(args[0] if is_write else result)
        if made:
            self._record(function, args, kwargs, result, made[0] if is_write else None)
        return result

    def _new_slot(self, tensor: Tensor) -> int:
        self._slots[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _memory_of(self, slot: int) -> int:
        return id(base_of(self._tensors[slot]))

    def _record(self, function: Any, args: Any, kwargs: Any, result: Any, written: Any) -> None:
        given = tensors_in((args, kwargs))
        reads = [self._slots[id(one)] for one in given if id(one) in self._slots]
        has_labels = not self._from_batch.isdisjoint(reads)
        if any(one.is_floating_point() and id(one) not in self._slots for one in given):
            return  # it depends on the model
        is_float = any(one.is_floating_point() for one in tensors_in(result))
        if (given and not reads) or (is_float and not has_labels):
            return

        def slot(value: Any) -> Any:
            is_known = isinstance(value, Tensor) and id(value) in self._slots
            return _Slot(self._slots[id(value)]) if is_known else value

        arguments = tree_map(slot, (args, kwargs), is_leaf=_is_slot)
        makes = [self._new_slot(one) for one in tensors_in(result)]
        writes = None if written is None else self._slots.get(id(written))
        self._from_batch.update(makes if has_labels else ())
        takes_sizes = not has_labels or _SIZED.search(function.__name__) is not None
        self._calls.append(_Call(function, arguments, reads, makes, writes, takes_sizes))

    def _term(self, target: Tensor, kwargs: dict[str, Any]) -> Term:
        last = self._slots.get(id(target), -1)
        needed, calls = {last} - {-1}, list[_Call]()
        for call in reversed(self._calls):
            is_reshape = call.function.__name__ in _RESHAPES and not target.is_floating_point()
            if call.makes == [last] and not calls and is_reshape:
                needed = {last := call.reads[0]}  # a count is the same in any shape
            elif needed.intersection(call.makes) or self._writes_to(call, needed):
                needed.update(call.reads)
                calls.insert(0, call)
        sources = {slot: name for slot, name in self._sources.items() if slot in needed}
        names = sorted(self._inputs, key=lambda name: name in sources.values())
        shapes = {
            name: self._inputs[name].shape for name in names if not self._inputs[name].is_nested
        }
        settings = kwargs.get("weight"), kwargs.get("ignore_index")
        return Term(sources, calls, last, *settings, shapes)

    def _writes_to(self, call: _Call, slots: Iterable[int]) -> bool:
        return call.writes is not None and self._memory_of(call.writes) in map(
            self._memory_of, slots
        )
