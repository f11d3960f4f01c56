"""Arguments to flat lists of roots and targets, and gradients back to their groups."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node
from torch.nn import Parameter
from torch.overrides import is_tensor_like

from stagegrad._engine.core import ArgumentError, is_node
from stagegrad._engine.overrides import unwrap_all

# What the caller may pass as a root or a target, and what the core takes.
Place: TypeAlias = Tensor | GradientEdge | tuple[Node, int]
Endpoint: TypeAlias = Tensor | tuple[Node, int]

# A group without its contents: None for one target, a count for a plain list of
# tensors, or else a function that builds the group and its members by key.
Shape: TypeAlias = "int | tuple[Callable[[dict[Any, Any]], Any], dict[Any, Shape]] | None"

_KINDS = "a Tensor, a GradientEdge or a (Node, index) pair"


class _KindError(TypeError, RuntimeError):
    """A root or a target of the wrong kind, for which torch raises a RuntimeError."""


def type_name(value: object) -> str:
    """Name the type of a bad argument."""
    return "None" if value is None else type(value).__name__


def to_flag(value: object, name: str) -> bool:
    """Check an argument that is true or false."""
    if not isinstance(value, int):
        raise TypeError(f"{name} must be a bool, not {type_name(value)}")
    return bool(value)


def to_limit(value: Any, name: str) -> int | None:
    """Check a number of bytes, or None for no limit."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number of bytes or None, not {type_name(value)}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, but is {value}")
    return int(value)


def is_edge(value: object) -> bool:
    """Whether `value` is meant as a GradientEdge or a (Node, index) pair."""
    return isinstance(value, GradientEdge) or (
        isinstance(value, tuple) and len(value) == 2 and is_node(value[0])
    )


def to_endpoint(value: Any, name: str) -> Endpoint:
    """Check one root or target."""
    if is_tensor_like(value) and isinstance(value := unwrap_all([value])[0], Tensor):
        return value
    if not is_edge(value) or not is_node(value[0]):
        raise _KindError(f"{name} must be {_KINDS}, not {type_name(value)}")
    if not isinstance(value[1], int) or isinstance(value[1], bool):
        raise TypeError(f"the index in {name} must be an int, not {type_name(value[1])}")
    return value[0], value[1]


def _is_ordered(value: object) -> bool:
    if isinstance(value, str | bytes | Set | Mapping | Tensor):
        return False
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def to_list(values: Any, name: str, *, lone: bool = True) -> list[Any]:
    """Return the entries of a sequence, or a list of one if `lone` allows that."""
    if is_tensor_like(values) or is_edge(values):
        if lone:
            return [values]
        raise TypeError(f"{name} must be a sequence with an entry per stage: write [{name}]")
    if type(values) not in (list, tuple) and not _is_ordered(values):
        raise TypeError(f"{name} must be a sequence, not {type_name(values)}")
    return list(values)


@dataclass(slots=True)
class Roots:
    """Where a backward pass starts."""

    endpoints: list[Endpoint]
    seeds: list[Tensor | None]
    argument: str
    seed_argument: str
    positions: list[int]  # in the caller's arguments

    @classmethod
    def parse(
        cls,
        roots: Any,
        seeds: Any,
        argument: str,
        seed_argument: str,
        keep: Callable[[Any, str], bool] | None = None,
    ) -> "Roots":
        """Check the caller's roots and seeds, leaving out the roots that `keep` rejects."""
        roots = unwrap_all(to_list(roots, argument))
        given = [] if seeds is None else unwrap_all(to_list(seeds, seed_argument))
        seeds = given or [None] * len(roots)
        if len(seeds) != len(roots):
            raise ArgumentError(
                f"{seed_argument} has {len(seeds)} entries, but {argument} has {len(roots)}"
            )
        parsed = cls([], [], argument, seed_argument, [])
        for index, (root, seed) in enumerate(zip(roots, seeds, strict=True)):
            name = f"{argument}[{index}]"
            if keep is not None and not keep(root, name):
                continue
            parsed.endpoints.append(to_endpoint(root, name))
            if seed is not None and not isinstance(seed, Tensor):
                raise TypeError(
                    f"{seed_argument}[{index}] must be a Tensor or None, not {type_name(seed)}"
                )
            parsed.seeds.append(seed)
            parsed.positions.append(index)
        return parsed

    def name(self, index: int) -> str:
        """Say where a root stands in the caller's arguments."""
        return f"{self.argument}[{self.positions[index]}]"

    def seed_name(self, index: int) -> str:
        """Say where a seed stands in the caller's arguments."""
        return f"{self.seed_argument}[{self.positions[index]}]"


