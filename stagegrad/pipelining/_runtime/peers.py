"""The ranks of a group, and what they tell each other. A lone process needs no group."""

import builtins
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Number: TypeAlias = float | Tensor  # a tensor stands for all of its elements, wherever it is

_USUAL_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})
_TABLE_TAG = 1  # keeps a table's rows apart from the messages of a step


class Failure(NamedTuple):
    """An error, as it is told to the other ranks."""

    turn: float  # a failure may cause those with later turns
    rank: int
    kind: str
    message: str

    def __str__(self) -> str:
        return f"Rank {self.rank} failed with {self.kind}: {self.message}"

    def error(self) -> Exception:
        """Return it in its own class if that is a plain one, so that the ranks catch it alike."""
        kind: type[Exception] = getattr(builtins, self.kind, RuntimeError)
        is_plain = issubclass(kind, OSError) or kind in (ValueError, TypeError)
        return (kind if is_plain else RuntimeError)(str(self))


@contextlib.contextmanager
def raising_together(agree: Callable[[Exception | None], object]) -> Iterator[None]:
    """Give `agree`, which raises any rank's error on every rank, the block's error or None."""
    try:
        yield
    except Exception as error:
        agree(error)
    agree(None)


class Peers:
    """The ranks of one group. Every method but `send` and `receive` is a collective."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, torch.device(device)
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1
        self._interruption: str | None = None

    def send(self, tensor: Tensor, rank: int) -> list[Any]:
        """Start to send a contiguous tensor, and return what to wait for."""
        group: Any = self.group or dist.group.WORLD
        return [group.send([_sendable(tensor)], rank, 0)] if tensor.numel() else []

    def receive(self, tensor: Tensor, rank: int) -> list[Any]:
        """Start to receive into a contiguous tensor, and return what to wait for."""
        group: Any = self.group or dist.group.WORLD
        return [group.recv([_sendable(tensor)], rank, 0)] if tensor.numel() else []

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """Refuse all further communication if the block, which communicates, does not finish."""
        if self._interruption is not None:
            raise RuntimeError(
                f"An earlier call was cut off by {self._interruption}, and its messages could be "
                "taken for this one's, so the pipeline must be rebuilt. On every rank, make a new "
                "process group and a new pipeline or schedule, and zero the gradients."
            )
        try:
            yield
        except BaseException as error:
            if self.size > 1:
                self._interruption = type(error).__name__
            raise

    def gather(self, value: T) -> list[T]:
        """Return each rank's value."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            index = None if self.device.type == "cpu" else self.device.index
            with self.exchanging(), torch.accelerator.device_index(index):
                dist.all_gather_object(values, value, self.group)
        return values

    def table(self, numbers: Sequence[Number]) -> list[list[float]]:
        """Return each rank's numbers. This takes one exchange, and waits for the device once."""
        own = _joined(numbers, self.device)
        if self.size == 1:
            return [own.tolist()]
        rows = own.new_empty(self.size, len(own))
        with self.exchanging():
            if self.device.type == "cpu":
                self._swap(rows, own)
            else:
                dist.all_gather(list(rows), own, self.group)
            return rows.tolist()

    def _swap(self, rows: Tensor, own: Tensor) -> None:
        """Send a row straight to every rank, where gloo's collective would go round a ring."""
        group: Any = self.group or dist.group.WORLD
        others = [rank for rank in range(self.size) if rank != self.rank]
        works = [group.recv([rows[rank]], rank, _TABLE_TAG) for rank in others]
        works += [group.send([own], rank, _TABLE_TAG) for rank in others]
        rows[self.rank] = own
        for work in works:
            work.wait()

    def sum(self, tensor: Tensor) -> Tensor:
        """Add the other ranks' tensors to a contiguous one, and return it."""
        if self.size > 1:
            with self.exchanging():
                dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: Tensor, rank: int) -> Tensor:
        """Fill a contiguous tensor with that of one rank, and return it."""
        if self.size > 1 and tensor.numel():
            with self.exchanging():
                dist.broadcast(_sendable(tensor), group=self.group, group_src=rank)
        return tensor

    def outcome(
        self, error: Exception | None, turn: float, numbers: Sequence[Number]
    ) -> tuple[Failure | None, list[list[float]]]:
        """Return the earliest of the ranks' errors, or else `table`, which takes one exchange."""
        rows = self.table([error is not None, *numbers])
        if not any(row[0] for row in rows):
            return None, [row[1:] for row in rows]
        own = None if error is None else Failure(turn, self.rank, type(error).__name__, str(error))
        return min(filter(None, self.gather(own))), []

    def agree(self, error: Exception | None, numbers: Sequence[Number] = ()) -> list[list[float]]:
        """Return `table`, or raise on every rank if any has an error."""
        failure, rows = self.outcome(error, 0, numbers)
        if error is not None:
            raise error
        if failure:
            raise failure.error()
        return rows

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Raise on every rank if the block, which must not communicate, raises on any."""
        return raising_together(self.agree)


def _sendable(tensor: Tensor) -> Tensor:
    if tensor.dtype in _USUAL_DTYPES:
        return tensor
    # NCCL lacks some dtypes, such as int16.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _joined(numbers: Sequence[Number], device: torch.device) -> Tensor:
    """Return one vector on the device, without waiting for it."""
    parts: list[Tensor] = []
    plain: list[float] = []
    for number in (*numbers, None):
        if number is None or isinstance(number, Tensor):
            parts += [torch.tensor(plain, dtype=torch.float64, device="cpu")] if plain else []
            parts += [] if number is None else [number.detach().flatten()]
            plain = []
        else:
            plain.append(number)
    is_async = device.type != "cpu"
    return torch.cat([part.to(device, torch.float64, non_blocking=is_async) for part in parts])
