"""What the cutter knows of torch's functions, by their names."""

import functools
import re
from typing import Any

import torch
from torch import Tensor

from stagegrad._partition.notes import tensors_of


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A blank answers these as the tensor would.
METADATA = _names(
    "shape size dim ndim ndimension numel nelement __len__ dtype is_floating_point is_complex "
    "element_size itemsize nbytes device get_device is_cpu is_cuda is_xpu is_mps is_meta __hash__"
)
# These read no values either, but the answer is known only where the tensor is.
PROPERTIES = _names(
    "requires_grad is_leaf grad_fn is_contiguous stride layout is_nested is_sparse is_quantized"
)
# These take only the shape, dtype and device of the argument at this position.
TEMPLATES = {
    **dict.fromkeys(_names("new new_zeros new_ones new_full new_empty new_tensor"), 0),
    **dict.fromkeys(_names("zeros_like ones_like full_like empty_like"), 0),
    **dict.fromkeys(_names("to type_as expand_as view_as reshape_as"), 1),
}
_RUN_ONCE = re.compile(
    r"dropout|^rand|random_|bernoulli|^(log_)?normal_?$|uniform|multinomial|poisson|gumbel|rrelu|"
    r"exponential_|cauchy_|geometric_|binomial|_standard_gamma|_sample_dirichlet|"
    r"^conv|^linear$|^stft$|attention"
)
_WRITES = re.compile(r"[^_]_$|^__(setitem|i(add|sub|mul|(true|floor)?div|mod|pow|and|x?or))__$")
_READS_VALUES = _names(
    "item tolist numpy __array__ __bool__ __int__ __float__ __index__ __contains__ equal allclose "
    "nonzero argwhere masked_select unique unique_consecutive bincount _pack_padded_sequence"
)


def name_of(function: Any) -> str:
    """Return the name of a function that a mode is given, or of the attribute that it reads."""
    name: str = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


@functools.cache
def runs_once(name: str) -> bool:
    """Whether no second stage may repeat a call, because it is random or heavy."""
    return _RUN_ONCE.search(name) is not None


def written_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors that a call writes to. Under inference mode no version would tell."""
    if kwargs.get("out") is not None:
        return tensors_of(kwargs["out"])
    return tensors_of(args[:1]) if _is_in_place(name) or kwargs.get("inplace") else []


@functools.cache
def _is_in_place(name: str) -> bool:
    return _WRITES.search(name) is not None and name != "requires_grad_"


def reads_values(name: str, tensors: list[Tensor], result: Any) -> bool:
    """Whether the values of a call's tensors decide a shape or a Python value."""
    others = tensors[1:]
    if name in _READS_VALUES or (name == "where" and isinstance(result, tuple)):
        return True
    if name == "__getitem__" and any(index.dtype == torch.bool for index in others):
        return True
    if name in ("repeat_interleave", "tensor_split") and others:
        return True
    is_size = any(one.dim() == 0 and one.dtype in (torch.int32, torch.int64) for one in tensors)
    return is_size and any(one.dim() > 0 for one in tensors_of(result))
