"""Paired timing, and what asv and the tables need of every benchmark.

Two trials are compared by running them back to back in one process on one
thread, again and again, swapping their order each time. A ratio is the median
of the pairs' ratios, so a machine whose speed drifts affects both sides alike.
"""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

DEVICES = ["cpu", "cuda"]
PAIRING_SECONDS = 1.5
LEAST_PAIRS = 12

# Sets itself up, then returns the seconds that each of its timed parts took.
Trial = Callable[[], Sequence[float]]
Row = list[str | float | None]
_Track = TypeVar("_Track", bound=Callable[..., float])


def open_device(name: str) -> torch.device:
    """Prepare to measure on a device. asv takes NotImplementedError to mean "skip"."""
    if name == "cuda" and not torch.cuda.is_available():
        raise NotImplementedError("there is no CUDA device")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return torch.device(name)


class Benchmark:
    """The base of the asv classes, whose first parameter is the device."""

    unit = "ratio"

    def setup(self, device: str, *parameters: object) -> None:
        self.device = open_device(device)


def unit(name: str) -> Callable[[_Track], _Track]:
    """Tell asv the unit of a figure that is not a ratio."""

    def label(track: _Track) -> _Track:
        vars(track)["unit"] = name
        return track

    return label


@dataclass
class Pairs:
    """The times of a trial's parts, each run beside a baseline's total."""

    runs: list[tuple[Sequence[float], float]]

    def ratio(self, part: int | None = None) -> float:
        """Return the median ratio to the baseline, of one part or of them all."""
        return statistics.median(
            (sum(parts) if part is None else parts[part]) / baseline
            for parts, baseline in self.runs
        )

    def seconds(self, part: int) -> float:
        """Return one part's median time."""
        return statistics.median(parts[part] for parts, _ in self.runs)

    def baseline(self) -> float:
        """Return the baseline's median time in seconds."""
        return statistics.median(baseline for _, baseline in self.runs)


def pair(trial: Trial, baseline: Trial, seconds: float = PAIRING_SECONDS) -> Pairs:
    """Warm both up, then run them in alternating order for about `seconds`."""
    trial()
    baseline()
    runs: list[tuple[Sequence[float], float]] = []
    deadline = time.perf_counter() + seconds
    while len(runs) < LEAST_PAIRS or time.perf_counter() < deadline:
        runs.append((trial(), sum(baseline())))
        total = sum(baseline())
        runs.append((trial(), total))
    return Pairs(runs)


def markdown(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    """Return a table, with numbers to two decimals and None as an empty cell."""

    def cell(value: str | float | None) -> str:
        return "" if value is None else value if isinstance(value, str) else f"{value:.2f}"

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)
