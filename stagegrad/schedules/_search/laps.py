"""Cuts in which the stages of each lap are alike, although the laps may differ.

Coarse blocks followed by light slices of an output layer balance best if each kind has laps of its
own. Annealing seldom gets there, since every cut on the way is badly balanced.
"""

from collections.abc import Sequence

import numpy as np

_MOST_ENTRIES = 2**21  # layers squared times ranks. More layers than that are fine enough anyway.
_NEVER = 2**60


class Laps:
    """Every run of layers as one lap, shared equally among the ranks."""

    def __init__(self, times: Sequence[int], ranks: int) -> None:
        self._ranks, self._count = ranks, len(times)
        self._sums = np.cumsum([0, *(time + 1 for time in times)])
        self._costs: np.ndarray | None = None  # by a lap's first layer, and the one after its last
        if ranks * len(times) ** 2 <= _MOST_ENTRIES:
            edges = np.arange(len(times) + 1)
            stages = np.diff(self._sums[self._edges(edges[:, None, None], edges[None, :, None])])
            # Among equals, laps of one size are better.
            slowest = stages.max(axis=-1)
            costs = slowest + (slowest * 256 // self._sums[-1]) * slowest // 1024
            self._costs = np.where(stages.min(axis=-1) > 0, costs, _NEVER)

    def cut(self, laps: int) -> tuple[int, ...] | None:
        """Return the cut for which the laps' slowest stages add up to the least, if any."""
        if self._costs is None:
            return None
        least, firsts = np.array([0] + [_NEVER] * self._count), []
        for _ in range(laps):
            totals = np.minimum(least[:, None] + self._costs, _NEVER)
            least = totals.min(axis=0)
            firsts.append(totals.argmin(axis=0))
        if least[-1] == _NEVER:
            return None
        cut: list[int] = []
        stop = self._count
        for first in reversed(firsts):
            cut[:0] = np.diff(self._edges(first[stop], stop)).tolist()
            stop = first[stop]
        return tuple(cut)

    def _edges(self, first: np.ndarray, stop: np.ndarray | int) -> np.ndarray:
        # A layer goes to the stage whose share holds its middle.
        sums, shares = self._sums, np.arange(self._ranks + 1)
        marks = 2 * sums[first] + 2 * (sums[stop] - sums[first]) * shares // self._ranks
        edges: np.ndarray = np.searchsorted(sums[:-1] + sums[1:], marks)
        return edges
