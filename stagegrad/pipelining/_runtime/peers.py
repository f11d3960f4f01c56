"""The few things that the ranks of a group agree on. A lone process needs no group."""

import builtins
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Failure(NamedTuple):
    """An error, as it is told to the other ranks."""

    turn: int  # a failure may cause those with later turns
    rank: int
    kind: str
    message: str

    def __str__(self) -> str:
        return f"Rank {self.rank} failed with {self.kind}: {self.message}"


class Peers:
    """The ranks of one group. Every method is a collective."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, torch.device(device)
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1

    def gather(self, value: T) -> list[T]:
        """Return each rank's value."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            is_cpu = self.device.type == "cpu"
            with torch.accelerator.device_index(None if is_cpu else self.device.index):
                dist.all_gather_object(values, value, self.group)
        return values

    def table(self, numbers: Sequence[float]) -> list[list[float]]:
        """Return each rank's numbers. This takes one exchange, where `gather` takes two."""
        if self.size == 1:
            return [list(numbers)]
        own = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own, self.group)
        return torch.stack(rows).tolist()

    def first_failure(self, error: Exception | None, turn: int = 0) -> Failure | None:
        """Return the earliest of the ranks' errors, if any has one."""
        return self.outcome(error, turn, ())[0]

    def outcome(
        self, error: Exception | None, turn: int, numbers: Sequence[float]
    ) -> tuple[Failure | None, list[list[float]]]:
        """Return `first_failure` and `table`, which without a failure take one exchange."""
        rows = self.table([error is not None, *numbers])
        if not any(row[0] for row in rows):
            return None, [row[1:] for row in rows]
        own = None
        if error is not None:
            cause = error.__cause__ or error  # torch's stage wraps what the module raised
            own = Failure(turn, self.rank, type(cause).__name__, str(cause))
        return min(filter(None, self.gather(own))), []

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block, which must not communicate, raises on any."""
        try:
            yield
        except Exception as error:
            self.first_failure(error)
            raise
        if failure := self.first_failure(None):
            is_plain = failure.kind in ("ValueError", "TypeError")
            raise (getattr(builtins, failure.kind) if is_plain else RuntimeError)(str(failure))
