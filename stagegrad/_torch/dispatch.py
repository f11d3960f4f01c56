"""Dispatch modes, fake tensors, torch functions, autocast and batching.

Each of these can go with the first torch that makes its name public. None has, through 2.16.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._vmap_internals import _vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = [
    "COPIES",
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "are_transforms_active",
    "let_higher_order_operators_pass_tapes",
    "map_over_seeds",
    "overrides_functions",
    "packet_of",
    "without_autocast",
    "without_dispatch_modes",
]

_aten = torch.ops.aten
COPIES = _aten.detach.default, _aten.clone.default, _aten._to_copy.default  # they keep the shape


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Run as if every `autocast` block had ended.

    A checkpoint opens its own to recompute, and only the outermost block frees the weights' casts.
    """
    depth = torch.autocast_increment_nesting()
    for _ in range(depth):
        torch.autocast_decrement_nesting()
    try:
        with torch._C._DisableAutocast():
            yield
    finally:
        for _ in range(depth - 1):
            torch.autocast_increment_nesting()


def packet_of(operator: Any) -> Any:
    """Return what stands for all of an operator's overloads, as `aten.mm` does."""
    return getattr(operator, "_overloadpacket", operator)


def overrides_functions(kind: type) -> bool:
    """Whether a class has a `__torch_function__` that torch would call."""
    handler = getattr(kind, "__torch_function__", None)
    return kind is not torch.Tensor and handler not in (
        None,
        torch._C._disabled_torch_function_impl,
    )


def are_transforms_active() -> bool:
    """Whether this thread is inside one of `torch.func`'s transforms."""
    return torch._C._are_functorch_transforms_active()


def map_over_seeds(function: Callable[[Any], Any], seeds: Any) -> Any:
    """Call `function` once for the whole first dimension of each seed, as torch's `grad` does."""
    return _vmap(function, 0, 0, allow_none_pass_through=True)(seeds)


@functools.cache
def let_higher_order_operators_pass_tapes() -> None:
    """Have `torch.cond` and its kin skip the key of csrc/tape/tape.h, which they would refuse."""
    key = torch._C._dispatch_key_parse("TESTING_ONLY_GenericMode")
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in list(torch._ops._higher_order_ops.values()):
        operator.fallthrough(key)
