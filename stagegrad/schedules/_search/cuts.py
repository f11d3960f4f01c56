"""The cuts from which the search starts, and the ones that need the least memory."""

import bisect
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from stagegrad._numbers import MOST_BYTES
from stagegrad.schedules._cost import Cost
from stagegrad.schedules._search.chain import Chain
from stagegrad.schedules._search.cutting import Aim, improve
from stagegrad.schedules._search.laps import Laps
from stagegrad.schedules._search.savings import order_savings, useful_costs
from stagegrad.schedules._stages import Ticks
from stagegrad.schedules.problem import Problem, members
from stagegrad.schedules.program import SENDS_KEPT

_LEAN_TRIALS = 30_000
_NO_LIMIT = 2 * MOST_BYTES


class Budget(NamedTuple):
    """Each rank's limits on memory. None is no limit."""

    memory: Sequence[int] | None = None  # on `Schedule.memory`
    device_memory: Sequence[int] | None = None  # on that and the weights of the rank's layers
    weights: Sequence[int] = ()  # by layer

    def weights_by_rank(self, stages: Sequence[Sequence[int]], owners: Sequence[int]) -> list[int]:
        """Add up the weights of each rank's layers."""
        sums = [0] * len(set(owners))
        for layers, rank in zip(stages, owners, strict=True):
            sums[rank] += sum(self.weights[layers[0] : layers[-1] + 1])
        return sums

    def allows(
        self, peaks: Sequence[int], stages: Sequence[Sequence[int]], owners: Sequence[int]
    ) -> bool:
        """Whether these peaks keep to both limits."""
        weights = self.weights_by_rank(stages, owners)
        return all(
            (self.memory is None or peak <= self.memory[rank])
            and (self.device_memory is None or peak + weights[rank] <= self.device_memory[rank])
            for rank, peak in enumerate(peaks)
        )


class Layout(NamedTuple):
    """How stages are placed on the ranks."""

    owners: tuple[int, ...]  # each stage's rank
    cut: tuple[int, ...] | None = None  # each stage's number of layers, if that is given too


class Layer(NamedTuple):
    """A layer at one grade as `Chain` takes it, in ticks and bytes."""

    forward: int
    input_pass: int
    weight_pass: int
    after_forward: int
    after_input: int
    resident: int  # counts against both limits
    weights: int  # counts only against the device's
    transient: int
    sent: int


