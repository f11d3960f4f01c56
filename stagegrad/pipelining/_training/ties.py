"""Weights that several stages use, and that are not one tensor there."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagegrad.pipelining._runtime.peers import Peers


class Tie(NamedTuple):
    """One such weight, on a rank that has it."""

    ranks: list[int]  # that have it, in order
    weight: Tensor  # the one that the optimizer sees
    shadows: list[Tensor]  # of this rank's other stages, since a wrapper wants a weight to itself


class Ties:
    """Keeps the copies equal, and gives each rank's the whole gradient."""

    def __init__(self, ties: list[Tie], peers: Peers) -> None:
        self._ties, self._peers = ties, peers
        with torch.no_grad():
            for tie in ties:  # the ranks may have drawn other values
                self._share(tie, local_part(tie.weight))

    def elsewhere(self) -> Iterator[Tensor]:
        """Yield the weights that another rank counts as its own."""
        return (tie.weight for tie in self._ties if tie.ranks[0] != self._peers.rank)

    @torch.no_grad()
    def before_step(self, trains: bool) -> None:
        """Refresh the shadows, and leave earlier steps' gradient on one copy only."""
        for tie in self._ties:
            for shadow in tie.shadows:
                shadow.copy_(tie.weight).requires_grad_(tie.weight.requires_grad)
                shadow.grad = None
        for weight in self.elsewhere() if trains else ():
            if weight.requires_grad and weight.grad is not None:
                weight.grad.zero_()

    @torch.no_grad()
    def after_step(self) -> None:
        """Add up the copies' gradients on the first rank, so that all get the same bits."""
        for tie in self._ties:
            if not tie.weight.requires_grad:
                continue
            if tie.weight.grad is None:
                tie.weight.grad = torch.zeros_like(tie.weight)
            elif tie.weight.grad.is_sparse:
                tie.weight.grad = tie.weight.grad.to_dense()
            total = local_part(tie.weight.grad)
            for shadow in tie.shadows:
                if shadow.grad is not None:
                    total += local_part(shadow.grad)
                shadow.grad = None
            if self._peers.rank == tie.ranks[0]:
                for rank in tie.ranks[1:]:
                    total += self._receive(torch.empty_like(total), rank)
            else:
                self._send(total, tie.ranks[0])
            self._share(tie, total)

    def _share(self, tie: Tie, tensor: Tensor) -> None:
        if self._peers.rank == tie.ranks[0]:
            for rank in tie.ranks[1:]:
                self._send(tensor, rank)
        else:
            tensor.copy_(self._receive(tensor, tie.ranks[0]))

    def _send(self, tensor: Tensor, rank: int) -> None:
        if tensor.numel():  # a shard may be empty
            dist.send(tensor.contiguous(), group=self._peers.group, group_dst=rank)

    def _receive(self, room: Tensor, rank: int) -> Tensor:
        buffer = room.contiguous()
        if buffer.numel():
            dist.recv(buffer, group=self._peers.group, group_src=rank)
        return buffer


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, or else the tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
