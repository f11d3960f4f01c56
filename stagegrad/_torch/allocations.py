"""The reports of the CPU's allocator, in order.

A dispatch mode misses what compiled kernels allocate, and the public profiler writes to stderr.
This can go with the first torch that keeps memory statistics for the CPU; 2.16 does not.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch.autograd import profiler_legacy

_MARK = "stagegrad::mark"


def is_profiling() -> bool:
    """Whether a profiler is running on this thread. There can be only one."""
    return bool(torch.autograd._profiler_enabled())  # type: ignore[attr-defined]


def mark() -> None:
    """Put a None among the changes that are being recorded."""
    with torch.autograd.profiler.record_function(_MARK):
        pass


@contextlib.contextmanager
def recorded_changes() -> Iterator[list[int | None]]:
    """Yield a list, which on exit gets the bytes of this thread's allocations and releases."""
    changes: list[int | None] = []
    config = profiler_legacy.profile(profile_memory=True).config()
    torch.autograd._enable_profiler_legacy(config)  # type: ignore[attr-defined]
    try:
        yield changes
    finally:
        threads = torch.autograd._disable_profiler_legacy()  # type: ignore[attr-defined]
    for events in threads:
        if not any(event.name() == _MARK for event in events):
            continue
        for event in events:
            if str(event.kind()) == "memory_alloc":
                changes.append(event.cpu_memory_usage())
            elif event.name() == _MARK:
                changes.append(None)
