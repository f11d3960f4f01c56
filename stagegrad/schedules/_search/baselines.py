"""torch's named schedules as candidates, so that a fitted one is never slower."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from stagegrad.schedules._named import NAMED, Named
from stagegrad.schedules._schedule import Schedule, schedule_of
from stagegrad.schedules._search.candidate import coded
from stagegrad.schedules._search.cuts import Cutter, Layout
from stagegrad.schedules._search.peaks import Peaks
from stagegrad.schedules._stages import StageSizes, lower_bound, stage_sizes, stage_times
from stagegrad.schedules.problem import usual_cuts
from stagegrad.schedules.program import Kind, Order


class _Coded(NamedTuple):
    order: Order
    codes: list[int]


class Baselines:
    """The fastest of the named schedules that were tried, and that fit the memory."""

    def __init__(self, cutter: Cutter) -> None:
        self._cutter = cutter
        self._orders: dict[tuple[Named, Layout], _Coded | None] = {}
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
        replay = Peaks(relaxed)  # far quicker than lowering, which few orders are worth
        for named in reversed(NAMED):  # the likeliest first
            backward = Kind.INPUT if named.splits else Kind.WHOLE
            bound = lower_bound(times, owners, problem.microbatches, backward)
            if not named.suits(owners) or bound >= to_beat:
                continue
            found = self._order(named, layout)
            if (
                not found
                or cutter.ticks.seconds(replay.time_of(found.codes)) > to_beat + cutter.rounding
                or not cutter.allows(_least_peaks(found.order, sizes, owners), layout, cut)
            ):
                continue
            try:
                schedule = schedule_of(problem, cut, found.order, chosen.grades)
            except ValueError:  # a few of torch's orders deadlock at odd sizes
                continue
            if schedule.time < to_beat and cutter.allows(schedule.memory, layout, cut):
                self.best, to_beat = schedule, schedule.time

    def _order(self, named: Named, layout: Layout) -> _Coded | None:
        if (named, layout) not in self._orders:
            self._orders[named, layout] = None
            ranks, microbatches = self._cutter.problem.ranks, self._cutter.problem.microbatches
            with contextlib.suppress(ValueError):  # it does not take this many microbatches
                order = named.order(ranks, len(layout.owners) // ranks, microbatches)
                self._orders[named, layout] = _Coded(order, coded(order))
                self.passes += sum(map(len, order))
        return self._orders[named, layout]


def _least_peaks(order: Order, sizes: Sequence[StageSizes], owners: Sequence[int]) -> list[int]:
    """Return each rank's peak without its messages."""
    peaks = []
    for rank, row in enumerate(order):
        own = (stage for stage, owner in zip(sizes, owners, strict=True) if owner == rank)
        peak = held = sum(stage.resident for stage in own)
        for stage, kind, _ in row:
            peak = max(peak, held + sizes[stage].rise[kind])
            held += sizes[stage].change[kind]
        peaks.append(peak)
    return peaks
