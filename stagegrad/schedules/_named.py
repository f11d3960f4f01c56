"""torch's named schedules, as orders."""

from collections.abc import Iterable
from typing import NamedTuple

from stagegrad._torch.named_schedules import compute_order
from stagegrad.schedules.problem import place
from stagegrad.schedules.program import Kind, Order, Pass


class Named(NamedTuple):
    """One of torch's schedules."""

    name: str
    shape: str  # line, v or loop
    splits: bool  # whether any backward pass is split

    def takes(self, laps: int) -> bool:
        """Whether it can have this many stages on each rank."""
        return self.shape == "loop" or laps == (1 if self.shape == "line" else 2)

    def suits(self, owners: tuple[int, ...]) -> bool:
        """Whether it can place its stages on these ranks."""
        ranks = max(owners) + 1
        laps = len(owners) // ranks
        return self.takes(laps) and owners == place(self.shape, ranks, laps)

    def order(self, ranks: int, laps: int, microbatches: int) -> Order:
        """Return each rank's passes. Raise a ValueError where torch would refuse."""
        if not self.takes(laps):
            wanted = "one stage" if self.shape == "line" else "two stages"
            raise ValueError(f"{self.name} needs {wanted} on each rank, not {laps}")
        if self.name == "GPipe":
            return alternating([microbatches] * ranks, microbatches)
        if self.name == "1F1B":
            if microbatches < ranks:
                raise ValueError(f"1F1B needs at least as many microbatches as ranks ({ranks})")
            return alternating(range(ranks, 0, -1), microbatches)
        rows = compute_order(self.name, ranks, laps, microbatches)
        return [[Pass(stage, Kind(letter), batch) for stage, letter, batch in row] for row in rows]


NAMED = (
    Named("GPipe", "line", False),
    Named("1F1B", "line", False),
    Named("LoopedBFS", "loop", False),
    Named("Interleaved1F1B", "loop", False),
    Named("InterleavedZeroBubble", "loop", True),
    Named("ZBVZeroBubble", "v", True),
    Named("DualPipeV", "v", True),
)


def find_named(name: str) -> Named:
    """Look a schedule up as torch does, or by its class's name."""
    wanted = name.lower().removeprefix("schedule")
    for named in NAMED:
        if wanted == named.name.lower() or (wanted, named.name) == ("zbv", "ZBVZeroBubble"):
            return named
    choices = ", ".join(named.name for named in NAMED)
    raise ValueError(f"torch has no schedule called {name!r}. Choose from {choices}.")


def alternating(in_flight: Iterable[int], microbatches: int) -> Order:
    """Return the order of a line whose ranks each keep so many microbatches in flight."""
    # torch runs GPipe and 1F1B from loops, and its listing of 1F1B miscounts on the last rank.
    order = []
    for stage, ahead in enumerate(in_flight):
        row = [Pass(stage, Kind.FORWARD, batch) for batch in range(min(ahead, microbatches))]
        for batch in range(microbatches):
            row.append(Pass(stage, Kind.WHOLE, batch))
            if batch + ahead < microbatches:
                row.append(Pass(stage, Kind.FORWARD, batch + ahead))
        order.append(row)
    return order
