"""Splits a batch into microbatches, and sums it up so that ranks can compare theirs."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from stagegrad._partition.trees import tensors_in

_SAMPLES = 1024  # of each tensor's values


class Batch(NamedTuple):
    """What a step is given."""

    x: Any
    target: Any
    kwargs: Mapping[str, Any]

    def split(self, count: int) -> list["Batch"]:
        """Divide each tensor whose first dimension is that of `x`. The others go to all."""
        first = next(iter(tensors_in(self.x)), None)
        if first is None or first.dim() == 0 or first.is_meta:
            raise ValueError(
                "x must be a tensor with real values, whose first dimension is the batch"
            )
        size = len(first)
        if size % count or not size:
            raise ValueError(
                f"A batch of {size} does not divide into {count} microbatches. Drop or pad the "
                "last batch, or choose another number of microbatches."
            )
        for tensor in tensors_in(self.target):
            if tensor.dim() and len(tensor) != size:
                raise ValueError(
                    f"target has shape {tuple(tensor.shape)}, and x has a batch of {size}. Give "
                    "both the batch as their first dimension."
                )
        leaves, structure = tree_flatten((self.x, self.target, dict(self.kwargs)))
        columns = [
            leaf.tensor_split(count)
            if isinstance(leaf, Tensor) and leaf.shape[:1] == (size,)
            else [leaf] * count
            for leaf in leaves
        ]
        return [Batch(*tree_unflatten(row, structure)) for row in zip(*columns, strict=True)]

    def form(self) -> str:
        """Return the batch's shapes and dtypes."""
        given = self.x, self.target, dict(sorted(self.kwargs.items()))
        return repr([(tuple(tensor.shape), tensor.dtype) for tensor in tensors_in(given)])

    def checksum(self) -> int:
        """Return a number that depends on values from all over each tensor."""
        total = 0
        for tensor in tensors_in((self.x, self.target, dict(sorted(self.kwargs.items())))):
            if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
                count = min(tensor.numel(), _SAMPLES)
                # A prime step does not keep to one column, as a round one could.
                places = torch.arange(count, device=tensor.device) * _PRIME % max(1, tensor.numel())
                sample = tensor.detach().take(places).cpu()
                total = zlib.crc32(sample.view(torch.uint8).numpy().data, total)
        return total


_PRIME = 2_147_483_647


def moved(value: Any, device: torch.device) -> Any:
    """Return the tensors on the device."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
