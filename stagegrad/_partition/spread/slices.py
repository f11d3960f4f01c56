"""One slice of the vocabulary: its logits, and their part in a cross-entropy."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_TOKENS = 1024  # that are in float32 at once
TANH = "tanh"


class Recipe(NamedTuple):
    """How the logits that a cross-entropy reads come of the output layer's."""

    autocast: torch.dtype | None  # as it was where the model called the output layer
    steps: tuple[float | str, ...]  # factors, and TANH
    dtype: torch.dtype  # to work in
    on_label: float = 1.0  # the target's probability at the label, apart from
    on_all: float = 0.0  # what label smoothing gives to every class


class Slice(nn.Linear):
    """Some rows of an output layer, from `first_index` on."""

    def __init__(self, in_features: int, rows: range) -> None:
        nn.Module.__init__(self)  # the rows are given later
        self.in_features, self.out_features, self.first_index = in_features, len(rows), rows.start
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)

    @property
    def rows(self) -> slice:
        """Its place in the whole weight."""
        return slice(self.first_index, self.first_index + self.out_features)

    def forward(  # type: ignore[override]
        self,
        hidden: Tensor,
        totals: Any,
        recipe: Recipe | None = None,
        labels: Any = None,
        tokens: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """Return the hidden state and the totals for the next slice.

        The totals are a complex number for each token: the log-sum-exp so far, and the label's
        logit. Mixed-precision wrappers cast every real input, which would round them away.
        Without a recipe they are the slices' logits. The first picks the hidden `tokens`.
        """
        if recipe is None:
            return hidden, (*totals, F.linear(hidden, self.weight, self.bias))
        if tokens is not None:
            hidden = hidden.reshape(-1, self.in_features).index_select(0, tokens.reshape(-1))
        with _autocast(hidden.device.type, recipe.autocast):
            logits = F.linear(hidden, self.weight, self.bias)
        with _autocast(hidden.device.type, None):
            log_sum, picked = _Totals.apply(logits, labels - self.first_index, recipe)  # type: ignore[no-untyped-call]
            if totals is not None:
                log_sum, picked = torch.logaddexp(totals.real, log_sum), totals.imag + picked
            return hidden, torch.complex(log_sum, picked)


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Return what autocast runs matmuls in, if it is on."""
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def _autocast(device_type: str, dtype: torch.dtype | None) -> Any:
    if autocast_dtype(device_type) == dtype:
        return contextlib.nullcontext()
    return torch.autocast(device_type, dtype, enabled=dtype is not None)


def _chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = min(_MOST_TOKENS, max(16, -(-len(tensors[0]) // 4)))
    return zip(*(tensor.split(size) for tensor in tensors), strict=True)


def _places(labels: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Return a column for each token, and whether that is its label's."""
    columns = labels.clamp(0, width - 1)
    return columns[:, None], columns == labels


class _Totals(torch.autograd.Function):
    """Each token's log-sum-exp and its label's logit. The backward overwrites the logits.

    The matmul is left outside, so that its weight's gradient waits for W as any other does.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
        columns, is_here = _places(labels, logits.shape[1])
        lowest, log_sums, picked, sums = torch.finfo(recipe.dtype).min, [], [], []
        for chunk, column in _chunks(logits, columns):
            values = chunk.to(recipe.dtype, copy=True)
            for step in recipe.steps:
                values = values.tanh_() if isinstance(step, str) else values.mul_(step)
            picked.append(values.gather(1, column)[:, 0])
            if recipe.on_all:
                sums.append(values.sum(1))
            # A bias of -inf may rule out a whole slice.
            top = values.amax(1).clamp_(min=lowest)
            log_sums.append(values.sub_(top[:, None]).exp_().sum(1).log_().add_(top))
            del values  # before the next is made
        log_sum = torch.cat(log_sums).clamp_(min=lowest)
        found = torch.where(is_here, torch.cat(picked) * recipe.on_label, 0)
        ctx.save_for_backward(logits, labels, log_sum)
        ctx.recipe = recipe
        return log_sum, found + torch.cat(sums) * recipe.on_all if sums else found

    @staticmethod
    def backward(ctx: Any, of_log_sum: Tensor, of_picked: Tensor) -> tuple[Tensor, None, None]:
        saved, labels, log_sum = ctx.saved_tensors
        logits, recipe = saved.detach(), ctx.recipe
        columns, is_here = _places(labels, logits.shape[1])
        factor = 1.0
        for step in recipe.steps:
            factor *= 1.0 if isinstance(step, str) else step
        at_label = torch.where(is_here, of_picked * (factor * recipe.on_label), 0)
        vectors = log_sum, of_log_sum * factor, at_label, of_picked * (factor * recipe.on_all)
        for chunk, column, shift, scale, own, common in _chunks(
            logits, columns, *(vector[:, None] for vector in vectors)
        ):
            values, slopes = chunk.to(recipe.dtype), []
            for step in recipe.steps:
                if isinstance(step, str):
                    slopes.append(values.tanh_().square().neg_().add_(1))
                else:
                    values.mul_(step)
            values.sub_(shift).exp_().mul_(scale).scatter_add_(1, column, own)
            if recipe.on_all:
                values.add_(common)
            while slopes:
                values.mul_(slopes.pop())
            chunk.copy_(values)
            del values
        return logits, None, None
