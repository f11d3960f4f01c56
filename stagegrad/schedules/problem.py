"""A checked planning problem, and the ways to cut and place its layers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import Self

from stagegrad._numbers import MOST_BYTES, for_each_rank, to_amount, to_count
from stagegrad.schedules._cost import Cost

MOST_LAYERS = 1024
MOST_RANKS = 256
MOST_FORWARDS = 2**17  # stages times microbatches


@dataclass(frozen=True)
class Problem:
    """Everything that a step's time depends on, but for the cut, the grades and the order.

    `latency` and `bandwidth` are by hop. Hop `i` joins rank `i` to the next, and the last hop
    joins the last rank to the first.
    """

    layers: tuple[Cost, ...]
    ranks: int
    microbatches: int
    latency: tuple[float, ...]
    overhead: float
    bandwidth: tuple[float | None, ...]
    parameter_copies: float

    @classmethod
    def parse(
        cls,
        layers: Iterable[Cost],
        ranks: int,
        microbatches: int,
        latency: float | Sequence[float],
        overhead: float,
        bandwidth: float | Sequence[float | None] | None,
        parameter_copies: float = 0.0,
    ) -> Self:
        """Check the arguments that `fit` and `simulate` share."""
        if not isinstance(layers, Iterable):
            raise TypeError(f"layers must be a sequence of Cost, not {type(layers).__name__}")
        costs = tuple(islice(layers, MOST_LAYERS + 1))
        for index, cost in enumerate(costs):
            if not isinstance(cost, Cost):
                raise TypeError(f"layers[{index}] must be a Cost, not {type(cost).__name__}")
        check_size(len(costs), ranks, microbatches)
        problem = cls(
            costs,
            int(ranks),
            int(microbatches),
            tuple(to_amount(*entry) for entry in for_each_rank(latency, "latency", ranks)),
            to_amount(overhead, "overhead"),
            tuple(_to_rate(*entry) for entry in for_each_rank(bandwidth, "bandwidth", ranks)),
            to_amount(parameter_copies, "parameter_copies", 1000),
        )
        if problem.most_memory() > MOST_BYTES:
            raise ValueError(
                "All microbatches together would hold more than 2**60 bytes, which is the most "
                "that can be planned for. Give the costs' sizes in bytes."
            )
        return problem

    @property
    def grades(self) -> tuple[str, ...]:
        """What each layer recomputes as it was given."""
        return tuple(cost.recompute for cost in self.layers)

    def offers(self, grades: Sequence[str]) -> bool:
        """Whether each layer has a cost at its grade."""
        return all(grade in cost.by_grade for cost, grade in zip(self.layers, grades, strict=True))

    def choosing(self, grades: Sequence[str]) -> Self:
        """Return the problem whose layers are given at these grades."""
        layers = []
        for index, (cost, grade) in enumerate(zip(self.layers, grades, strict=True)):
            if grade not in cost.by_grade:
                raise ValueError(
                    f"The schedule has recompute={grade!r} for layer {index}, which offers only "
                    f"{', '.join(map(repr, cost.by_grade))}. A layer cannot be recomputed if it "
                    "has hooks, changes its state or checkpoints itself, or with recompute=False. "
                    "Undo that, or fit the schedule again."
                )
            layers.append(cost.by_grade[grade])
        return replace(self, layers=tuple(layers))

    @property
    def has_working_memory(self) -> bool:
        """Whether the costs tell of messages or transients, and not only of what is held."""
        return any(cost.sent or cost.transient for cost in self.layers)

    @property
    def ideal(self) -> float:
        """All the work of a step, divided by the ranks."""
        return math.fsum(cost.time for cost in self.layers) * self.microbatches / self.ranks

    def most_memory(self) -> int:
        """Return more than any rank could hold under any schedule."""
        # An output may be there as a buffer, a copy and a gradient, and a few are being sent.
        return sum(
            max(
                self.microbatches * (one.held_after_forward + one.held_after_input) + one.transient
                for one in cost.by_grade.values()
            )
            + (3 * self.microbatches + 4) * cost.sent
            + self.resident(cost)
            for cost in self.layers
        )

    def resident(self, cost: Cost) -> int:
        """Return the bytes that a layer takes for the whole step."""
        return math.ceil(cost.parameters * self.parameter_copies)

    def link(self, one: int, other: int) -> tuple[float, float]:
        """Return the latency and the bandwidth between two ranks.

        Ranks that no hop joins get the worst of any hop.
        """
        low, high = sorted((one, other))
        if low == high:
            return 0.0, math.inf
        if high - low in (1, self.ranks - 1):
            hop = low if high - low == 1 else high
            return self.latency[hop], self.bandwidth[hop] or math.inf
        return self.worst_link()

    def worst_link(self) -> tuple[float, float]:
        """Return the longest latency and the lowest bandwidth of any hop."""
        return max(self.latency), min(rate or math.inf for rate in self.bandwidth)


def _to_rate(value: object, name: str) -> float | None:
    rate = math.inf if value is None else to_amount(value, name, math.inf)
    if rate < 1:
        raise ValueError(f"{name} must be at least 1 byte a second, not {value}")
    return None if rate == math.inf else rate


def check_size(layers: int, ranks: int, microbatches: int) -> None:
    """Refuse a problem that is empty, or too large to plan."""
    to_count(ranks, "ranks", MOST_RANKS)
    to_count(microbatches, "microbatches", MOST_FORWARDS)
    if layers > MOST_LAYERS:
        raise ValueError(
            f"There are more than {MOST_LAYERS:,} layers, which is the most that can be planned. "
            "Join neighbouring layers into one."
        )
    if layers < ranks:
        raise ValueError(
            f"There are fewer layers ({layers}) than ranks ({ranks}). Use fewer ranks, or divide "
            "the model into smaller layers."
        )
    check_forwards(int(ranks), int(microbatches))


def check_forwards(stages: int, microbatches: int) -> None:
    """Refuse a step with too many passes."""
    if stages * microbatches > MOST_FORWARDS:
        raise ValueError(
            f"{stages} stages times {microbatches:,} microbatches is more than {MOST_FORWARDS:,}, "
            "which is the most that can be planned. Use fewer microbatches."
        )


def even_cut(layers: int, stages: int) -> tuple[int, ...]:
    """Return each stage's number of layers. The first stages take what is left over."""
    size, extra = divmod(layers, stages)
    return tuple(size + (stage < extra) for stage in range(stages))


def usual_cuts(layers: int, stages: int) -> list[tuple[int, ...]]:
    """Return the cuts that people call even. They differ in who takes what is left over."""
    first = even_cut(layers, stages)
    spread = tuple((i + 1) * layers // stages - i * layers // stages for i in range(stages))
    return sorted({first, first[::-1], spread, cut_of_blocks(layers, stages)})


def cut_of_blocks(layers: int, stages: int) -> tuple[int, ...]:
    """Return an even cut of all but the first layer and the last, which join the end stages."""
    if layers - 2 < stages:
        return even_cut(layers, stages)
    cut = list(even_cut(layers - 2, stages))
    cut[0] += 1
    cut[-1] += 1
    return tuple(cut)


def members(cut: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Return the indices of each stage's layers."""
    return tuple(tuple(range(*edges)) for edges in pairwise(accumulate(cut, initial=0)))


def place(shape: str, ranks: int, laps: int) -> tuple[int, ...]:
    """Return each stage's rank. A V turns back after each lap, and a loop starts again."""
    return tuple(
        ranks - 1 - rank if shape == "v" and lap % 2 else rank
        for lap in range(laps)
        for rank in range(ranks)
    )
