"""The ranks that load or save together: those of a pipeline, and of its replicas."""

import contextlib
from collections.abc import Iterable
from typing import TypeVar

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from stagegrad.pipelining._runtime.peers import Failure, Peers, raising_together

T = TypeVar("T")


class Grid:
    """Making one is a collective, and so is each method.

    No process group has just these ranks, and making one would need every rank of the job. So a
    value travels along the pipeline's group, and along those that the stages' wrappers use.

    Attributes:
        peers: The ranks of this replica's pipeline.
        replica: Which of the replicas this is.
        replicas: How many there are.
        is_leader: Whether this is the first rank of the first replica.
    """

    def __init__(self, peers: Peers, stages: Iterable[nn.Module]) -> None:
        self.peers = peers
        self._across = [Peers(group, peers.device) for group in _groups_of(stages)]
        first = peers.gather(dist.get_rank() if dist.is_initialized() else 0)[0]
        self._place = first, peers.rank
        places = sorted(self._exchange(None))
        self.replica, self.replicas = (
            places.index(self._place) // peers.size,
            len(places) // peers.size,
        )
        self.is_leader = self._place == places[0]

    def gather(self, value: T) -> list[T]:
        """Return each rank's value, replica after replica."""
        found = self._exchange(value)
        return [found[place] for place in sorted(found)]

    def _exchange(self, value: T) -> dict[tuple[int, int], T]:
        found = {self._place: value}
        for peers in (self.peers, *self._across):
            found = {place: one for part in peers.gather(found) for place, one in part.items()}
        # A stage without trained weights may have no wrapper, and hears of replicas from another.
        counts = self.peers.gather(len(found))
        if min(counts) < max(counts):
            source = counts.index(max(counts))
            found = self.peers.gather(found if self.peers.rank == source else {})[source]
        return found

    def together(self) -> contextlib.AbstractContextManager[None]:
        """As `Peers.together`, for all the replicas."""
        return raising_together(self._agree)

    def _agree(self, error: Exception | None) -> None:
        rank = dist.get_rank() if dist.is_initialized() else 0
        own = None if error is None else Failure(0, rank, type(error).__name__, str(error))
        failures = self.gather(own)
        if error is not None:
            raise error
        for failure in filter(None, failures):
            raise failure.error()


def _groups_of(stages: Iterable[nn.Module]) -> list[dist.ProcessGroup]:
    groups, meshes = [], []
    for stage in stages:
        wrappers = (part for part in stage.modules() if isinstance(part, DistributedDataParallel))
        groups += [wrapper.process_group for wrapper in wrappers]
        meshes += [one.device_mesh for one in stage.parameters() if isinstance(one, DTensor)]
    groups += [group for mesh in dict.fromkeys(meshes) for group in mesh.get_all_groups()]
    return list(dict.fromkeys(groups))
