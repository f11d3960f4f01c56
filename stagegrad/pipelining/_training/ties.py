"""Weights that several stages use, and that are not one tensor there."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from stagegrad.pipelining._runtime.forms import local_part, mesh_name
from stagegrad.pipelining._runtime.peers import Number, Peers


class Tie(NamedTuple):
    """One such weight, on a rank that has it."""

    name: str
    ranks: list[int]  # that have it, in order
    weight: Tensor  # the one that the optimizer sees
    shadows: list[Tensor]  # of this rank's other stages, since a wrapper wants a weight to itself


class Ties:
    """Keeps the copies equal to the first rank's, and gives each rank's the whole gradient."""

    def __init__(self, ties: list[Tie], peers: Peers) -> None:
        self._ties, self._peers = {tie.name: tie for tie in ties}, peers
        own = {tie.name: {_layout(one) for one in (tie.weight, *tie.shadows)} for tie in ties}
        layouts: dict[str, set[Any]] = {}
        for found in peers.gather(own):
            for name, kinds in found.items():
                layouts.setdefault(name, set()).update(kinds)
        self._names = sorted(layouts)
        # Copies that are sharded in different ways are exchanged whole.
        self._unalike = {name for name, kinds in layouts.items() if len(kinds) > 1}
        self.synchronize()  # the ranks may have drawn other values

    def elsewhere(self) -> Iterator[Tensor]:
        """Yield the weights that another rank counts as its own."""
        return (tie.weight for tie in self._own() if tie.ranks[0] != self._peers.rank)

    def synchronize(self) -> None:
        """Make every copy equal to the first rank's. A collective."""
        self._synchronize(self._names)

    @torch.inference_mode(False)  # a DTensor's shard cannot be taken in it
    @torch.no_grad()
    def figures(self) -> list[Number]:
        """Return what the ranks compare before a step: a checksum of each copy that is trained."""
        weights = (self._ties[name].weight if name in self._ties else None for name in self._names)
        return list(map(figure_of, weights))

    @torch.inference_mode(False)
    @torch.no_grad()
    def before_step(self, figures: Sequence[Sequence[float]], trains: bool) -> None:
        """Undo what optimizers did differently, and leave earlier gradients on one copy only."""
        columns = zip(self._names, zip(*figures, strict=True), strict=True)
        self._synchronize([k for k, column in columns if is_stale(k, column, k in self._unalike)])
        for tie in self._own():
            for shadow in tie.shadows:
                self._assign(tie, shadow, self._values(tie, tie.weight))
                shadow.requires_grad_(tie.weight.requires_grad).grad = None
        for weight in self.elsewhere() if trains else ():
            if weight.requires_grad and weight.grad is not None:
                weight.grad.zero_()

    @torch.no_grad()
    def after_step(self) -> None:
        """Add up the copies' gradients on the first rank, so that all get the same bits."""
        for tie in self._own():
            if not tie.weight.requires_grad:
                continue
            tie.weight.grad = gradient = dense_gradient(tie.weight)
            total = self._values(tie, gradient)
            for shadow in tie.shadows:
                if shadow.grad is not None:
                    total += self._values(tie, dense_gradient(shadow))
                shadow.grad = None
            if self._peers.rank == tie.ranks[0]:
                for rank in tie.ranks[1:]:
                    total += self._receive(torch.empty_like(total), rank)
            else:
                self._send(total, tie.ranks[0])
            self._assign(tie, gradient, self._shared(tie, total))

    def _own(self) -> list[Tie]:
        return [self._ties[name] for name in self._names if name in self._ties]

    @torch.no_grad()
    def _synchronize(self, names: Sequence[str]) -> None:
        for tie in self._own():
            if tie.name in names and len(tie.ranks) > 1:
                self._assign(tie, tie.weight, self._shared(tie, self._values(tie, tie.weight)))

    def _values(self, tie: Tie, tensor: Tensor) -> Tensor:
        return self._whole(tensor) if tie.name in self._unalike else local_part(tensor)

    def _assign(self, tie: Tie, tensor: Tensor, values: Tensor) -> None:
        self._fill(tensor if tie.name in self._unalike else local_part(tensor), values)

    def _whole(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return tensor.to(self._peers.device).full_tensor()  # type: ignore[attr-defined,no-any-return]
        return tensor

    def _fill(self, tensor: Tensor, values: Tensor) -> None:
        if isinstance(tensor, DTensor):
            layout = tensor.device_mesh, tensor.placements
            values = distribute_tensor(values, *layout, src_data_rank=None).to_local()
        part = local_part(tensor)
        if (part.device, part.data_ptr()) != (values.device, values.data_ptr()):
            part.copy_(values)

    def _shared(self, tie: Tie, values: Tensor) -> Tensor:
        if self._peers.rank != tie.ranks[0]:
            return self._receive(values, tie.ranks[0])
        for rank in tie.ranks[1:]:
            self._send(values, rank)
        return values

    def _send(self, tensor: Tensor, rank: int) -> None:
        with self._peers.exchanging():
            for work in self._peers.send(tensor.to(self._peers.device).contiguous(), rank):
                work.wait()

    def _receive(self, room: Tensor, rank: int) -> Tensor:
        buffer = room.to(self._peers.device).contiguous()
        with self._peers.exchanging():
            for work in self._peers.receive(buffer, rank):
                work.wait()
        return buffer.to(room.device)


_ABSENT, _FROZEN = 0.25, 0.5  # no checksum is either


def figure_of(weight: Tensor | None, rows: slice | None = None) -> Number:
    """Return what a rank tells the others of its copy of a weight, or of some rows of that."""
    if weight is None or not weight.requires_grad:
        return _ABSENT if weight is None else _FROZEN
    return _checksum(weight if rows is None else local_part(weight)[rows])


def is_stale(name: str, figures: Sequence[float], is_unalike: bool) -> bool:
    """Whether the copies of a weight may differ, by the ranks' figures."""
    found = set(figures) - {_ABSENT}
    if _FROZEN in found and len(found) > 1:
        raise ValueError(
            f"{name} is one weight on several ranks, and only some of them have frozen it. "
            "Set its requires_grad alike on every rank."
        )
    return len(found) > 1 or (is_unalike and _FROZEN not in found)


def _layout(weight: Tensor) -> object:
    if not isinstance(weight, DTensor):
        return weight.dtype
    return weight.dtype, repr(weight.placements), mesh_name(weight.device_mesh)


def _checksum(weight: Tensor) -> Tensor:
    data = local_part(weight.detach()).reshape(-1).view(torch.uint8)
    is_words = len(data) % 4 == 0 and data.storage_offset() % 4 == 0
    return (data.view(torch.int32) if is_words else data).sum(dtype=torch.int32)


def dense_gradient(weight: Tensor) -> Tensor:
    """Return a weight's gradient, laid out and placed as the weight is."""
    if (gradient := weight.grad) is None:
        return torch.zeros_like(weight, dtype=weight.grad_dtype)
    if isinstance(gradient, DTensor) and gradient.placements != weight.placements:  # type: ignore[attr-defined]
        return gradient.redistribute(placements=weight.placements)  # type: ignore[attr-defined]
    return gradient.to_dense() if gradient.is_sparse else gradient
