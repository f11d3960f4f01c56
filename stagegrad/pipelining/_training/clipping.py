"""Clips gradients by the norm of all ranks' together."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagegrad.pipelining._runtime.peers import Peers


@torch.no_grad()
def clip(
    weights: Iterable[Tensor], uncounted: set[Tensor], most: float, order: float, peers: Peers
) -> Tensor:
    """Scale the gradients as `torch.nn.utils.clip_grad_norm_` does, and return their norm."""
    # torch's functions take the tensors of one mesh at a time.
    groups: dict[object, list[Tensor]] = {}
    for weight in weights:
        if weight.grad is not None:
            groups.setdefault(getattr(weight.grad, "device_mesh", None), []).append(weight)
    norms = [0.0]
    for group in groups.values():
        gradients = [w.grad for w in group if w.grad is not None and w not in uncounted]
        norm = torch.nn.utils.get_total_norm(gradients, order)
        norms.append(float(norm.full_tensor() if isinstance(norm, DTensor) else norm))
    is_double = any(weight.dtype == torch.float64 for group in groups.values() for weight in group)
    own, doubles = zip(*peers.table([_norm(norms, order), is_double]), strict=True)
    dtype = torch.float64 if any(doubles) else torch.float32
    total = torch.tensor(_norm(own, order), dtype=dtype, device=peers.device)
    for group in groups.values():
        torch.nn.utils.clip_grads_with_norm_(group, most, total)
    return total


def _norm(norms: Iterable[float], order: float) -> float:
    return float(torch.linalg.vector_norm(torch.tensor([*norms], dtype=torch.float64), order))
