"""Notes each pass of a stage, with its times, and reports it to whoever asks."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from torch.utils.hooks import RemovableHandle

from stagegrad._clock import Clock, Mark


@dataclass(frozen=True)
class TimedPass:
    """One pass of one stage over one microbatch.

    Attributes:
        stage: The stage's place in the pipeline.
        kind: "F", "B", "W", or "B+W" for a backward pass that was not split.
        microbatch: Its number in the step.
        start: When it began, by `time.perf_counter()`.
        end: When it was over, on the device too.
    """

    stage: int
    kind: str
    microbatch: int
    start: float
    end: float


PassHook: TypeAlias = Callable[[TimedPass], object]


class MarkedPass(NamedTuple):
    """A `TimedPass` whose times have not been read."""

    stage: int
    kind: str
    microbatch: int
    start: Mark
    end: Mark


def read_passes(passes: Sequence[MarkedPass], clock: Clock) -> list[TimedPass]:
    """Return the passes with their times, in the order in which they ran."""
    times = iter(clock.read([mark for one in passes for mark in (one.start, one.end)]))
    timed = (TimedPass(*one[:3], next(times), next(times)) for one in passes)
    return sorted(timed, key=lambda one: one.start)


class PassTimer:
    """The hooks of one stage. With none, it waits for no device."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._hooks: OrderedDict[int, PassHook] = OrderedDict()  # a dict takes no weak reference

    def register(self, hook: PassHook) -> RemovableHandle:
        """Call `hook` after each pass, until the handle's `remove()`."""
        if not callable(hook):
            raise TypeError(f"hook must be callable, not {type(hook).__name__}")
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def mark(self) -> Mark:
        """Note the start or the end of a pass."""
        return self._clock.now() if self._hooks else self._clock.mark()

    def report(self, marked: MarkedPass) -> None:
        """Tell the hooks of a pass that has just ended."""
        if self._hooks:
            (timed,) = read_passes([marked], self._clock)
            for hook in list(self._hooks.values()):
                hook(timed)
