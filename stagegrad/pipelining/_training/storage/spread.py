"""The uncut model's state, of which each rank has a part."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from stagegrad.pipelining._training.storage.grid import Grid
from stagegrad.pipelining._training.storage.names import plain


class SpreadState:
    """Making one is a collective.

    Attributes:
        grid: The ranks.
        names: For each name in the uncut model's state dict, all the names of that tensor.
        own: This rank's values, each under all of its names.
        owner: For each name, the first rank of the pipeline that has it.
        outline: The uncut model's state dict, with its tensors on the meta device.
    """

    def __init__(self, grid: Grid, names: dict[str, list[str]], state: Mapping[str, Any]) -> None:
        self.grid, self.names = grid, names
        self.own: dict[str, Any] = {}
        for name, value in state.items():
            for synonym in names.get(plain(name), ()):
                self.own.setdefault(synonym, value)
        parts = grid.peers.gather({name: _outlined(value) for name, value in self.own.items()})
        self.owner = {name: rank for rank, part in [*enumerate(parts)][::-1] for name in part}
        self.outline = {name: parts[self.owner[name]][name] for name in names}

    def collect(self, wanted: Iterable[tuple[str, int]], copy: bool = False) -> dict[str, Any]:
        """Bring each named tensor, whole, to the CPU of that rank of the first replica.

        A collective, with the same `wanted` on every rank. Without `copy`, a tensor that is in
        place already is not copied.
        """
        peers, found = self.grid.peers, {}
        for name, receiver in wanted:
            value, owner = self.outline[name], self.owner[name]
            is_tensor = isinstance(value, Tensor)
            if is_tensor and peers.rank == owner:
                value = self.own[name].detach()
                if isinstance(value, DTensor):
                    value = cast(DTensor, value.to(value.device_mesh.device_type)).full_tensor()
            if self.grid.replica or peers.rank not in (owner, receiver):
                continue
            if is_tensor and owner != receiver:
                value = self._pass_on(value, owner, receiver)
            if peers.rank == receiver:
                found[name] = value.to("cpu", copy=copy) if is_tensor else value
        return found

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


def _outlined(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value


def laid_out_as(own: Any, value: Any) -> Any:
    """Return a whole tensor sharded as `own` is, if it is. Nothing is sent."""
    if isinstance(own, DTensor) and isinstance(value, Tensor) and not isinstance(value, DTensor):
        return distribute_tensor(
            value.detach(), own.device_mesh, own.placements, src_data_rank=None
        )
    return value
