"""Reads time and memory at a trial's pauses."""

import time
from collections.abc import Iterator
from typing import TypeAlias

import torch

from stagegrad._clock import Clock
from stagegrad._collector import collector_paused
from stagegrad._torch import allocations
from stagegrad._torch.delays import queue_delay
from stagegrad.schedules._measuring.trial import Reading, Trial

_LEAST_RUNS, _MOST_RUNS = 2, 12
_SECONDS = 0.08  # for which a layer is timed in one round, within those numbers of runs
_LONGEST_DELAY = 0.05  # a warm-up that takes longer has compiled, or waited for the device
_PROBE_BYTES = 4096

Times: TypeAlias = tuple[float, float, float]  # of F, B and W


def time_passes(trial: Trial) -> list[Times]:
    """Return the seconds of a few runs, after one that warms up."""
    clock, began = Clock(trial.device), time.perf_counter()
    list(trial.split())
    delay = min(2 * (time.perf_counter() - began), _LONGEST_DELAY)
    runs: list[Times] = []
    while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and sum(map(sum, runs)) < _SECONDS):
        # In a step the host runs ahead. An idle device would wait for each launch, so it is kept
        # busy until the whole run is queued.
        queue_delay(trial.device, delay)
        marks = [clock.mark() for _ in trial.split()]
        start, forward, seeded, input_pass, end = clock.read(marks)
        first, second = input_pass - seeded, end - input_pass
        if not trial.has_weight_pass:
            first, second = first * trial.has_input_pass, 0.0
        elif not trial.has_input_pass:
            first, second = 0.0, first + second
        runs.append((forward - start, first, second))
    return runs


def check_allocator(device: torch.device) -> None:
    """Refuse an allocator that reports nothing, since every layer would seem to hold nothing."""

    def probe() -> Iterator[None]:
        block = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device)
        yield
        del block
        yield

    message = (
        f"The allocator of {device} does not report its bytes, so layers cannot be measured. Use "
        "torch's own allocator with its cache on, or write each Cost by hand."
    )
    try:
        allocated, freed = read_memory(probe(), device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # as from a pluggable allocator
        raise RuntimeError(message) from error
    if allocated.held - freed.held < _PROBE_BYTES:
        raise RuntimeError(message)


def read_memory(pauses: Iterator[None], device: torch.device) -> list[Reading]:
    """Return what the allocator has handed out at each pause, with its rounding."""
    # A backward pass, even one inside a layer, must stay on this thread. The host's allocations
    # are recorded by thread, and an accelerator's libraries would take new workspaces on another.
    # Older garbage that was freed now would count against what a pass holds.
    with torch.autograd.set_multithreading_enabled(False), collector_paused():
        return _read_host(pauses) if device.type == "cpu" else _read_accelerator(pauses, device)


def _read_accelerator(pauses: Iterator[None], device: torch.device) -> list[Reading]:
    readings, start = [], torch.accelerator.memory_allocated(device)
    torch.accelerator.reset_peak_memory_stats(device)
    for _ in pauses:
        held = torch.accelerator.memory_allocated(device)
        peak = torch.accelerator.max_memory_allocated(device)
        readings.append(Reading(held - start, peak - start))
        torch.accelerator.reset_peak_memory_stats(device)
    return readings


def _read_host(pauses: Iterator[None]) -> list[Reading]:
    with allocations.recorded_changes() as changes:
        for _ in pauses:
            allocations.mark()
    readings, held, peak = [], 0, 0
    for change in changes:
        if change is None:
            readings.append(Reading(held, peak))
            peak = held
        else:
            held += change
            peak = max(peak, held)
    return readings
