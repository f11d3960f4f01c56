"""A rank's rows of a weight that is spread over the ranks, as state dicts and files show them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagegrad._torch.chunks import RowChunks
from stagegrad._torch.dispatch import COPIES
from stagegrad._torch.interception import NO_TORCH_FUNCTION, tensor_without_memory


class Place(NamedTuple):
    """Where a slice belongs."""

    name: str  # of the whole weight
    shape: torch.Size  # its too
    start: int  # the slice's first row
    is_copy: bool  # whether a rank has the whole weight, since it is tied


class Rows(RowChunks):
    """Has the whole weight's shape. `torch.distributed.checkpoint` saves and loads it by parts."""

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, shape: Any, parts: Mapping[int, Tensor], is_copy: bool) -> "Rows":
        first = next(iter(parts.values()))
        made = tensor_without_memory(cls, shape, first.dtype, first.device)
        made.parts, made.is_copy = dict(parts), is_copy
        return made

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in COPIES:
            raise RuntimeError(
                f"This is a rank's part of a spread output layer, and {func} needs it whole. Take "
                "pipeline.full_state_dict(), or read the rows in its .parts."
            )
        parts = {start: func(part, **kwargs or {}) for start, part in args[0].parts.items()}
        return cls(args[0].shape, parts, args[0].is_copy)

    def __repr__(self) -> str:  # type: ignore[override]
        spans = ", ".join(f"{start}:{start + len(part)}" for start, part in self.parts.items())
        return f"Rows({spans} of {tuple(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Rows, (tuple(self.shape), self.parts, self.is_copy)


torch.serialization.add_safe_globals([Rows])  # as DTensor is, so that `torch.load` reads it


def add_part(found: dict[Any, Any], key: Any, place: Place, part: Tensor) -> None:
    """Put a slice, or a tensor that is laid out as it is, with the others under a key."""
    found.setdefault(key, Rows(place.shape, {place.start: part}, place.is_copy))
    found[key].parts[place.start] = part


def parts_of(tensor: Tensor) -> list[tuple[Any, Tensor]]:
    """Return what holds a tensor's values, each with its index in the whole."""
    if not isinstance(tensor, Rows):
        return [(..., tensor)]
    return [(slice(start, start + len(part)), part) for start, part in tensor.parts.items()]


def part_at(whole: Any, place: Place, size: int) -> Tensor:
    """Return a slice's rows of a whole weight, or of some rank's part of it."""
    if not isinstance(whole, Tensor) or whole.shape != place.shape:
        found = tuple(whole.shape) if isinstance(whole, Tensor) else type(whole).__name__
        raise RuntimeError(f"size mismatch for {place.name}: {found}, not {tuple(place.shape)}")
    end = place.start + size
    for index, part in parts_of(whole):
        if index is ...:
            return (part.full_tensor() if isinstance(part, DTensor) else part)[place.start : end]
        if index == slice(place.start, end):
            return part
    raise RuntimeError(
        f"The state dict lacks rows {place.start} to {end} of {place.name}, since it is of another "
        "rank or another cut. Save with full_state_dict() or save_checkpoint()."
    )
