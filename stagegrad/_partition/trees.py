"""The tensors in nested tuples, lists and dicts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stagegrad._torch.subclasses import inner_tensors
from stagegrad._torch.tensors import tree_leaves, tree_map_only


def tensors_in(tree: object) -> list[Tensor]:
    """Return the tensors in a tensor, or in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def size_of(tree: object) -> int:
    """Return the bytes that the tensors would take if they were dense."""
    parts = (part for tensor in tensors_in(tree) for part in inner_tensors(tensor))
    return sum(part.numel() * part.element_size() for part in parts)


def are_identical(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    """Whether the tensors have the same shapes, dtypes and values, with NaN equal to itself."""
    try:
        torch.testing.assert_close(these, those, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError, RuntimeError):  # the last two if they cannot be compared
        return False
    return True


def detached(tree: Any, device: torch.device) -> Any:
    """Return the tensors as leaves on the device, which need a gradient if they did."""

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, leaf, tree)
