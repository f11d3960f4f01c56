"""The uncut model's state, of which each rank has a part."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from stagegrad.pipelining._training.storage.grid import Grid
from stagegrad.pipelining._training.storage.names import plain
from stagegrad.pipelining._training.storage.rows import Rows


class UncutState:
    """Making one is a collective.

    Attributes:
        grid: The ranks.
        names: For each name in the uncut model's state dict, all the names of that tensor.
        own: This rank's values, each under all of its names.
        owner: For each name, the first rank of the pipeline that has it, or else its first rows.
        outline: The uncut model's state dict, with its tensors on the meta device.
    """

    def __init__(self, grid: Grid, names: dict[str, list[str]], state: Mapping[str, Any]) -> None:
        self.grid, self.names = grid, names
        self.own: dict[str, Any] = {}
        for name, value in state.items():
            for synonym in names.get(plain(name), ()):
                self.own.setdefault(synonym, value)
        parts = grid.peers.gather({name: _outlined(value) for name, value in self.own.items()})
        self.outline: dict[str, Any] = {}
        self._sources: dict[str, list[_Source]] = {}
        for name in names:
            found = [(rank, *part[name]) for rank, part in enumerate(parts) if name in part]
            wholes = [_Source(None, rank, whole) for rank, whole, rows in found if rows is None]
            self.outline[name] = found[0][1]
            self._sources[name] = wholes[:1] or sorted(
                _Source(start, rank, part)
                for rank, _, rows in found
                for start, part in rows.items()
            )
        self.owner = {name: sources[0].rank for name, sources in self._sources.items()}

    def is_owner(self, name: str) -> bool:
        """Whether this rank has a value, or rows of it, that is not a copy of another's."""
        return any(source.rank == self.grid.peers.rank for source in self._sources[name])

    def collect(self, wanted: Iterable[tuple[str, int]], copy: bool = False) -> dict[str, Any]:
        """Bring each named tensor, whole, to the CPU of that rank of the first replica.

        A collective, with the same `wanted` on every rank. Without `copy`, a tensor that is in
        place already is not copied.
        """
        found = {}
        for name, receiver in wanted:
            parts = [self._brought(name, source, receiver, copy) for source in self._sources[name]]
            if self.grid.peers.rank == receiver and not self.grid.replica:
                found[name] = parts[0] if len(parts) == 1 else torch.cat(parts)
        return found

    def _brought(self, name: str, source: "_Source", receiver: int, copy: bool) -> Any:
        (start, owner, value), peers = source, self.grid.peers
        if not isinstance(value, Tensor):
            return value
        if peers.rank == owner:
            value = (self.own[name] if start is None else self.own[name].parts[start]).detach()
            if isinstance(value, DTensor):
                value = cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor()
        if self.grid.replica or peers.rank not in (owner, receiver):
            return None
        if owner != receiver:
            value = self._pass_on(value, owner, receiver)
        return value.to("cpu", copy=copy) if peers.rank == receiver else None

    def _pass_on(self, value: Tensor, owner: int, receiver: int) -> Tensor:
        peers = self.grid.peers
        if peers.rank == owner:
            value = value.to(peers.device).contiguous()
        else:
            value = torch.empty_like(value, device=peers.device)
        with peers.exchanging():
            is_owner = peers.rank == owner
            for work in peers.send(value, receiver) if is_owner else peers.receive(value, owner):
                work.wait()
        return value


class _Source(NamedTuple):
    """Where a value is, or some of its rows."""

    start: int | None
    rank: int
    outline: Any


def _outlined(value: Any) -> tuple[Any, Any]:
    """Return a value on the meta device, and its parts there if it is only some rows."""

    def meta(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    rows = {k: meta(one) for k, one in value.parts.items()} if isinstance(value, Rows) else None
    return meta(value) if isinstance(value, Tensor) else value, rows


def laid_out_as(own: Any, value: Any) -> Any:
    """Return a whole tensor sharded as `own` is, if it is. Nothing is sent."""
    if isinstance(own, DTensor) and isinstance(value, Tensor) and not isinstance(value, DTensor):
        return distribute_tensor(
            value.detach(), own.device_mesh, own.placements, src_data_rank=None
        )
    return value
