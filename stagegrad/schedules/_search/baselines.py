"""torch's named schedules as candidates, so that a fitted one is never slower."""

import contextlib
from itertools import chain
from typing import NamedTuple

from stagegrad.schedules._named import NAMED, Named
from stagegrad.schedules._pricing import peak_memory, play
from stagegrad.schedules._schedule import Schedule, schedule_of
from stagegrad.schedules._search.cuts import Cutter, Layout
from stagegrad.schedules._stages import lower_bound, stage_sizes, stage_times
from stagegrad.schedules.problem import usual_cuts
from stagegrad.schedules.program import Kind, Order, Program, assemble


class _Lowered(NamedTuple):
    order: Order
    draft: Program  # it takes as long as the finished program, and no more memory


class Baselines:
    """The fastest of the named schedules that were tried, and that fit the memory."""

    def __init__(self, cutter: Cutter) -> None:
        self._cutter = cutter
        self._lowered: dict[tuple[Named, Layout], _Lowered | None] = {}
        self._tried: set[tuple[Layout, tuple[int, ...]]] = set()
        self.best: Schedule | None = None
        self.passes = 0  # in all the orders that were worked out

    def try_even_cuts(self, layout: Layout, to_beat: float) -> None:
        """Try the cuts that people call even, or the one that the layout gives."""
        layers = len(self._cutter.problem.layers)
        for cut in [layout.cut] if layout.cut else usual_cuts(layers, len(layout.owners)):
            self.try_cut(layout, cut, to_beat)

    def try_cut(self, layout: Layout, cut: tuple[int, ...], to_beat: float) -> None:
        """Price the schedules of this layout, but for those that cannot beat the time."""
        cutter, problem, owners = self._cutter, self._cutter.problem, layout.owners
        to_beat = min(to_beat, self.best.time) if self.best else to_beat
        relaxed = cutter.chain(layout, cut, is_relaxed=True)
        if (
            (layout, cut) in self._tried
            or relaxed.shortfall > 0
            or cutter.ticks.seconds(relaxed.bound) > to_beat + cutter.rounding
        ):
            return
        self._tried.add((layout, cut))
        chosen = problem.choosing(cutter.grades(relaxed))
        times, sizes = stage_times(chosen, cut, owners), stage_sizes(chosen, cut, owners)
        for named in reversed(NAMED):  # the likeliest first
            backward = Kind.INPUT if named.splits else Kind.WHOLE
            bound = lower_bound(times, owners, problem.microbatches, backward)
            if not named.suits(owners) or bound >= to_beat:
                continue
            lowered = self._lower(named, layout)
            if not lowered or not cutter.allows(
                peak_memory(lowered.draft, sizes, owners), layout, cut
            ):
                continue
            try:
                if play(lowered.draft, times, is_draft=True).time >= to_beat:
                    continue
            except ValueError:  # a few of torch's orders deadlock at odd sizes
                continue
            schedule = schedule_of(problem, cut, lowered.order, chosen.grades)
            if cutter.allows(schedule.memory, layout, cut):
                self.best, to_beat = schedule, schedule.time

    def _lower(self, named: Named, layout: Layout) -> _Lowered | None:
        if (named, layout) not in self._lowered:
            self._lowered[named, layout] = None
            ranks, microbatches = self._cutter.problem.ranks, self._cutter.problem.microbatches
            with contextlib.suppress(ValueError):  # it does not take this many microbatches
                order = named.order(ranks, len(layout.owners) // ranks, microbatches)
                draft = assemble(chain(*order), layout.owners, microbatches, is_draft=True)
                self._lowered[named, layout] = _Lowered(order, draft)
                self.passes += sum(map(len, order))
        return self._lowered[named, layout]