class Cutter:
    """A problem in the search's units, from which chains of stages are made.

    The layers have the given `grades`. Without them the chains choose.
    """

    def __init__(self, problem: Problem, budget: Budget, grades: Sequence[str] | None) -> None:
        self.problem, self.budget, self.ticks = problem, budget, Ticks(problem)
        if grades is None:
            self._costs = [useful_costs(cost) for cost in problem.layers]
        else:
            self._costs = [[replace(c, alternatives=())] for c in problem.choosing(grades).layers]
        self._savings = order_savings(self._costs)
        offered = replace(problem, layers=tuple(one for own in self._costs for one in own))
        quickest = (min(one.time for one in own) for own in self._costs)
        self.ideal = math.fsum(quickest) * problem.microbatches / problem.ranks
        self._has_working_memory = offered.has_working_memory
        ample, unlimited = offered.most_memory(), [_NO_LIMIT] * problem.ranks
        self._limits = [min(limit, ample) for limit in budget.memory or unlimited]
        self._device_limits = budget.device_memory or unlimited
        # The most by which rounding to ticks can move the time of a step.
        self.rounding = self.ticks.seconds(8 * problem.microbatches * len(problem.layers))
        weights = budget.weights or [0] * len(problem.layers)
        self._layers = [
            [self._convert(cost, own) for cost in costs]
            for costs, own in zip(self._costs, weights, strict=True)
        ]
        self._times = [one.forward + one.input_pass + one.weight_pass for one, *_ in self._layers]

    @property
    def chooses(self) -> bool:
        """Whether any layer's grade is open."""
        return bool(self._savings)

    def grades(self, chain: Chain) -> tuple[str, ...]:
        """Return what each layer of a chain recomputes."""
        pairs = zip(self._costs, chain.taken, strict=True)
        return tuple(costs[taken].recompute for costs, taken in pairs)

    def _convert(self, cost: Cost, weights: int) -> Layer:
        return Layer(
            forward=self.ticks.of(cost.forward),
            input_pass=self.ticks.of(cost.input_pass),
            weight_pass=self.ticks.of(cost.weight_pass),
            after_forward=cost.held_after_forward,
            after_input=cost.held_after_input,
            resident=self.problem.resident(cost),
            weights=weights,
            transient=cost.transient,
            sent=cost.sent,
        )

    def allows(self, peaks: Sequence[int], layout: Layout, cut: Sequence[int]) -> bool:
        """Whether these peaks keep to the budget."""
        return self.budget.allows(peaks, members(cut), layout.owners)

    def chain(
        self,
        layout: Layout,
        cut: Sequence[int],
        levels: Sequence[int] = (),
        *,
        is_relaxed: bool = False,
    ) -> Chain:
        """Return the stages of a cut, which gives each one's number of layers.

        A relaxed chain sets nothing aside for working memory, so its bound holds for any order.
        """
        problem, ticks = self.problem, self.ticks
        links = [problem.link(*pair) for pair in pairwise(layout.owners)]
        return Chain(
            self._layers,
            self._savings,
            layout.owners,
            [(ticks.of(latency), ticks.per_byte(bandwidth)) for latency, bandwidth in links],
            cut,
            levels or [0] * len(cut),
            self._limits,
            self._device_limits,
            problem.microbatches,
            ticks.of(problem.overhead),
            has_working_memory=self._has_working_memory and not is_relaxed,
            is_fixed=layout.cut is not None,
        )

    def balanced(
        self, layout: Layout, aim: Aim, steps: int, seed: int = 0, tightness: int = 100
    ) -> Chain:
        """Return a cut that was annealed from one with equal shares."""
        if aim == Aim.LEAN:
            shares = [one.after_forward + one.resident + one.weights for *_, one in self._layers]
        else:
            shares = self._times
        chain = self.chain(layout, layout.cut or _equal_shares(shares, len(layout.owners)))
        improve(chain, aim, steps, seed, tightness)
        return chain

    def by_laps(self, layout: Layout) -> tuple[int, ...] | None:
        """Return a cut whose laps are balanced each by itself, if there is one to choose."""
        return None if layout.cut else self._laps.cut(len(layout.owners) // self.problem.ranks)

    @functools.cached_property
    def _laps(self) -> Laps:
        return Laps(self._times, self.problem.ranks)

    def start(self, layout: Layout, trials: int, tightness: int = 100) -> Chain | None:
        """Return a good cut in which a microbatch fits, if there is any."""
        chain = self.balanced(layout, Aim.EVEN, trials, 0, tightness)
        if chain.shortfall > 0:
            chain = self.leanest(layout)
            if chain.shortfall <= 0:
                improve(chain, Aim.EVEN, trials, 0, tightness)
        return chain if chain.shortfall <= 0 else None

    def leanest(self, layout: Layout) -> Chain:
        """Return the cut whose worst rank lacks the least. It is exact for a line of set grades."""
        trials = min(_LEAN_TRIALS, 50 * len(self._layers) ** 2)
        if layout.cut or len(layout.owners) > self.problem.ranks:
            return self.balanced(layout, Aim.LEAN, trials)
        chain = self._leanest_line(layout)
        if self.chooses:  # a layer's leanest grade may have the highest peak
            improve(chain, Aim.LEAN, trials, 0)
        return chain

    def _leanest_line(self, layout: Layout) -> Chain:
        count, huge = len(self._layers), np.iinfo(np.int64).max
        is_stage = np.triu(np.ones((count, count), dtype=bool))
        needs, weights = self._needs_of_single_stages(is_stage)
        worst = np.array([-huge] + [huge] * count)  # by the number of layers placed so far
        firsts = []
        for limit, device_limit in zip(self._limits, self._device_limits, strict=True):
            over = needs - np.minimum(limit, device_limit - weights)
            lacking = np.where(is_stage, np.maximum(over, worst[:-1, None]), huge)
            firsts.append(lacking.argmin(axis=0))
            worst = np.concatenate([[huge], lacking.min(axis=0)])
        edges = [count]
        for first in reversed(firsts):
            edges.insert(0, int(first[edges[0] - 1]))
        return self.chain(layout, [stop - start for start, stop in pairwise(edges)])

    def _needs_of_single_stages(self, is_stage: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what `Chain` finds for a rank with one stage, by its first layer and its last."""
        leanest = np.array([grades[-1] for grades in self._layers], dtype=np.int64)
        table = dict(zip(Layer._fields, leanest.T, strict=True))

        def sums(name: str) -> np.ndarray:
            totals: np.ndarray = np.cumsum(table[name])
            return totals - (totals - table[name])[:, None]  # type: ignore[no-any-return]

        sent, held = table["sent"], sums("after_forward")
        given, output = np.append(0, sent[:-1])[:, None], np.append(sent[:-1], 0)
        copied = given * (table["after_forward"] < sent)[:, None]
        peak = np.maximum.accumulate(np.where(is_stage, held + table["transient"], 0), axis=1)
        message = np.maximum(given, output)
        working = np.maximum(peak - held, message) + SENDS_KEPT * message + output
        return given + copied + held + working + sums("resident"), sums("weights")


def _equal_shares(weights: Sequence[int], stages: int) -> list[int]:
    # A layer goes to the stage whose share holds its middle.
    sums = list(accumulate(weight + 1 for weight in weights))
    middles = [2 * total - weight - 1 for total, weight in zip(sums, weights, strict=True)]
    edges = [0]
    for stage in range(1, stages):
        edge = bisect.bisect(middles, 2 * sums[-1] * stage // stages)
        edges.append(min(max(edge, edges[-1] + 1), len(weights) - (stages - stage)))
    return [stop - start for start, stop in pairwise([*edges, len(weights)])]
