"""Divides a batch into microbatches, along the dimensions that the example has shown."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from stagegrad._partition.trees import size_of, tensors_in

_CURE = (
    "Wrap it in Whole(...) if every microbatch is to get all of it, or give its parts as "
    "Microbatches([...])."
)
_MOST_READINGS = 16


class Whole:
    """An input that every microbatch gets undivided, whatever its shape."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Whole({self.value!r})"


class Microbatches(list[Any]):
    """An input that is divided already: a part for each microbatch, of any shape."""

    def __repr__(self) -> str:
        return f"Microbatches({super().__repr__()})"


class Batch(NamedTuple):
    """What a step is given, or one microbatch of that."""

    x: Any
    target: Any
    kwargs: Mapping[str, Any]

    def mapped(self, change: Callable[[str, Any], Any]) -> "Batch":
        """Return the batch with `change(name, value)` for each of its inputs."""
        x = _mapped(self.x, "" if isinstance(self.x, Mapping) else "x", change)
        return Batch(x, _mapped(self.target, "target", change), _mapped(self.kwargs, "", change))

    def size(self) -> int:
        """Return the bytes of the batch's tensors."""
        return size_of([tensor for _, tensor in named_tensors(self)])

    def inputs(self) -> list[tuple[str, Any]]:
        """Return each input with its name."""
        found: list[tuple[str, Any]] = []
        self.mapped(lambda name, value: found.append((name, value)))
        return found


