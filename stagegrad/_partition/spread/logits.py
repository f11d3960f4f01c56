"""What a spread output layer returns: logits that are never computed whole.

They note what is done to them, until a cross-entropy has the slices do it. The cutter sees only
the slices' calls, and whatever else would read them is refused.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stagegrad._partition.blanks import Pending
from stagegrad._partition.operations import METADATA, name_of
from stagegrad._partition.spread.slices import TANH, Recipe, autocast_dtype
from stagegrad._torch.interception import (
    is_in_unhandled_function,
    tensor_without_memory,
    without_torch_functions,
)
from stagegrad._torch.tensors import tree_leaves, version_of


class SpreadError(ValueError):
    """The output layer cannot be spread."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        last = f"{way_out}, or leave" if way_out else "Leave"
        super().__init__(f"spread_output=True cannot be used: {cause}. {last} spread_output out.")


class Logits(Pending):
    """The logits of a hidden state."""

    _layer: str  # the output layer's name
    _slices: Sequence[nn.Module]
    _width: int  # of the vocabulary
    _hidden: Tensor
    _writes: int  # that the hidden state had had
    _tokens: Tensor  # its row at each place. The vocabulary has size 1 here,
    _dim: int  # and is this dimension.
    _first_dtype: torch.dtype
    _recipe: Recipe
    _has_grad: bool
    _readers: list[str]  # shared with all that are made of these
    _has_views = _is_normalised = False

    @classmethod
    def of(cls, layer: str, slices: Sequence[nn.Module], width: int, hidden: Tensor) -> "Logits":
        """Return what the output layer would."""
        shape, device = hidden.shape[:-1], hidden.device
        cast = None if hidden.dtype == torch.float64 else autocast_dtype(device.type)
        dtype = cast or hidden.dtype
        return cls._made(
            dtype,
            _layer=layer,
            _slices=slices,
            _width=width,
            _hidden=hidden,
            _writes=_version(hidden),
            _tokens=torch.arange(shape.numel(), device=device).view(*shape, 1),
            _dim=len(shape),
            _first_dtype=dtype,
            _recipe=Recipe(cast, (), torch.promote_types(dtype, torch.float32)),
            _has_grad=torch.is_grad_enabled(),
            _readers=[],
        )

    @classmethod
    def _made(cls, dtype: torch.dtype, **state: Any) -> "Logits":
        with without_torch_functions():
            shape = list(state["_tokens"].shape)
            shape[state["_dim"]] = state["_width"]
            made = tensor_without_memory(cls, shape, dtype, state["_tokens"].device)
        vars(made).update(state)
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Logits({self._layer}, shape={tuple(self.shape)})"

    def __getitem__(self, index: Any) -> Any:
        # Not through torch, so that the cutter's modes see a mask decide a shape.
        return self._follow("getitem", index)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name in METADATA or name == "_base":
            with without_torch_functions():
                return func(*args, **kwargs)
        if args and isinstance(args[0], Logits):
            return args[0]._follow(name, *args[1:], **kwargs)
        if name in ("to", "type_as") and len(args) == 2:  # they only lend their form
            return func(args[0], args[1]._like(), **kwargs)
        _first_of(args, kwargs).refuse(name)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _first_of(args, kwargs).refuse(str(func))

    def refuse(self, reader: str) -> NoReturn:
        """Raise the error for a call that needs the values."""
        raise SpreadError(
            f"{reader.strip('_')} reads the logits of {self._layer}, which never exist whole. They "
            "may be reshaped, picked by token, cast, scaled by a number and soft-capped, and then "
            "go to one cross-entropy",
            "Compute anything else with predict()",
        )

    def _follow(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if is_in_unhandled_function():
            self.refuse("an autograd Function")
        if name == "requires_grad":
            return self._has_grad
        if name.startswith("new_"):
            return getattr(self._like(), name)(*args, **kwargs)
        name = _OPERATORS.get(name, name)
        is_in_place = name.endswith("_") and name[:-1] in _ELEMENTWISE
        handler = _HANDLERS.get(plain := name[:-1] if is_in_place else name)
        result = None if handler is None else handler(self, plain, *args, **kwargs)
        if result is None or (
            is_in_place and (self._has_views or result._has_grad != self._has_grad)
        ):
            self.refuse(name)
        if is_in_place:
            self._recipe = result._recipe
        return self if is_in_place else result

    def _like(self) -> Tensor:
        """Return a tensor of the same form, which takes no memory."""
        return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)

    def _with(self, dtype: torch.dtype | None = None, **changes: Any) -> "Logits":
        usual = {"_has_grad": self._has_grad and torch.is_grad_enabled(), "_has_views": False}
        return self._made(dtype or self.dtype, **vars(self) | usual | changes)

    def _view(self, **changes: Any) -> "Logits":
        self._has_views = True
        return self._with(_has_views=True, **changes)

    # Each of these takes an operation's name and arguments, and returns None if it cannot follow.

    def _same(self, name: str, **_: Any) -> "Logits":
        if name == "detach":
            return self._view(_has_grad=False)
        return self._with() if name == "clone" else self

    def _cast(self, name: str, *args: Any, **kwargs: Any) -> "Logits | None":
        like = getattr(torch.empty(0, dtype=self.dtype, device=self.device), name)(*args, **kwargs)
        if not isinstance(like, Tensor) or like.device != self.device:
            return None
        dtype = like.dtype
        if not dtype.is_floating_point or torch.promote_types(dtype, self._first_dtype) != dtype:
            return None  # it would round them
        recipe = self._recipe._replace(dtype=torch.promote_types(dtype, self._recipe.dtype))
        is_same = dtype == self.dtype and not kwargs.get("copy")
        return self if is_same else self._with(dtype=dtype, _recipe=recipe)

    def _elementwise(self, name: str, *args: Any, **kwargs: Any) -> "Logits | None":
        is_number = len(args) == 1 and isinstance(args[0], int | float)
        if kwargs or self._is_normalised or not (is_number or name == TANH):
            return None
        step = TANH if name == TANH else args[0] if name.startswith("mul") else 1 / args[0]
        return self._with(_recipe=self._recipe._replace(steps=(*self._recipe.steps, step)))

    def _reshaped(self, name: str, *args: Any, **kwargs: Any) -> "Logits | None":
        like = getattr(self._like(), name)(*args, **kwargs)
        sizes, stride = list(like.shape), math.prod(self.shape[self._dim + 1 :])
        for dim, size in enumerate(sizes if like.dtype == self.dtype else ()):
            if size == self._width and math.prod(sizes[dim + 1 :]) == stride:
                tokens = self._tokens.reshape(*sizes[:dim], 1, *sizes[dim + 1 :])
                return self._view(_tokens=tokens, _dim=dim)
        return None

    def _permuted(self, name: str, *args: Any, **kwargs: Any) -> "Logits":
        def permuted(tensor: Tensor) -> Tensor:
            found = getattr(tensor, name)
            return found(*args, **kwargs) if callable(found) else found  # type: ignore[no-any-return]

        marked = torch.empty([1 + (dim == self._dim) for dim in range(self._tokens.dim())])
        dim = permuted(marked).shape.index(2)
        return self._view(_tokens=permuted(self._tokens), _dim=dim)

    def _indexed(self, name: str, index: Any) -> "Logits | None":
        items = list(index) if isinstance(index, tuple) else [index]
        spare = self._tokens.dim() - sum(map(_dims_taken, items))
        gap = next((n for n, item in enumerate(items) if item is ...), len(items))
        items[gap : gap + 1] = [slice(None)] * spare
        dim = 0
        while dim <= self._dim:
            item = items.pop(0)
            dim += _dims_taken(item)
        is_whole = isinstance(item, slice) and range(self._width)[item] == range(self._width)
        if not is_whole or not all(one is None or type(one) in (int, slice) for one in items):
            return None
        tokens = self._tokens[index]
        dim = tokens.dim() - 1 - sum(type(one) is not int for one in items)
        is_kept = tokens.shape[dim] == 1
        return self._view(_tokens=tokens, _dim=dim) if is_kept else None

    def _log_softmax(
        self, name: str, dim: int | None = None, dtype: Any = None, **_: Any
    ) -> "Logits | None":
        if dim is None or dim % self._tokens.dim() != self._dim:
            return None
        cast = self._cast("to", dtype or self.dtype)
        return None if cast is None else cast._with(_is_normalised=True)

    def _cross_entropy(
        self,
        name: str,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **old: Any,
    ) -> Tensor | None:
        if self._dim != min(1, self._tokens.dim() - 1):
            return None
        if name == "nll_loss" and not self._is_normalised:
            return None
        self._check_loss(target, weight, label_smoothing, old)
        labels, smoothing = target.reshape(-1).long(), label_smoothing
        recipe = self._recipe._replace(on_label=1 - smoothing, on_all=smoothing / self._width)
        first, *others = self._slices
        with torch.set_grad_enabled(self._has_grad and torch.is_grad_enabled()):
            hidden, totals = first(self._hidden, None, recipe, labels, self._tokens)
            for one in others:
                hidden, totals = one(hidden, totals, recipe, labels)
        losses = _reduced(totals, labels, self._width, weight, ignore_index, reduction)
        losses = losses.view(target.shape) if reduction == "none" else losses
        return losses if autocast_dtype(self.device.type) else losses.to(self.dtype)

    def _check_loss(
        self, target: Tensor, weight: Tensor | None, smoothing: float, old: dict[str, Any]
    ) -> None:
        if self._readers:
            self.refuse("a second cross-entropy")
        self._readers.append("cross-entropy")
        if target.dtype not in (torch.int64, torch.uint8):
            self.refuse(f"a cross-entropy whose target is {target.dtype}, and not int64 labels,")
        if weight is not None and smoothing:
            self.refuse("a cross-entropy with both class weights and label smoothing")
        if given := [name for name, value in old.items() if value is not None]:
            self.refuse(f"a cross-entropy with {given[0]}=")
        if _version(self._hidden) != self._writes:
            raise SpreadError(f"the input of {self._layer} is written to before the loss is taken")
        wanted = (*self.shape[: self._dim], *self.shape[self._dim + 1 :])
        if target.shape != wanted:
            raise ValueError(f"Expected target size {list(wanted)}, got {list(target.shape)}")
        if weight is not None and weight.shape != (self._width,):
            raise ValueError(f"Expected {self._width} class weights, got {list(weight.shape)}")
        if not 0 <= smoothing <= 1:
            raise ValueError(f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")


def _reduced(
    totals: Tensor, labels: Tensor, width: int, weight: Tensor | None, ignored: int, reduction: str
) -> Tensor:
    """Finish with torch's loss over one class, so that a label out of range fails as it would."""
    is_counted, is_known = labels != ignored, (labels >= 0) & (labels < width)
    classes = torch.where(is_counted, torch.where(is_known, 0, labels), 1)
    scores = totals.imag - totals.real
    if weight is None:
        return F.nll_loss(scores[:, None], classes, ignore_index=1, reduction=reduction)
    weights = weight[labels.clamp(0, width - 1)].to(scores.dtype) * is_counted
    way = "sum" if reduction == "mean" else reduction
    loss = F.nll_loss((scores * weights)[:, None], classes, ignore_index=1, reduction=way)
    return loss / weights.sum() if reduction == "mean" else loss


def _first_of(args: Any, kwargs: Any) -> Logits:
    return next(one for one in tree_leaves((args, kwargs)) if isinstance(one, Logits))


def _dims_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.dim()
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def _version(tensor: Tensor) -> int:
    with without_torch_functions():  # or the question would go on the tape
        return 0 if tensor.is_inference() else version_of(tensor)


_ELEMENTWISE = ("mul", "multiply", "div", "divide", "true_divide", TANH)
_NAMES: dict[Callable[..., Any], Sequence[str]] = {
    Logits._same: ("contiguous", "clone", "detach"),
    Logits._cast: ("to", "type", "type_as", "float", "double", "half", "bfloat16"),
    Logits._elementwise: _ELEMENTWISE,
    Logits._reshaped: ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    Logits._permuted: ("transpose", "permute", "movedim", "moveaxis", "swapaxes", "t", "T", "mT"),
    Logits._indexed: ("getitem",),
    Logits._log_softmax: ("log_softmax",),
    Logits._cross_entropy: ("cross_entropy", "nll_loss"),
}
_HANDLERS = {name: handler for handler, names in _NAMES.items() for name in names}
_OPERATORS = {
    "__mul__": "mul",
    "__rmul__": "mul",
    "__imul__": "mul_",
    "__truediv__": "div",
    "__idiv__": "div_",
}
