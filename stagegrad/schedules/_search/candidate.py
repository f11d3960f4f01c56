"""One line of the search: a layout and a style, whose cut and order are improved by turns."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stagegrad.schedules._schedule import Schedule, schedule_of
from stagegrad.schedules._search.chain import Chain
from stagegrad.schedules._search.cuts import Cutter, Layout
from stagegrad.schedules._search.greedy import Greedy, Style
from stagegrad.schedules._search.order import Order as Annealer
from stagegrad.schedules.program import Kind, Order, Pass

_KINDS = (Kind.FORWARD, Kind.INPUT, Kind.WEIGHT, Kind.WHOLE)  # as chain.pxd numbers them
_SWEEP_STEPS = 5  # for each pass
_LOADING_STEPS = 15
_HEAT = 100  # thousandths of the mean pass
_LOOSENING_SWEEPS = 20


def coded(order: Order) -> list[int]:
    """Return the passes as the search codes them, rank after rank."""
    codes = {kind: code for code, kind in enumerate(_KINDS)}
    # The first stage's input pass is empty, so its weight pass is the whole of it.
    return [
        4 * stage + codes[Kind.WHOLE if stage == 0 and kind is Kind.WEIGHT else kind]
        for stage, kind, _ in itertools.chain(*order)
        if stage or kind is not Kind.INPUT
    ]


class Plan(NamedTuple):
    """A schedule that has yet to be lowered, which takes long enough to leave to the winners."""

    time: float  # to within the cutter's rounding
    cutter: Cutter
    layout: Layout
    cut: tuple[int, ...]
    grades: tuple[str, ...]
    codes: list[int]  # of its passes

    def schedule(self) -> Schedule:
        """Lower it and price it."""
        owners = self.layout.owners
        rows: list[list[Pass]] = [[] for _ in set(owners)]
        done: Counter[tuple[int, Kind]] = Counter()
        for code in self.codes:
            stage, kind = code // 4, _KINDS[code % 4]
            parts = (Kind.INPUT, Kind.WEIGHT) if kind is Kind.WHOLE else (kind,)
            rows[owners[stage]].append(Pass(stage, kind, done[stage, parts[0]]))
            done.update((stage, part) for part in parts)
        schedule = schedule_of(self.cutter.problem, self.cut, rows, self.grades)
        assert self.cutter.allows(schedule.memory, self.layout, self.cut), "the search miscounted"
        return schedule


class Candidate:
    """A layout and a style, with the best cut and order that have been found for them."""

    def __init__(
        self, cutter: Cutter, layout: Layout, start: Chain, style: Style, seed: int
    ) -> None:
        self.layout, self.style, self._seed = layout, style, seed
        self.greedy = Greedy(cutter.chain(layout, start.cut, start.levels), style, seed)
        self.is_new = True
        self._cutter = cutter
        self._passes = 3 * len(layout.owners) * cutter.problem.microbatches
        self._order: Annealer | None = None
        self._annealed_from = self.greedy.time
        self._annealing_steps = 0

    @property
    def time(self) -> int:
        """The best step so far, in ticks."""
        return min(self.greedy.time, (self._order or self.greedy).time)

    @property
    def bound(self) -> int:
        """The least step of the present cut."""
        return self.greedy.chain.bound

    @property
    def steps(self) -> int:
        """The steps that it has taken."""
        return self.greedy.steps + self._annealing_steps

    def start_from(self, order: Order) -> None:
        """Anneal this order, unless it takes its weight passes out of turn as DualPipeV does."""
        if not {Kind.WEIGHT, Kind.WHOLE} <= {one.kind for row in order for one in row}:
            self._order = self._annealer(coded(order))
            self._annealed_from = self._order.time

    def tune(self, steps: int, others: Sequence[Greedy]) -> None:
        """Improve the cut and the list scheduler's rules, starting with those of others."""
        stop = self.greedy.steps + steps
        for other in others:
            if self.greedy.steps < stop:
                self.greedy.learn(other)
        self.greedy.improve(stop - self.greedy.steps, self.is_new)
        self.is_new = False

    def anneal(self, steps: int) -> Annealer:
        """Improve the order itself, from the list scheduler's if that has got better."""
        greedy, order = self.greedy, self._order
        if order is None or greedy.time < self._annealed_from:
            order = self._annealer(greedy.passes())
            self._annealed_from = greedy.time
            self._annealing_steps += _LOADING_STEPS * self._passes
        self._annealing_steps += steps
        order.anneal(steps // (_SWEEP_STEPS * self._passes), _HEAT)
        if self._order is None or order.time < self._order.time:
            self._order = order
        return self._order

    def finish(self) -> Plan:
        """Give the best order slack, and recompute no more than it needs."""
        cutter, order = self._cutter, self.anneal(0)
        if not order.fits:
            order = self._order = Annealer(order.chain, self._one_at_a_time(), self._seed)
        if cutter.chooses:
            order.lighten()
        order.loosen(_LOOSENING_SWEEPS)
        time, chain = cutter.ticks.seconds(order.time), order.chain
        return Plan(time, cutter, self.layout, chain.cut, cutter.grades(chain), order.best_passes())

    def _annealer(self, codes: list[int]) -> Annealer:
        # It gets a chain of its own, because tuning goes on changing the list scheduler's cut.
        tuned = self.greedy.chain
        return Annealer(self._cutter.chain(self.layout, tuned.cut, tuned.levels), codes, self._seed)

    def _one_at_a_time(self) -> list[int]:
        """Return the order that fits wherever a chain has no shortfall."""
        forward, whole = _KINDS.index(Kind.FORWARD), _KINDS.index(Kind.WHOLE)
        stages = range(len(self.layout.owners))
        path = [4 * s + forward for s in stages] + [4 * s + whole for s in reversed(stages)]
        return path * self._cutter.problem.microbatches
