"""The form of a tensor that passes between stages, and its layout on the way.

Note [What is sent is raw memory]

NCCL copies a tensor's memory whatever its strides, and gloo fills a buffer that is too large
without a word. So a transposed gradient that lands in a contiguous buffer is scrambled, and a
short sequence ends in the previous step's values. Each message is therefore a contiguous
tensor, with its dimensions in an order that both ends know, and its sender checks its size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = tuple[int, ...] | None  # dimensions, outermost first; None is contiguous


class Form(NamedTuple):
    """What both ends know of a tensor. For a DTensor, `shape` is that of the local part."""

    shape: Shape
    dtype: torch.dtype
    order: Order  # in the module
    sent_order: Order
    global_shape: Shape = ()
    placements: tuple[Any, ...] = ()

    @classmethod
    def declared(cls, meta: Any, *, is_agreed: bool) -> "Form":
        """Read torch's record of a tensor. The other end has the same strides if `is_agreed`."""
        if isinstance(meta, Tensor):  # torch 2.11, whose buffers are all contiguous
            return cls(tuple(meta.shape), meta.dtype, None, None)
        order = order_of(meta.shape, meta.stride)
        return cls(
            tuple(meta.shape),
            meta.dtype,
            order,
            order if is_agreed else None,
            tuple(getattr(meta, "global_shape", ())),
            tuple(getattr(meta, "placements", ())),
        )

    @property
    def sizes(self) -> Shape:
        """The numbers that may change under `dynamic_shapes`."""
        return self.shape + self.global_shape

    def resized(self, sizes: Sequence[int]) -> "Form":
        """Return this form with other `sizes`."""
        if sizes == self.sizes:
            return self
        dimensions = len(self.shape)
        return self._replace(
            shape=tuple(sizes[:dimensions]), global_shape=tuple(sizes[dimensions:])
        )

    def buffer(self, device: torch.device) -> Tensor:
        """Return a tensor to receive into."""
        if self.sent_order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, self.sent_order, dtype=self.dtype, device=device)

    def message(self, tensor: Tensor) -> Tensor:
        """Return what the transport is given for a tensor. For a `buffer`, that is a view."""
        if tensor.requires_grad:
            tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            tensor = tensor.to_local()
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        if self.sent_order is not None:
            tensor = tensor.permute(self.sent_order)
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        return tensor.contiguous()

    def for_module(self, received: Tensor) -> Tensor:
        """Give a tensor that has arrived the layout that was declared for it."""
        if self.order is None or self.order == self.sent_order:
            return received
        return self._replace(sent_order=self.order).buffer(received.device).copy_(received)


def sizes_of(tensor: Tensor) -> Shape:
    """Return what `Form.sizes` would be for this tensor."""
    if isinstance(tensor, DTensor):
        return (*tensor._local_tensor.shape, *tensor.shape)
    return tuple(tensor.shape)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """Return the order of a dense layout's dimensions. Gaps and overlaps are not kept."""
    order = tuple(sorted(range(len(shape)), key=lambda dimension: -strides[dimension]))

    def is_laid_out(candidate: Order) -> bool:
        triples = zip(shape, strides, strides_for(shape, candidate), strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in triples)

    return order if is_laid_out(order) and not is_laid_out(None) else None


def strides_for(shape: Sequence[int], order: Order) -> Shape:
    """Return the strides of a dense tensor."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order or range(len(shape))):
        strides[dimension] = step
        step *= max(shape[dimension], 1)
    return tuple(strides)
