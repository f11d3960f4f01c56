"""What `torch.utils.checkpoint` and `save_on_cpu` keep for the backward pass, which no node shows.

This can go with the first torch whose hooks list it. None does, through 2.16.
"""

import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

_MODULE = "torch.utils.checkpoint"


def hidden_tensors(unpack: Any, packed: Any) -> list[Tensor]:
    """Return what `unpack(packed)` would read, if it is a checkpoint's or `save_on_cpu`'s."""
    module = getattr(unpack, "__module__", None)
    if module == "torch.autograd.graph" and unpack.__name__ == "unpack_from_cpu":
        device, tensor = packed[:2]
        return [tensor] if tensor.device == device else []  # or else it is a copy
    if module != _MODULE or "frame" not in unpack.__code__.co_freevars:
        return []
    frame = unpack.__closure__[unpack.__code__.co_freevars.index("frame")].cell_contents
    if any(frame.is_recomputed.values()):
        return []
    saver = getattr(frame, "input_saver", None)  # can go with 2.13, which has none
    saved = frame.saved_args if saver is None else saver.grad_fn._raw_saved_tensors
    held = (entry.data for entry in saved if getattr(entry, "unpack_hook", True) is None)
    return [tensor for tensor in held if isinstance(tensor, Tensor)]


@functools.lru_cache(maxsize=1024)
def _attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def _saved_variables(node: object) -> Iterator[Any]:
    node_type: type = type(node)
    for name in _attributes(node_type):
        found = getattr(node, name)
        yield from filter(None, found if isinstance(found, tuple) else [found])


def watched_tensors(nodes: Iterable[object]) -> list[Tensor]:
    """Return the `hidden_tensors` of nodes yet to run, which the engine watches."""
    saved = (variable for node in nodes for variable in _saved_variables(node))
    found = (tensor for one in saved for tensor in hidden_tensors(one.unpack_hook, one.data))
    return list({id(tensor): tensor for tensor in found}.values())


def kept_tensors(nodes: Iterable[object]) -> list[Tensor]:
    """Return the inputs and the selected results of the checkpoints around nodes yet to run."""
    saved = (variable for node in nodes for variable in _saved_variables(node))
    packed = (one for one in saved if _is_a_checkpoints(one.unpack_hook))
    queue: list[Any] = [part for one in packed for part in (one.unpack_hook, one.data)]
    seen: dict[int, object] = {}  # holding each keeps its id from being used again
    while queue:
        if id(value := queue.pop()) not in seen:
            seen[id(value)] = value
            queue += _members(value)
    tensors = (value for value in seen.values() if isinstance(value, Tensor))
    return [tensor for tensor in tensors if tensor.numel() and not _is_random_state(tensor)]


def _is_a_checkpoints(value: object) -> bool:
    # torch_remat, which torchtitan uses, saves a region's tensors with hooks of its own.
    return str(getattr(value, "__module__", None)).startswith((_MODULE, "torch_remat."))


def _is_random_state(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.is_cpu and tensor.dim() == 1


def _members(value: Any) -> Iterable[Any]:
    """Look into containers and into the checkpoint's own objects, but not into the user's."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, torch._C._autograd.SavedTensor):
        return [value.data]  # type: ignore[attr-defined]
    if isinstance(value, Tensor):  # before 2.13, a Function's node saves the inputs
        saves_inputs = type(value.grad_fn).__name__ == "_NoopSaveInputsBackward"
        return _saved_variables(value.grad_fn) if saves_inputs else ()
    if not _is_a_checkpoints(value) or isinstance(value, type):
        return ()
    if isinstance(value, types.FunctionType):
        return [content for cell in value.__closure__ or () for content in _contents(cell)]
    return getattr(value, "__dict__", {}).values()


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # a variable that was never assigned
        return []
