"""Shares the search's steps among layouts and cuts, in rounds that drop the slower ones.

Each number of stages first has a search of its own, which nothing else affects. So asking for one
of them cannot give a faster schedule than leaving it open. The best of each then go on together.

In the same way the layers are first searched as they are given, and only then with their grades
open. So offering alternatives cannot give a slower schedule than leaving them out.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from stagegrad.schedules._cost import GRADES
from stagegrad.schedules._schedule import Schedule
from stagegrad.schedules._search.baselines import Baselines
from stagegrad.schedules._search.candidate import Candidate, Plan
from stagegrad.schedules._search.chain import Chain
from stagegrad.schedules._search.cuts import Budget, Cutter, Layout
from stagegrad.schedules._search.cutting import Aim
from stagegrad.schedules._search.greedy import Style
from stagegrad.schedules._search.savings import least_grade
from stagegrad.schedules.problem import Problem

# A step is the work of weighing one stage's next pass.
_STEPS = 135_000_000  # for 8 ranks, in the search of all sizes together
_SEPARATE_PERCENT = 110  # of that, for the separate searches between them
_LEAST_PERCENT = 20  # for one of them, or finer layers, with more sizes, would plan worse
_GRADED_PERCENT = 80  # of the steps, for the search with the grades open
_SKETCH_PERCENT = 15
_TIGHTNESS = (50, 64, 45, 72, 57)  # for the first cuts, and then in turn. See `cutting.improve`.
_NAMED_STEPS = 300  # for each pass of one of torch's orders
_STYLES = tuple(Style)
_CUT_TRIALS = 10_000
_BORROWED_RULES = 6
_TIE = 1e-13  # times this close are equal, and then less recomputation wins, then fewer stages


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
_SKETCH_ROUNDS = (
    _Round(tuning=40, annealing=5, survivors=4, recut=0),
    _Round(tuning=25, annealing=10, survivors=1, recut=0),
    _Round(tuning=10, annealing=10, survivors=1, recut=0),
)


def cutters_for(problem: Problem, budget: Budget, grades: Sequence[str] | None) -> list[Cutter]:
    """Return one for each search: of the grades that are set, and then of open ones."""
    if grades is not None:
        return [Cutter(problem, budget, grades)]
    fixed = dict.fromkeys([tuple(map(least_grade, problem.layers)), problem.grades])
    cutters = [Cutter(problem, budget, one) for one in fixed]
    if budget.memory is None and budget.device_memory is None:
        return cutters
    free = Cutter(problem, budget, None)
    return [*cutters, free] if free.chooses else cutters


def search(cutters: Sequence[Cutter], layouts: Sequence[Layout], sizes: int) -> Schedule | None:
    """Return the fastest schedule that fits. `sizes` is how many numbers of stages are possible."""
    found: list[Plan | Schedule] = []
    winners: list[Candidate] = []
    for cutter in cutters:
        found += _search(cutter, cutters[0], layouts, sizes, winners)
    close = _best_time(found) + 2 * cutters[0].rounding
    schedules = [
        one.schedule() if isinstance(one, Plan) else one for one in found if one.time <= close
    ]
    tied = [one for one in schedules if one.time * (1 - _TIE) <= _best_time(schedules)]
    return min(tied, key=lambda one: sum(map(GRADES.index, one.recompute)), default=None)


def sketch(cutter: Cutter, layouts: Sequence[Layout]) -> float:
    """Return the time of the fastest schedule that a short search finds, or infinity."""
    steps = _steps_for(cutter.problem) * _SKETCH_PERCENT // 100
    short = _Search(cutter, layouts, steps, first_seed=1)
    short.enter_layouts(styles=[Style.EAGER])
    return _best_time(short.run(_SKETCH_ROUNDS, to_beat=0))


def _search(
    cutter: Cutter, plain: Cutter, layouts: Sequence[Layout], sizes: int, winners: list[Candidate]
) -> list[Plan | Schedule]:
    """Return the best of each size and of all, which joins the `winners` of earlier searches."""
    problem, finalists = cutter.problem, []
    found: list[Plan | Schedule] = []
    steps = _steps_for(problem) * (_GRADED_PERCENT if cutter.chooses else 100) // 100
    share = min(steps, steps * _SEPARATE_PERCENT // (100 * sizes))
    if not cutter.chooses:
        share = max(share, steps * _LEAST_PERCENT // 100)
    groups = [list(same) for _, same in itertools.groupby(layouts, lambda one: len(one.owners))]
    for group in groups:
        passes = 2 * len(group[0].owners) * problem.microbatches / problem.ranks
        if cutter.ideal + passes * problem.overhead < _best_time(found) + cutter.rounding:
            separate = _Search(cutter, group, share, first_seed=1)
            separate.enter_layouts(plain if cutter.chooses else None)
            found += separate.run(_SEPARATE_ROUNDS, _best_time(found))
            finalists += separate.candidates
    if len(groups) > 1 and finalists:
        joint = _Search(cutter, layouts, steps, first_seed=1000)
        joint.candidates = finalists
        for winner in winners if cutter.chooses else ():
            joint.adopt(winner)
        found += joint.run(_JOINT_ROUNDS, _best_time(found))
        winners.append(joint.candidates[0])
    return found


def _best_time(found: Iterable[Plan | Schedule]) -> float:
    return min((one.time for one in found), default=math.inf)


class _Search:
    """Candidates that share a number of steps."""

    def __init__(
        self, cutter: Cutter, layouts: Sequence[Layout], steps: int, first_seed: int
    ) -> None:
        self._cutter, self._layouts, self._steps_left = cutter, layouts, steps
        self._baselines = Baselines(cutter)
        layers = len(cutter.problem.layers)
        affordable = _CUT_TRIALS * max(80, 8 * cutter.problem.ranks, layers // 4) // layers
        self._trials = min(_CUT_TRIALS, 20 * layers**2, affordable)
        self._seeds = itertools.count(first_seed)
        self._tightness = itertools.cycle(_TIGHTNESS[::-1] if cutter.chooses else [100])
        self._entered: set[tuple[Layout, tuple[int, ...], tuple[int, ...]]] = set()
        self.candidates: list[Candidate] = []

    def enter_layouts(
        self, searched: Cutter | None = None, styles: Sequence[Style] = _STYLES
    ) -> None:
        """Start with a cut of each layout that has one that fits, in every style.

        One that recomputes nothing is left out if the `searched` cutter had its like.
        """
        cutter = self._cutter
        for layout in self._layouts:
            chain = cutter.start(layout, self._trials, _TIGHTNESS[0] if cutter.chooses else 100)
            if chain is None:
                continue
            if searched and not any(chain.taken) and searched.start(layout, self._trials):
                continue
            self.candidates += [self._enter(layout, chain, style) for style in styles]
            if cut := cutter.by_laps(layout):
                chain = self._graded(layout, cut, _TIGHTNESS[1] if cutter.chooses else 100)
                if chain.shortfall <= 0 and not self._has(layout, chain):
                    self.candidates.append(self._enter(layout, chain, Style.EAGER))
                    if not cutter.chooses and Style.WAVES in styles:
                        # Waves need stages that are alike. Tuning would lose those early, by luck.
                        fixed = layout._replace(cut=cut)
                        self.candidates.append(self._enter(fixed, chain, Style.WAVES))

    def adopt(self, other: Candidate) -> None:
        """Go on with another search's candidate, which may need only a little recomputation."""
        chain = self._cutter.chain(other.layout, other.greedy.chain.cut)
        if chain.shortfall <= 0:
            self.candidates.append(candidate := self._enter(other.layout, chain, other.style))
            candidate.greedy.learn(other.greedy)
            candidate.is_new = False

    def run(self, rounds: Sequence[_Round], to_beat: float) -> list[Plan | Schedule]:
        """Return the fastest that fit. Those of torch's that cannot beat the time are left out."""
        cutter, baselines = self._cutter, self._baselines
        to_beat += cutter.rounding
        if not self.candidates:  # a chain sets aside a little more than some orders need
            for layout in () if cutter.chooses else self._layouts:
                baselines.try_even_cuts(layout, to_beat)
            return [baselines.best] if baselines.best else []
        for number, round_ in enumerate(rounds):
            if round_.tries_baselines and not cutter.chooses:
                self._try_baselines()
            percent_left = sum(later.tuning + later.annealing for later in rounds[number:])
            best = self._play(round_, max(0, self._steps_left) // percent_left)
            # One that is far from its bound has more to gain.
            self.candidates.sort(key=lambda c: (c is not best, 6 * c.time + c.bound))
            del self.candidates[round_.survivors :]
            for parent in self.candidates[: round_.recut]:
                self.candidates += self._recut(parent)
        plan = self.candidates[0].finish()
        if not cutter.chooses:
            baselines.try_cut(plan.layout, plan.cut, min(to_beat, plan.time + cutter.rounding))
        return [plan, baselines.best] if baselines.best else [plan]

    def _try_baselines(self) -> None:
        cutter, baselines = self._cutter, self._baselines
        to_beat = cutter.ticks.seconds(self.candidates[0].time) + cutter.rounding
        for layout in reversed(self._layouts):
            baselines.try_even_cuts(layout, to_beat)
        self._steps_left -= min(_NAMED_STEPS * baselines.passes, self._steps_left * 3 // 4)
        if (best := baselines.best) is not None:
            layout = next(one for one in self._layouts if one.owners == best.placement)
            chain = cutter.chain(layout, tuple(map(len, best.stages)))
            if chain.shortfall <= 0:
                self.candidates.append(self._enter(layout, chain, Style.WAVES))
                self.candidates[-1].start_from(best.passes)

    def _has(self, layout: Layout, chain: Chain) -> bool:
        return (layout, chain.cut, chain.taken) in self._entered

    def _enter(self, layout: Layout, chain: Chain, style: Style) -> Candidate:
        self._entered.add((layout, chain.cut, chain.taken))
        candidate = Candidate(self._cutter, layout, chain, style, next(self._seeds))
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
        cutter, layout = self._cutter, parent.layout
        for aim, trials in (Aim.EVEN, 0), (Aim.FAST, self._trials), (Aim.EVEN, self._trials):
            tightness = next(self._tightness)
            if cutter.chooses and not trials:
                chain = self._graded(layout, parent.greedy.chain.cut, tightness)
            else:
                chain = cutter.balanced(layout, aim, trials, next(self._seeds), tightness)
            if chain.bound < parent.time and not self._has(layout, chain):
                yield self._enter(layout, chain, parent.style)

    def _graded(self, layout: Layout, cut: tuple[int, ...], tightness: int) -> Chain:
        """Return a cut as it is, with grades to suit it."""
        fixed, seed = layout._replace(cut=cut), next(self._seeds)
        return self._cutter.balanced(fixed, Aim.FAST, self._trials // 3, seed, tightness)


def _steps_for(problem: Problem) -> int:
    """Return the search's steps: few for a small problem, and more for up to 17 ranks."""
    size = min(problem.ranks * problem.microbatches, 64)
    return _STEPS * size**2 // 64**2 * max(12, min(2 * problem.ranks - 4, 30)) // 12
