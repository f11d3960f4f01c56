"""All ranks' gradients as one model's: their norm, and whether they are finite."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagegrad.pipelining._runtime.forms import local_part
from stagegrad.pipelining._runtime.peers import Number, Peers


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
    norms = [torch.zeros((), dtype=torch.float64, device=peers.device)]
    for group in groups.values():
        gradients = [w.grad for w in group if w.grad is not None and w not in uncounted]
        norm = torch.nn.utils.get_total_norm(gradients, order).to(peers.device)  # if offloaded
        norms.append((norm.full_tensor() if isinstance(norm, DTensor) else norm).to(norms[0]))
    is_double = any(weight.dtype == torch.float64 for group in groups.values() for weight in group)
    own = torch.linalg.vector_norm(torch.stack(norms), order)
    each, doubles = zip(*peers.table([own, is_double]), strict=True)
    found = torch.linalg.vector_norm(torch.tensor(each, dtype=torch.float64, device="cpu"), order)
    dtype = torch.float64 if any(doubles) else torch.float32
    total = torch.full((), float(found), dtype=torch.float64, device=peers.device).to(dtype)
    for group in groups.values():
        torch.nn.utils.clip_grads_with_norm_(group, most, total)
    return total


@torch.no_grad()
def overflow_of(weights: Iterable[Tensor]) -> Number:
    """Return a number that is finite only if all the gradients are, without waiting for it."""
    parts = [local_part(weight.grad) for weight in weights if weight.grad is not None]
    if not parts:
        return 0.0
    # A sum of float16 could overflow where no element has.
    sums = [one.sum(dtype=torch.float32 if one.dtype == torch.float16 else None) for one in parts]
    return torch.stack([one.to(sums[0].device) for one in sums]).sum().abs()


@torch.no_grad()
def spread_overflow(weights: Iterable[Tensor]) -> None:
    """Make this rank's gradients show another rank's overflow, so that a scaler skips here too."""
    for weight in weights:
        if weight.grad is not None:
            weight.grad.mul_(torch.nan)
