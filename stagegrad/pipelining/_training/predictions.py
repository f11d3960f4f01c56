"""Joins the microbatches' outputs, and gives them to every rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagegrad._torch.tensors import tree_flatten, tree_map_only, tree_unflatten
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._training.batches import Microbatches


def plain(tensor: Tensor) -> Tensor:
    """Return a plain tensor, apart from its graph and from any larger one that it is a view of."""
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    is_view = whole.untyped_storage().nbytes() > whole.nbytes
    return whole.detach().clone() if is_view else whole.detach()


def kept(output: Any) -> Any:
    """Return an output in plain tensors."""
    return tree_map_only(Tensor, plain, output)


def shared(outputs: Sequence[Any], owner: int, peers: Peers) -> Any:
    """Return the `owner` rank's outputs, joined. A collective."""
    joined = outline = None
    with peers.together():
        if peers.rank == owner:
            joined = _joined(outputs)
            outline = tree_map_only(
                Tensor, lambda one: torch.empty_like(one, device="meta"), joined
            )

    def sent(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=peers.device)
        return peers.broadcast(tensor.to(peers.device).contiguous(), owner)

    outline = peers.gather(outline)[owner]
    is_joined, parts = tree_map_only(Tensor, sent, joined if peers.rank == owner else outline)
    return parts if is_joined else Microbatches(parts)


def _joined(outputs: Sequence[Any]) -> tuple[bool, Any]:
    """Return whether the outputs could be joined, and the result or else the outputs."""
    flat, structures = zip(*map(tree_flatten, outputs), strict=True)
    if any(structure != structures[0] for structure in structures):
        return False, list(outputs)
    leaves = []
    for column in zip(*flat, strict=True):
        if not all(isinstance(one, Tensor) for one in column):
            is_constant = all(not isinstance(one, Tensor) and one == column[0] for one in column)
            leaves.append(column[0] if is_constant else list(column))
        elif len({one.shape[1:] for one in column}) > 1:
            return False, list(outputs)
        else:
            leaves.append(torch.cat(torch.atleast_1d(list(column))))
    return True, tree_unflatten(leaves, structures[0])
