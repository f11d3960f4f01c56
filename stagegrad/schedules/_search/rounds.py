"""Shares the search's steps among layouts and cuts, in rounds that drop the slower ones.

Each number of stages first has a search of its own, which nothing else affects. So asking for one
of them cannot give a faster schedule than leaving it open. The best of each then go on together.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagegrad.schedules._schedule import Schedule
from stagegrad.schedules._search.baselines import Baselines
from stagegrad.schedules._search.candidate import Candidate
from stagegrad.schedules._search.chain import Aim
from stagegrad.schedules._search.cuts import Cutter, Layout
from stagegrad.schedules._search.greedy import Style
from stagegrad.schedules.problem import Problem

# A step is the work of weighing one stage's next pass.
_STEPS = 150_000_000  # for 8 ranks, in the search of all sizes together
_SEPARATE_PERCENT = 130  # of that, for the separate searches between them
_NAMED_STEPS = 700  # for each pass of one of torch's orders
_CUT_TRIALS = 10_000
_BORROWED_RULES = 6
_TIE = 1e-13  # times this close are equal, and then fewer stages win


class _Round(NamedTuple):
    tuning: int  # percent of the steps
    annealing: int
    survivors: int
    recut: int  # how many of those are joined by other cuts of their layout
    tries_baselines: bool = False


_SEPARATE_ROUNDS = (
    _Round(tuning=18, annealing=2, survivors=6, recut=4),
    _Round(tuning=18, annealing=6, survivors=6, recut=3),
    # By now most of torch's schedules are ruled out by their bounds.
    _Round(tuning=14, annealing=7, survivors=3, recut=0, tries_baselines=True),
    _Round(tuning=10, annealing=10, survivors=2, recut=0),
    _Round(tuning=0, annealing=15, survivors=2, recut=0),
)
_JOINT_ROUNDS = (
    _Round(tuning=18, annealing=0, survivors=5, recut=3),
    _Round(tuning=22, annealing=6, survivors=5, recut=0),
    _Round(tuning=14, annealing=9, survivors=2, recut=0),
    _Round(tuning=10, annealing=9, survivors=1, recut=0),
    _Round(tuning=0, annealing=12, survivors=1, recut=0),
)


def search(cutter: Cutter, layouts: Sequence[Layout], sizes: int) -> Schedule | None:
    """Return the fastest schedule that fits. `sizes` is how many numbers of stages are possible."""
    problem, best, finalists = cutter.problem, None, []
    steps = _steps_for(problem)
    share = min(steps, steps * _SEPARATE_PERCENT // (100 * sizes))
    groups = [list(same) for _, same in itertools.groupby(layouts, lambda one: len(one.owners))]
    for group in groups:
        passes = 2 * len(group[0].owners) * problem.microbatches / problem.ranks
        if problem.ideal + passes * problem.overhead < _to_beat(best):
            separate = _Search(cutter, group, share, first_seed=1)
            separate.enter_layouts()
            best = separate.run(_SEPARATE_ROUNDS, _to_beat(best)) or best
            finalists += separate.candidates
    if len(groups) > 1 and finalists:
        joint = _Search(cutter, layouts, steps, first_seed=1000)
        joint.candidates = finalists
        best = joint.run(_JOINT_ROUNDS, _to_beat(best)) or best
    return best


def _to_beat(best: Schedule | None) -> float:
    return best.time * (1 - _TIE) if best else math.inf


class _Search:
    """Candidates that share a number of steps."""

    def __init__(
        self, cutter: Cutter, layouts: Sequence[Layout], steps: int, first_seed: int
    ) -> None:
        self._cutter, self._layouts, self._steps_left = cutter, layouts, steps
        self._baselines = Baselines(cutter)
        layers = len(cutter.problem.layers)
        self._trials = min(_CUT_TRIALS, 20 * layers**2, _CUT_TRIALS * 256 // layers)
        self._seeds = itertools.count(first_seed)
        self._entered: set[tuple[Layout, tuple[int, ...]]] = set()
        self.candidates: list[Candidate] = []

    def enter_layouts(self) -> None:
        """Start with a cut of each layout that has one that fits, in every style."""
        for layout in self._layouts:
            chain = self._cutter.balanced(layout, Aim.EVEN, self._trials)
            if chain.shortfall > 0:
                chain = self._cutter.leanest(layout)
                if chain.shortfall <= 0:
                    chain.improve(Aim.EVEN, self._trials, 0)
            if chain.shortfall <= 0:
                self.candidates += [self._enter(layout, chain.cut, style) for style in Style]

    def run(self, rounds: Sequence[_Round], to_beat: float) -> Schedule | None:
        """Return the fastest schedule that fits, or None if it does not beat the time."""
        cutter, baselines, found = self._cutter, self._baselines, None
        if not self.candidates:  # a chain sets aside a little more than some orders need
            for layout in self._layouts:
                baselines.try_even_cuts(layout, to_beat)
            return baselines.best
        for number, round_ in enumerate(rounds):
            if round_.tries_baselines:
                self._try_baselines()
            percent_left = sum(later.tuning + later.annealing for later in rounds[number:])
            best = self._play(round_, max(0, self._steps_left) // percent_left)
            # One that is far from its bound has more to gain.
            self.candidates.sort(key=lambda c: (c is not best, 6 * c.time + c.bound))
            del self.candidates[round_.survivors :]
            for parent in self.candidates[: round_.recut]:
                self.candidates += self._recut(parent)
        winner = self.candidates[0]
        winner.loosen()
        if not winner.fits or cutter.ticks.seconds(winner.time) < to_beat + cutter.rounding:
            found = winner.schedule()
            assert cutter.allows(found.memory, winner.layout, winner.cut), "the search miscounted"
        baselines.try_cut(winner.layout, winner.cut, min(to_beat, _to_beat(found)))
        if baselines.best and baselines.best.time < _to_beat(found):
            found = baselines.best
        return found if found and found.time < to_beat else None

    def _try_baselines(self) -> None:
        cutter, baselines = self._cutter, self._baselines
        to_beat = cutter.ticks.seconds(self.candidates[0].time) + cutter.rounding
        for layout in reversed(self._layouts):
            baselines.try_even_cuts(layout, to_beat)
        self._steps_left -= min(_NAMED_STEPS * baselines.passes, self._steps_left * 3 // 4)
        if (best := baselines.best) is not None:
            layout = next(one for one in self._layouts if one.owners == best.placement)
            cut = tuple(map(len, best.stages))
            if cutter.chain(layout, cut).shortfall <= 0:
                self.candidates.append(self._enter(layout, cut, Style.WAVES))
                self.candidates[-1].start_from(best.passes)

    def _enter(self, layout: Layout, cut: tuple[int, ...], style: Style) -> Candidate:
        self._entered.add((layout, cut))
        candidate = Candidate(self._cutter, layout, cut, style, next(self._seeds))
        self._steps_left -= candidate.steps
        return candidate

    def _play(self, round_: _Round, one_percent: int) -> Candidate:
        """Give each candidate that could still lead its share of the round, and return the best."""
        best = min(self.candidates, key=lambda candidate: candidate.time)
        waiting = sorted(self.candidates, key=lambda candidate: candidate.bound)
        percent = round_.tuning + round_.annealing
        reserve = self._steps_left - one_percent * percent
        # Tuning can still change a cut, so a bound that only just loses does not rule it out.
        while waiting := [c for c in waiting if c.bound <= best.time + best.time // 500]:
            share = max(0, self._steps_left - reserve) // len(waiting)
            candidate = waiting.pop(0)
            self._steps_left += candidate.steps
            tuned = (c.greedy for c in self.candidates if not c.is_new and c is not candidate)
            others = sorted(tuned, key=lambda greedy: greedy.time)[:_BORROWED_RULES]
            candidate.tune(share * round_.tuning // percent, others)
            candidate.anneal(share * round_.annealing // percent)
            self._steps_left -= candidate.steps
            best = min(best, candidate, key=lambda one: one.time)
        return best

    def _recut(self, parent: Candidate) -> Iterator[Candidate]:
        for aim, trials in (Aim.EVEN, 0), (Aim.FAST, self._trials), (Aim.EVEN, self._trials):
            chain = self._cutter.balanced(parent.layout, aim, trials, next(self._seeds))
            if chain.bound < parent.time and (parent.layout, chain.cut) not in self._entered:
                yield self._enter(parent.layout, chain.cut, parent.style)


def _steps_for(problem: Problem) -> int:
    """Return the search's steps: few for a small problem, and more for up to 22 ranks."""
    size = min(problem.ranks * problem.microbatches, 64)
    return _STEPS * size**2 // 64**2 * max(12, min(2 * problem.ranks - 4, 40)) // 12