def _mapped(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    if isinstance(value, Mapping):  # also a collator's, which is no dict
        return {
            key: _mapped(member, f"{name}[{key!r}]" if name else str(key), change)
            for key, member in value.items()
        }
    if isinstance(value, tuple) and not isinstance(value, torch.Size):
        members = [_mapped(member, f"{name}[{i}]", change) for i, member in enumerate(value)]
        return getattr(type(value), "_make", tuple)(members)
    if type(value) is list and tensors_in(value):
        return [_mapped(member, f"{name}[{i}]", change) for i, member in enumerate(value)]
    if dataclasses.is_dataclass(value) and tensors_in(getattr(value, "__dict__", None)):
        made = copy.copy(value)
        vars(made).update({k: _mapped(v, f"{name}.{k}", change) for k, v in vars(value).items()})
        return made
    return change(name, value)


Reading: TypeAlias = dict[str, int | None]  # each input's batch dimension, or None if it has none


class Divider:
    """Divides batches. `main` names the input whose first dimension is the batch, if known."""

    def __init__(self, reading: Reading, count: int, main: str | None) -> None:
        self._reading, self._count, self._main = reading, count, main
        self._whole_lists: set[str] = set()

    @classmethod
    def candidates(cls, example: Batch, count: int, main: str | None) -> Iterator["Divider"]:
        """Yield the ways in which the example can be meant, the usual one first."""
        leader, sizes = _leader_of(example, main)
        rows, choices = sum(sizes), dict[str, list[int | None]]()
        for name, value in example.inputs():
            if shape := _shape_of(value):
                dimensions = [dimension for dimension, size in enumerate(shape) if size == rows]
                if name == leader or _is_target(name):
                    choices[name] = [0]
                elif shape[0] == rows:
                    choices[name] = [0, None, *dimensions[1:]] if isinstance(value, Tensor) else [0]
                elif shape[0] > 1:  # with one row, it may have more in a later batch
                    choices[name] = [None, *dimensions]
        usual: Reading = {name: options[0] for name, options in choices.items()}
        doubtful = [name for name, options in choices.items() if len(options) > 1]
        readings = (
            usual | dict(zip(names, picks, strict=True))
            for changes in range(len(doubtful) + 1)
            for names in itertools.combinations(doubtful, changes)
            for picks in itertools.product(*(choices[name][1:] for name in names))
        )
        return (cls(one, count, main) for one in itertools.islice(readings, _MOST_READINGS))

    @property
    def divides_all(self) -> bool:
        """Whether every tensor of the example is divided."""
        return None not in self._reading.values()

    def described(self) -> str:
        """Say what is divided, for an error that may come of that."""
        whole = [name for name, dimension in self._reading.items() if dimension is None]
        divided = [name for name in self._reading if name not in whole]
        return (
            f"Divided among the microbatches: {', '.join(divided) or 'nothing'}. Not divided: "
            f"{', '.join(whole) or 'nothing'}. If that is wrong for an input: {_CURE}"
        )

    def split(self, batch: Batch) -> tuple[list[Batch], list[int]]:
        """Return the microbatches, which may be fewer than planned, and the rows of each."""
        sizes, dimensions = self._layout(batch)
        starts = itertools.accumulate(sizes, initial=0)
        parts = [
            _part(batch, dimensions, number, start, size, 1)
            for number, (start, size) in enumerate(zip(starts, sizes, strict=False))
        ]
        return parts, sizes

    def doubled(self, batch: Batch, number: int) -> Batch:
        """Return a microbatch with each of its rows twice."""
        sizes, dimensions = self._layout(batch)
        return _part(batch, dimensions, number, sum(sizes[:number]), sizes[number], 2)

    def _layout(self, batch: Batch) -> tuple[list[int], Reading]:
        leader, sizes = _leader_of(batch, self._main)
        inputs, rows = batch.inputs(), sum(sizes)
        given = {name: len(value) for name, value in inputs if isinstance(value, Microbatches)}
        count = next(iter(given.values()), min(rows, self._count))
        for name, length in given.items():
            most = self._count if leader in given else min(rows, self._count)
            if length != count or not 0 < length <= most:
                raise ValueError(
                    f"{name} has {length} microbatches. All Microbatches of a batch must have the "
                    f"same number, from 1 to {most}."
                )
        if leader not in given:
            sizes = [rows // count + (number < rows % count) for number in range(count)]
        for name, members in _lists_in(batch):
            if len(members) != rows:
                self._whole_lists.add(name)
            elif count > 1 and name not in self._whole_lists and not _are_batches(members, rows):
                raise ValueError(f"{name} is a list, and may have an entry for each row. {_CURE}")
        others = (size for name, value in inputs if name == leader for size in _shape_of(value)[1:])
        self._reading.setdefault(leader, 0)
        is_coincidence = count > 1 and rows in others
        return sizes, {
            name: self._dimension(name, value, rows, count, is_coincidence)
            for name, value in inputs
        }

    def _dimension(
        self, name: str, value: Any, rows: int, count: int, is_coincidence: bool
    ) -> int | None:
        if not (shape := _shape_of(value)):
            held = () if isinstance(value, Whole | torch.nn.Module) else _attributes(value)
            if count > 1 and any(tensor.shape[:1] == (rows,) for tensor in held):
                raise ValueError(
                    f"{name} is a {type(value).__name__}, and cannot be divided. {_CURE}"
                )
            return None
        is_target = _is_target(name)
        if name not in self._reading and not is_target:
            if shape[0] == 1 < rows:
                return None
            if shape[0] == rows and (is_coincidence or (count > 1 and rows in shape[1:])):
                raise ValueError(
                    f"{name} has shape {shape}, and the example does not show whether its first "
                    f"dimension is the batch of {rows}. Give the example such an input. Or: {_CURE}"
                )
            self._reading[name] = 0 if shape[0] == rows else None
        dimension = self._reading.get(name, 0)
        if dimension is None or shape[dimension : dimension + 1] == (rows,):
            return dimension
        if shape[dimension : dimension + 1] == (1,) and not is_target:
            return None
        raise ValueError(
            f"{name} has shape {shape}, and its dimension {dimension} should be the batch of "
            f"{rows}. {_CURE}"
        )


def _is_target(name: str) -> bool:
    return name == "target" or name.startswith(("target[", "target."))


def _shape_of(value: Any) -> tuple[int, ...]:
    if isinstance(value, Tensor) and value.is_nested:
        return (value.size(0),)
    return tuple(value.shape) if isinstance(value, Tensor | np.ndarray | BlockMask) else ()


def _attributes(value: Any) -> list[Tensor]:
    return [] if callable(value) else tensors_in(getattr(value, "__dict__", None))


def _lists_in(batch: Batch) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yield the lists and the tuples of strings among the inputs, but for an `x` that is one."""
    x = tuple(batch.x) if type(batch.x) is list else batch.x
    named = dict(x) if isinstance(x, Mapping) else {"x": x}
    waiting = list({**named, **batch.kwargs, "target": batch.target}.items())
    for name, value in waiting:
        is_text = isinstance(value, tuple) and all(isinstance(one, str) for one in value)
        if type(value) is list or is_text:
            yield name, value
        if isinstance(value, tuple) or type(value) is list:
            waiting += ((f"{name}[{i}]", member) for i, member in enumerate(value))
        elif isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and _attributes(value)):
            members = value if isinstance(value, Mapping) else vars(value)
            waiting += ((f"{name}[{key!r}]", member) for key, member in members.items())


def _are_batches(members: Iterable[Any], rows: int) -> bool:
    tensors = tensors_in(list(members))
    return bool(tensors) and all(_shape_of(tensor)[:1] == (rows,) for tensor in tensors)


def _leader_of(batch: Batch, main: str | None) -> tuple[str, list[int]]:
    """Return the input that shows the batch's rows, and those of each part that it comes in."""
    inputs = Batch(batch.x, None, {}).inputs()
    for name, value in sorted(inputs, key=lambda entry: entry[0] != main):
        if isinstance(value, Microbatches) and value:
            return name, [sum(_leader_of(Batch(part, None, {}), main)[1]) for part in value]
        if isinstance(value, Tensor) and _shape_of(value)[:1] > (0,) and not value.is_meta:
            return name, [value.size(0)]
    raise ValueError("x must be a tensor with real values, whose first dimension is the batch")


def _part(
    batch: Batch, dimensions: Reading, number: int, start: int, size: int, times: int
) -> Batch:
    def repeated(value: Any, dimension: int = 0) -> Any:
        if times == 1 or not _shape_of(value):
            return value
        if isinstance(value, BlockMask):
            return _mask_rows(value, 0, value.shape[0], times)
        join: Any = torch.cat if isinstance(value, Tensor) else np.concatenate
        return join([value] * times, dimension)

    def own(_: str, value: Any) -> Any:
        return value.value if isinstance(value, Whole) else repeated(value)

    def take(name: str, value: Any) -> Any:
        if isinstance(value, Microbatches):
            return _mapped(value[number], name, own)
        if (dimension := dimensions[name]) is None:
            return value.value if isinstance(value, Whole) else value
        if isinstance(value, BlockMask):
            return _mask_rows(value, start, size, times)
        if isinstance(value, Tensor):
            return repeated(value.narrow(dimension, start, size), dimension)
        return repeated(value.take(range(start, start + size), dimension), dimension)

    return batch.mapped(take)


def _mask_rows(mask: BlockMask, start: int, size: int, times: int) -> BlockMask:
    # A tensor, so that a compiled mask is not compiled again for each microbatch.
    first = torch.full((), start, device=mask.kv_indices.device)

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask.mask_mod(row % size + first, head, query, key)

    blocks: Any = (
        None if tensor is None else torch.cat([tensor[start : start + size]] * times)
        for tensor in (
            mask.kv_num_blocks,
            mask.kv_indices,
            mask.full_kv_num_blocks,
            mask.full_kv_indices,
        )
    )
    settings = {"BLOCK_SIZE": mask.BLOCK_SIZE, "seq_lengths": mask.seq_lengths}
    return BlockMask.from_kv_blocks(*blocks, mask_mod=mask_mod, **settings)  # type: ignore[arg-type,misc]


def map_tensors(batch: Batch, change: Callable[[str, Tensor], Any]) -> Batch:
    """Return a batch with `change(name, tensor)` for each tensor, however it is wrapped."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, Microbatches):
            return Microbatches(_mapped(part, name, visit) for part in value)
        if isinstance(value, Whole):
            return Whole(_mapped(value.value, name, visit))
        return change(name, value) if isinstance(value, Tensor) else value

    return batch.mapped(visit)


def named_tensors(batch: Batch) -> list[tuple[str, Tensor]]:
    """Return a batch's tensors, in an order that does not depend on that of the keywords."""
    found: list[tuple[str, Tensor]] = []
    map_tensors(batch, lambda name, tensor: found.append((name, tensor)))
    return sorted(found, key=lambda entry: entry[0])
