"""What `torch.utils.checkpoint` and `save_on_cpu` keep for the backward pass, which no node shows.

This can go with the first torch whose hooks list it. None does, through 2.16.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from stagegrad._torch.dispatch import TorchDispatchMode
from stagegrad._torch.interception import running_checkpoint
from stagegrad._torch.operators import written_by
from stagegrad._torch.subclasses import inner_tensors
from stagegrad._torch.tensors import tree_leaves

_MODULE = "torch.utils.checkpoint"


def hidden_tensors(unpack: Any, packed: Any) -> list[Tensor]:
    """Return what `unpack(packed)` would read, if it is a checkpoint's or `save_on_cpu`'s."""
    module = getattr(unpack, "__module__", None)
    if module == "torch.autograd.graph" and unpack.__name__ == "unpack_from_cpu":
        device, tensor = packed[:2]
        return [tensor] if tensor.device == device else []  # or else it is a copy
    if module != _MODULE or "frame" not in unpack.__code__.co_freevars:
        return []
    frame = _frame_of(unpack)
    if any(frame.is_recomputed.values()):
        return []
    saver = getattr(frame, "input_saver", None)  # can go with 2.13, which has none
    saved = frame.saved_args if saver is None else saver.grad_fn._raw_saved_tensors
    held = (entry.data for entry in saved if getattr(entry, "unpack_hook", True) is None)
    return [tensor for tensor in held if isinstance(tensor, Tensor)]


def _frame_of(hook: Any) -> Any:
    return hook.__closure__[hook.__code__.co_freevars.index("frame")].cell_contents


def trimmed_contexts(policy: Callable[..., bool]) -> tuple[Any, Any]:
    """Return a selective checkpoint's contexts, which keep no result that would not be read.

    A recomputation stops when the last tensor is saved. torch also keeps the results of the kernels
    after that, such as a block's last matmul.
    """
    kept: list[tuple[Any, int]] = []  # each operator, and how many tensors were saved before it ran
    saved: list[Any] = []

    def noting(context: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
        if not context.is_recompute:
            kept.append((operator, len(saved[0])))
        return True

    first, again = create_selective_checkpoint_contexts(noting)
    first.respect_saved_tensors_hooks = False  # or torch 2.16 raises under `save_on_cpu`

    @contextlib.contextmanager
    def trimming() -> Iterator[None]:
        frame = _frame_of(running_checkpoint())
        saved.append(frame.weak_holders)
        with (selection := _Selection(policy, first)):
            yield
        while frame.early_stop and kept and kept[-1][1] == len(frame.weak_holders):
            results = first.storage[kept.pop()[0]]
            results.pop() if isinstance(results, list) else results.popitem()  # a list until 2.12
        if any(number < len(kept) for number in selection.overwritten):
            raise RuntimeError(
                "A layer that recomputes has written to a matmul's result, which was to be kept. "
                "Plan with an example that does so too, or with recompute=False."
            )

    return trimming(), _Selection(policy, again)


class _Selection(TorchDispatchMode):
    """Shows a selective checkpoint's mode only the operators that are kept, and have a gradient.

    torch finds a result by how often its operator has run. A cache that only one of the two passes
    fills, such as a rotary table or autocast's, would shift that count.

    It also notes which results are written to. torch misses that where the result was reshaped
    without sharing its version, as a linear layer's may be.
    """

    supports_higher_order_operators = True

    def __init__(self, policy: Callable[..., bool], mode: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._policy, self._mode = policy, mode
        self._count, self._numbers = 0, dict[int, int]()  # of the kept results, by their storages
        self.overwritten: set[int] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_gradient = any(isinstance(one, Tensor) and one.requires_grad for one in args)
        if has_gradient and self._policy(None, func, *args, **kwargs):
            result = self._mode.__torch_dispatch__(func, types, args, kwargs)
            self._numbers.update(dict.fromkeys(_storages(result), self._count))
            self._count += 1
            return result
        if self._numbers and (written := written_by(func, args, kwargs)):
            self.overwritten.update(
                self._numbers[k] for k in _storages(written) if k in self._numbers
            )
        return func(*args, **kwargs)


def _storages(tree: Any) -> list[int]:
    tensors = (one for one in tree_leaves(tree) if isinstance(one, Tensor))
    parts = (part for one in tensors for part in inner_tensors(one))
    return [part.untyped_storage()._cdata for part in parts if part.layout == torch.strided]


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
    return str(getattr(value, "__module__", None)).startswith((_MODULE, "torch_remat.", __name__))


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
