"""Shares the search's steps among layouts and cuts, in rounds that drop the slower ones."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagegrad.schedules._schedule import Schedule, schedule_of
from stagegrad.schedules._search.baselines import Baselines
from stagegrad.schedules._search.chain import Aim
from stagegrad.schedules._search.cuts import Cutter, Layout
from stagegrad.schedules._search.greedy import Greedy, Style
from stagegrad.schedules._search.order import Order as Annealer
from stagegrad.schedules.problem import Problem
from stagegrad.schedules.program import Kind, Order, Pass

_KINDS = (Kind.FORWARD, Kind.INPUT, Kind.WEIGHT, Kind.WHOLE)  # as chain.pxd numbers them

# A step is the work of weighing one stage's next pass. The others are in steps for each pass.
_STEPS = 150_000_000  # for 8 ranks
_SWEEP_STEPS = 5
_LOADING_STEPS = 15
_NAMED_STEPS = 700
_CUT_TRIALS = 10_000
_HEAT = 100  # thousandths of the mean pass
_BORROWED_RULES = 6
_LOOSENING_SWEEPS = 20
_ROUNDS_BEFORE_BASELINES = 2


class _Round(NamedTuple):
    tuning: int  # percent of the steps
    annealing: int
    survivors: int
    recut: int  # how many of those are joined by other cuts of their layout


_ROUNDS = (
    _Round(tuning=18, annealing=2, survivors=10, recut=4),
    _Round(tuning=18, annealing=6, survivors=6, recut=3),
    _Round(tuning=14, annealing=7, survivors=3, recut=0),
    _Round(tuning=10, annealing=10, survivors=1, recut=0),
    _Round(tuning=0, annealing=15, survivors=1, recut=0),
)


class _Candidate:
    """A layout and a style, with the best cut and order that have been found for them."""

    def __init__(
        self, cutter: Cutter, layout: Layout, cut: tuple[int, ...], style: Style, seed: int
    ) -> None:
        self.layout, self.style, self._seed, self._cut = layout, style, seed, cut
        self.greedy = Greedy(cutter.chain(layout, cut), style, seed)
        self.is_new = True
        self._cutter = cutter
        self._passes = 3 * len(cut) * cutter.problem.microbatches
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
        passes = list(itertools.chain(*order))
        if not {Kind.WEIGHT, Kind.WHOLE} <= {one.kind for one in passes}:
            # The first stage's input pass is empty, so its weight pass is the whole of it.
            codes = [
                4 * stage + _KINDS.index(Kind.WHOLE if (stage, kind) == (0, Kind.WEIGHT) else kind)
                for stage, kind, _ in passes
                if (stage, kind) != (0, Kind.INPUT)
            ]
            self._order = self._annealer(codes)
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
            self._order, self._cut = order, greedy.chain.cut
        return self._order

    def schedule(self) -> Schedule:
        """Return the best order, loosened, or else one microbatch at a time."""
        annealer, owners = self.anneal(0), self.layout.owners
        if not annealer.fits:
            order = _one_at_a_time(owners, self._cutter.problem.microbatches)
            return schedule_of(self._cutter.problem, self._cut, order)
        annealer.loosen(_LOOSENING_SWEEPS)
        rows: list[list[Pass]] = [[] for _ in set(owners)]
        done: Counter[tuple[int, Kind]] = Counter()
        for code in annealer.best_passes():
            stage, kind = code // 4, _KINDS[code % 4]
            parts = (Kind.INPUT, Kind.WEIGHT) if kind is Kind.WHOLE else (kind,)
            rows[owners[stage]].append(Pass(stage, kind, done[stage, parts[0]]))
            done.update((stage, part) for part in parts)
        return schedule_of(self._cutter.problem, self._cut, rows)

    def _annealer(self, codes: list[int]) -> Annealer:
        # It gets a chain of its own, because tuning goes on changing the list scheduler's cut.
        return Annealer(self._cutter.chain(self.layout, self.greedy.chain.cut), codes, self._seed)


def _one_at_a_time(owners: Sequence[int], microbatches: int) -> Order:
    """Return the order that fits wherever a chain has no shortfall."""
    stages = range(len(owners))
    path = [(s, Kind.FORWARD) for s in stages] + [(s, Kind.WHOLE) for s in reversed(stages)]
    rows: list[list[Pass]] = [[] for _ in set(owners)]
    for batch, (stage, kind) in itertools.product(range(microbatches), path):
        rows[owners[stage]].append(Pass(stage, kind, batch))
    return rows


class Search:
    """The search for one problem."""

    def __init__(self, cutter: Cutter, layouts: Sequence[Layout]) -> None:
        self._cutter, self._layouts = cutter, layouts
        self._steps_left = _steps_for(cutter.problem)
        self._baselines = Baselines(cutter)
        layers = len(cutter.problem.layers)
        self._trials = min(_CUT_TRIALS, 20 * layers**2, _CUT_TRIALS * 256 // layers)
        self._seeds = itertools.count(1)
        self._entered: set[tuple[Layout, tuple[int, ...]]] = set()
        self._candidates: list[_Candidate] = []
        for layout in layouts:
            chain = cutter.balanced(layout, Aim.EVEN, self._trials)
            if chain.shortfall > 0:
                chain = cutter.leanest(layout)
                if chain.shortfall <= 0:
                    chain.improve(Aim.EVEN, self._trials, 0)
            if chain.shortfall <= 0:
                self._candidates += [self._enter(layout, chain.cut, style) for style in Style]

    def run(self) -> Schedule | None:
        """Return the fastest schedule, or None if none fits."""
        if not self._candidates:  # a chain sets aside a little more than some orders need
            for layout in self._layouts:
                self._baselines.try_even_cuts(layout, math.inf)
            return self._baselines.best
        for number, round_ in enumerate(_ROUNDS):
            if (
                number == _ROUNDS_BEFORE_BASELINES
            ):  # by now most of them are ruled out by their bounds
                self._try_baselines()
            percent_left = sum(later.tuning + later.annealing for later in _ROUNDS[number:])
            best = self._play(round_, max(0, self._steps_left) // percent_left)
            # One that is far from its bound has more to gain.
            self._candidates.sort(key=lambda c: (c is not best, 6 * c.time + c.bound))
            del self._candidates[round_.survivors :]
            for parent in self._candidates[: round_.recut]:
                self._candidates += self._recut(parent)
        winner, baselines = self._candidates[0], self._baselines
        fitted = winner.schedule()
        cut = tuple(map(len, fitted.stages))
        assert self._cutter.allows(fitted.memory, winner.layout, cut), "the search miscounted"
        baselines.try_cut(winner.layout, cut, fitted.time)
        if baselines.best is not None and baselines.best.time < fitted.time * (1 - 1e-12):
            return baselines.best
        return fitted

    def _try_baselines(self) -> None:
        cutter, baselines = self._cutter, self._baselines
        to_beat = cutter.ticks.seconds(self._candidates[0].time) + cutter.rounding
        for layout in reversed(self._layouts):
            baselines.try_even_cuts(layout, to_beat)
        self._steps_left -= min(_NAMED_STEPS * baselines.passes, self._steps_left * 3 // 4)
        if (best := baselines.best) is not None:
            layout = next(one for one in self._layouts if one.owners == best.placement)
            cut = tuple(map(len, best.stages))
            if cutter.chain(layout, cut).shortfall <= 0:
                self._candidates.append(self._enter(layout, cut, Style.WAVES))
                self._candidates[-1].start_from(best.passes)

    def _enter(self, layout: Layout, cut: tuple[int, ...], style: Style) -> _Candidate:
        self._entered.add((layout, cut))
        candidate = _Candidate(self._cutter, layout, cut, style, next(self._seeds))
        self._steps_left -= candidate.steps
        return candidate

    def _play(self, round_: _Round, one_percent: int) -> _Candidate:
        """Give each candidate that could still lead its share of the round, and return the best."""
        best = min(self._candidates, key=_merit)
        waiting = sorted(self._candidates, key=lambda candidate: candidate.bound)
        percent = round_.tuning + round_.annealing
        reserve = self._steps_left - one_percent * percent
        # Tuning can still change a cut, so a bound that only just loses does not rule it out.
        while waiting := [c for c in waiting if c.bound <= best.time + best.time // 500]:
            share = max(0, self._steps_left - reserve) // len(waiting)
            candidate = waiting.pop(0)
            self._steps_left += candidate.steps
            tuned = (c.greedy for c in self._candidates if not c.is_new and c is not candidate)
            others = sorted(tuned, key=lambda greedy: greedy.time)[:_BORROWED_RULES]
            candidate.tune(share * round_.tuning // percent, others)
            candidate.anneal(share * round_.annealing // percent)
            self._steps_left -= candidate.steps
            best = min(best, candidate, key=_merit)
        return best

    def _recut(self, parent: _Candidate) -> Iterator[_Candidate]:
        for aim, trials in (Aim.EVEN, 0), (Aim.FAST, self._trials), (Aim.EVEN, self._trials):
            chain = self._cutter.balanced(parent.layout, aim, trials, next(self._seeds))
            if chain.bound < parent.time and (parent.layout, chain.cut) not in self._entered:
                yield self._enter(parent.layout, chain.cut, parent.style)


def _merit(candidate: _Candidate) -> tuple[int, int]:
    # Times that differ only by the rounding to ticks are equal, and then fewer stages win.
    return candidate.time >> 14, len(candidate.layout.owners)


def _steps_for(problem: Problem) -> int:
    """Return the search's steps: few for a small problem, and more for up to 32 ranks."""
    size = min(problem.ranks * problem.microbatches, 64)
    return _STEPS * size**2 // 64**2 * max(12, min(2 * problem.ranks - 4, 60)) // 12