class Targets:
    """The targets of each stage in one flat list, and how to put them back."""

    __slots__ = ("_argument", "_positions", "endpoints", "ends", "has_rest", "shapes")

    def __init__(self, argument: str) -> None:
        self._argument = argument
        self._positions: list[Any] | None = None
        self.endpoints: list[Endpoint] = []
        self.ends: list[int] = []  # where each stage's targets end
        self.shapes: list[Shape] = []
        self.has_rest = False  # whether a last stage takes every other leaf

    @classmethod
    def staged(cls, entries: Any, argument: str) -> "Targets":
        """Parse a target or a group per stage, and perhaps `...` at the end."""
        targets = cls(argument)
        entries = to_list(entries, argument, lone=False)
        if entries and entries[-1] is ...:
            targets.has_rest = True
            entries.pop()
        endpoints, ends, shapes = targets.endpoints, targets.ends, targets.shapes
        for stage, entry in enumerate(entries):
            if isinstance(entry, Tensor):
                endpoints.append(entry)
                shapes.append(None)
            else:
                try:
                    shapes.append(targets._add(entry, f"{argument}[{stage}]"))
                except RecursionError:
                    raise ValueError(f"{argument}[{stage}] contains itself") from None
            ends.append(len(endpoints))
        unwrap_all(endpoints)
        return targets

    @classmethod
    def single_stage(cls, entries: Iterable[tuple[Any, Any]], argument: str) -> "Targets":
        """Parse (position, target) pairs that make one stage."""
        targets = cls(argument)
        targets._positions = []
        for position, entry in entries:
            if not isinstance(entry, Tensor):
                entry = to_endpoint(entry, f"{argument}[{position!r}]")
            targets.endpoints.append(entry)
            targets._positions.append(position)
        targets.ends.append(len(targets.endpoints))
        unwrap_all(targets.endpoints)
        return targets

    def _add(self, entry: Any, name: str) -> Shape:
        if entry is ...:
            raise ValueError(f"{name} is `...`, which may only be the last of {self._argument}")
        if is_tensor_like(entry) or is_edge(entry):
            self.endpoints.append(to_endpoint(entry, name))
            return None
        build: Callable[[dict[Any, Any]], Any]
        if isinstance(entry, Mapping) or (hasattr(entry, "keys") and hasattr(entry, "items")):
            members, build = dict(entry.items()), dict
        elif _is_ordered(entry):
            listed = list(entry)
            if not isinstance(entry, tuple) and all(
                issubclass(kind, Tensor) for kind in set(map(type, listed))
            ):
                self.endpoints += listed
                return len(listed)
            members, build = dict(enumerate(listed)), _sequence_like(entry)
        else:
            raise TypeError(f"{name} must be {_KINDS}, or a group of them, not {type_name(entry)}")
        return build, {key: self._add(item, f"{name}[{key!r}]") for key, item in members.items()}

    def possible_inputs(self) -> list[Endpoint]:
        """Return the targets of the first stage and the other leaves, but no parameter."""
        first = self.ends[0] if self.ends else 0
        return [
            target
            for index, target in enumerate(self.endpoints)
            if type(target) is not Parameter  # the core would skip it too, but more slowly
            and (index < first or (isinstance(target, Tensor) and target.is_leaf))
        ]

    def names(self) -> list[str]:
        """Say where each target stands in the caller's arguments."""
        if self._positions is not None:
            return [f"{self._argument}[{position!r}]" for position in self._positions]
        return [
            name
            for stage, shape in enumerate(self.shapes)
            for name in _paths(shape, f"{self._argument}[{stage}]")
        ]

    def name(self, index: int) -> str:
        """Say where one target stands, for an error."""
        return self.names()[index]


def _sequence_like(entry: Any) -> Callable[[dict[Any, Any]], Any]:
    kind = getattr(entry, "_make", tuple) if isinstance(entry, tuple) else list
    return lambda members: kind(members.values())


def _paths(shape: Shape, name: str) -> Iterator[str]:
    if shape is None:
        yield name
    elif isinstance(shape, int):
        yield from (f"{name}[{index}]" for index in range(shape))
    else:
        for key, member in shape[1].items():
            yield from _paths(member, f"{name}[{key!r}]")


def regroup(shape: Shape, gradients: Iterator[Tensor | None]) -> Any:
    """Take a group's gradients from `gradients`, in the shape that it was given in."""
    if shape is None:
        return next(gradients)
    if isinstance(shape, int):
        return [next(gradients) for _ in range(shape)]
    build, members = shape
    return build({key: regroup(member, gradients) for key, member in members.items()})
