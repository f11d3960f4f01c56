"""Autograd nodes and graph tasks.

Each of these can go with the first torch that makes its name public. None has, through 2.16.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import Function

# torch's own Functions that only pass gradients on, by module and name.
PASSING_FUNCTIONS = (
    ("torch.distributed.tensor._api", "_ToTorchTensor"),
    ("torch.distributed.tensor._api", "_FromTorchTensor"),
    ("torch.distributed.tensor._redistribute", "Redistribute"),
    ("torch.distributed.fsdp._fully_shard._fsdp_param_group", "RegisterPostBackwardFunction"),
    ("torch.nn.modules._functions", "BackwardHookFunction"),
)


def next_sequence_nr() -> int:
    """Return the number that this thread's next node will get."""
    return torch._C._autograd._get_sequence_nr()


def sequence_nr_of(node: Any) -> int:
    """Return a node's place in the forward pass."""
    number: int = node._sequence_nr()
    return number


def slot_metadata(node: Any) -> Sequence[Any]:
    """Return the shape, dtype and device of each gradient that a node takes."""
    metadata: Sequence[Any] = node._input_metadata
    return metadata


def saved_setting(node: object, name: str) -> Any:
    """Return an argument of a built-in node's operator that is not a tensor."""
    return getattr(node, f"_saved_{name}")


def is_accumulator(node: object) -> bool:
    """Whether this is the node that adds into a leaf's `.grad`."""
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def function_of(node: object) -> type[Function] | None:
    """Return the Function that made a node, or None if the node is not a Python one."""
    return getattr(node, "_forward_cls", None)


def region_id(function: type[Function]) -> int | None:
    """Return the number of a compiled region, or None for any other Function."""
    return getattr(function, "_aot_id", None)


def graph_task_id() -> int:
    """Return the number of the backward pass that this thread is in, or -1."""
    return torch._C._current_graph_task_id()


def current_node() -> Any:
    """Return the node that torch's engine is running on this thread, or None."""
    return torch._C._current_autograd_node()


def plain_operand(node: object, name: str) -> torch.Tensor | None:
    """Return the saved tensor of this name without unpacking it, or None if a hook holds it."""
    saved = getattr(node, f"_raw_saved_{name}")
    return saved.data if saved.unpack_hook is None else None


def make_oldest(node: Any) -> None:
    """Have a node count as made before all others, though each thread numbers its own."""
    node._set_sequence_nr(0)
