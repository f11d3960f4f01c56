"""A tensor's version, its base, and the memory that it lies in.

Each of these can go with the first torch that makes its name public. None has, through 2.16.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from stagegrad._torch.subclasses import inner_tensors

__all__ = [
    "base_of",
    "buffer_table",
    "dense_parts",
    "storage_id",
    "swap_values",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
    "version_of",
]


def version_of(tensor: Tensor) -> int:
    """Return how often a tensor has been written to. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def storage_id(storage: torch.UntypedStorage) -> int:
    """Return a number that no other live storage has, even on the meta device."""
    return int(storage._cdata)


def swap_values(first: Tensor, second: Tensor) -> None:
    """Exchange what two tensors are. `torch.utils.swap_tensors` refuses weak references."""
    torch._C._swap_tensor_impl(first, second)


def buffer_table(module: Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own buffers."""
    return module._buffers


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the strided tensors that hold the memory of any kind of tensor."""
    for inner in inner_tensors(tensor):
        if inner.layout == torch.strided:
            yield inner
        elif inner.layout == torch.sparse_coo:
            yield from (inner._indices(), inner._values())
        elif inner.layout in (torch.sparse_csr, torch.sparse_bsr):
            yield from (inner.crow_indices(), inner.col_indices(), inner.detach().values())
        elif inner.layout in (torch.sparse_csc, torch.sparse_bsc):
            yield from (inner.ccol_indices(), inner.row_indices(), inner.detach().values())
