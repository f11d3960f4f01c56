"""Ties of which one end is spread: slices that are copies of some rows of a whole weight."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from stagegrad.pipelining._runtime.peers import Number, Peers
from stagegrad.pipelining._training.ties import Tie, Ties, dense_gradient, figure_of, is_stale


class Copy(NamedTuple):
    """One slice."""

    rows: slice
    rank: int
    weight: Tensor | None  # on that rank


class SpreadTie(NamedTuple):
    """A whole weight and its slices, as each rank knows them."""

    name: str
    rank: int  # the first that has it whole
    whole: Tensor | None  # on a rank that has it. Its optimizer does not see the slices.
    copies: list[Copy]


class SliceTies(Ties):
    """The slices' gradients are added to the whole weight's, and each gets its rows of the sum."""

    def __init__(self, ties: list[Tie], spread: list[SpreadTie], peers: Peers) -> None:
        self._spread, self._count = spread, sum(len(tie.copies) for tie in spread)
        tensors = [one for tie in spread for one in (tie.whole, *(c.weight for c in tie.copies))]
        # Shards of the whole are not shards of its slices, so no checksums could be compared.
        self._is_sharded = any(peers.gather(any(isinstance(one, DTensor) for one in tensors)))
        super().__init__(ties, peers)

    def elsewhere(self) -> Iterator[Tensor]:
        """Yield the weights that another rank counts as its own."""
        yield from super().elsewhere()
        for tie in self._spread:
            if tie.whole is None:
                yield from (copy.weight for copy in tie.copies if copy.weight is not None)

    @torch.no_grad()
    def synchronize(self) -> None:
        """Make every copy equal to the first rank's. A collective."""
        super().synchronize()
        for tie in self._spread:
            self._hand_out(tie, tie.copies, is_gradient=False)

    @torch.inference_mode(False)
    @torch.no_grad()
    def figures(self) -> list[Number]:
        """Return the other ties' figures, and then one for each slice."""
        found = super().figures()
        for tie in self._spread:
            for copy in tie.copies:
                if tie.whole is not None and copy.weight is not None:
                    copy.weight.requires_grad_(tie.whole.requires_grad).grad = None
                if self._peers.rank != tie.rank:
                    found.append(figure_of(copy.weight))
                else:
                    found.append(figure_of(tie.whole, slice(0) if self._is_sharded else copy.rows))
        return found

    @torch.inference_mode(False)
    @torch.no_grad()
    def before_step(self, figures: Sequence[Sequence[float]], trains: bool) -> None:
        """Undo what optimizers did differently, and leave earlier gradients on one copy only."""
        super().before_step([row[: -self._count] for row in figures], trains)
        columns = zip(*(row[-self._count :] for row in figures), strict=True)
        for tie in self._spread:
            stale = [
                copy
                for copy in tie.copies
                if is_stale(tie.name, next(columns), self._is_sharded) or copy.rank == tie.rank
            ]
            self._hand_out(tie, stale, is_gradient=False)

    @torch.no_grad()
    def after_step(self) -> None:
        """Add up the copies' gradients on the first rank, so that all get the same bits."""
        trained = [tie for tie in self._spread if _is_trained(tie)]
        for tie in trained:
            self._add_up(tie)
        super().after_step()
        for tie in trained:
            self._hand_out(tie, tie.copies, is_gradient=True)

    def _add_up(self, tie: SpreadTie) -> None:
        total = None
        if tie.whole is not None and self._peers.rank == tie.rank:
            tie.whole.grad = dense_gradient(tie.whole)
            total = self._whole(tie.whole.grad)
        for rows, rank, weight in tie.copies:
            if weight is not None:
                weight.grad = dense_gradient(weight)
                if total is None:
                    self._send(self._whole(weight.grad), tie.rank)
                else:
                    total[rows] += self._whole(weight.grad)
            elif total is not None:
                total[rows] += self._receive(torch.empty_like(total[rows]), rank)
        if tie.whole is not None and tie.whole.grad is not None and total is not None:
            self._fill(tie.whole.grad, total)

    def _hand_out(self, tie: SpreadTie, copies: list[Copy], is_gradient: bool) -> None:
        """Give slices their rows of the whole weight, or of its gradient."""
        source = None
        if copies and tie.whole is not None and self._peers.rank == tie.rank:
            source = self._whole(dense_gradient(tie.whole) if is_gradient else tie.whole)
        for rows, rank, weight in copies:
            if weight is None:
                if source is not None:
                    self._send(source[rows], rank)
                continue
            own = dense_gradient(weight) if is_gradient else weight
            if source is None:
                room = torch.empty(own.shape, dtype=own.dtype, device=self._peers.device)
                self._fill(own, self._receive(room, tie.rank))
            elif not is_gradient:
                self._fill(own, source[rows])
            if is_gradient and tie.whole is not None:
                weight.grad = None


def _is_trained(tie: SpreadTie) -> bool:
    weights = tie.whole, *(copy.weight for copy in tie.copies)
    return any(weight is not None and weight.requires_grad for weight in weights)
