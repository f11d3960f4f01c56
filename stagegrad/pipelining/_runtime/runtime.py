"""A rank's stages and their schedule, from one step to the next."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence

import torch

from stagegrad._clock import Clock, Mark
from stagegrad._plan.text import as_time
from stagegrad.pipelining._runtime.forms import Meshes, find_mesh
from stagegrad.pipelining._runtime.interpreter import LABELS, Interpreter, Work
from stagegrad.pipelining._runtime.messages import Headers, ShapeError
from stagegrad.pipelining._runtime.peers import Number, Peers
from stagegrad.pipelining._stage.stage import Stage
from stagegrad.pipelining._stage.timing import MarkedPass, TimedPass, read_passes
from stagegrad.schedules import Schedule
from stagegrad.schedules.program import Instruction, Pass, lower
from stagegrad.schedules.timeline import Panel, draw_timelines

_MOST_KEYS = 4096  # whose headers are remembered


class Runtime:
    """Runs steps. If a pass raises, the step raises on every rank, and the next step is right.

    With `remembers`, a header also serves later steps, so the caller's keys must tell apart all
    that may change a shape. That is for accelerators, where reading a header drains the queue.
    """

    def __init__(
        self,
        stages: Iterable[Stage],
        schedule: Schedule,
        peers: Peers,
        *,
        meshes: Meshes | None = None,
        remembers: bool = False,
        varies: bool = False,
    ) -> None:
        self.stages = {stage.stage_index: stage for stage in stages}
        self._peers, self._clock = peers, Clock(peers.device)
        self._meshes = meshes or functools.partial(find_mesh, stages=list(self.stages.values()))
        self._remembers, self._varies = remembers, varies
        self._headers: Headers = {}
        self._keys: set[object] = set()  # the same on every rank, so that all forget together
        self._last_step: tuple[list[MarkedPass], Mark, Schedule] | None = None
        self._lower(schedule)

    def use(self, schedule: Schedule) -> None:
        """Run another order of the same stages from now on."""
        if schedule is not self.schedule:
            self._lower(schedule)

    def _lower(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._instructions: dict[bool, Sequence[Instruction]] = {}
        # On an accelerator a receive that is posted spins, and takes the device's time.
        options = {"late_receives": self._peers.device.type != "cpu"}
        for has_backward in (False, True):
            program = lower(schedule, has_backward=has_backward, **options)
            self._instructions[has_backward] = program.instructions[self._peers.rank]

    def run(
        self, work: Work, conclude: Callable[[], Sequence[Number]] = tuple, *, is_timed: bool = True
    ) -> list[list[float]]:
        """Run a step, and return each rank's `conclude()`, which is called even after an error."""
        if self._varies:
            work = work._replace(keys=range(len(work.keys)))
        if self._varies or not self._remembers or len(self._keys) > _MOST_KEYS:
            self._forget()
        self._keys.update(work.keys)
        for stage in self.stages.values():
            stage.begin_step(len(work.keys), has_backward=work.has_backward)
        step = Interpreter(self.stages, work, self._peers, self._headers, self._meshes)
        try:
            with self._peers.exchanging():
                with torch.set_grad_enabled(work.has_backward):
                    step.run(self._instructions[work.has_backward])
                failure, rows = self._peers.outcome(step.error, step.error_turn, conclude())
            if failure:
                self._varies |= failure.kind == ShapeError.__name__
                is_own = step.error is not None and failure.rank == self._peers.rank
                raise step.error if step.error and is_own else RuntimeError(str(failure))
        except BaseException:
            self._forget()
            with contextlib.suppress(Exception):  # the first error is the one to report
                for stage in self.stages.values():
                    stage.abandon()
            raise
        if is_timed:
            passes = [one for stage in self.stages.values() for one in stage.passes]
            self._last_step = passes, self._clock.mark(), self.schedule
        return rows

    def _forget(self) -> None:
        self._headers.clear()
        self._keys.clear()

    def timeline(self) -> list[list[TimedPass]]:
        """Return each rank's passes in the last step, in seconds since it began. A collective."""
        if self._last_step is None:
            raise RuntimeError("There is no timeline before a step has finished.")
        passes, end, _ = self._last_step
        # The exchange that ends a step sets the ranks' clocks.
        *own, ended = read_passes([*passes, MarkedPass(0, "", 0, end, end)], self._clock)
        rows = self._peers.gather([_shifted(timed, ended.end) for timed in own])
        first = min(row[0].start for row in rows)
        return [[_shifted(timed, first) for timed in row] for row in rows]

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Save the last step's timeline above the plan's. A collective."""
        rows = self.timeline()
        with self._peers.together():
            if self._peers.rank == 0 and self._last_step:
                kinds = {label: kind for kind, label in LABELS.items()}
                measured = Panel(
                    f"Measured step: {as_time(max(row[-1].end for row in rows))}",
                    [[Pass(p.stage, kinds[p.kind], p.microbatch) for p in row] for row in rows],
                    [[(p.start, p.end) for p in row] for row in rows],
                )
                draw_timelines([measured, self._last_step[2].panel()], path)


def _shifted(timed: TimedPass, origin: float) -> TimedPass:
    times = timed.start - origin, timed.end - origin
    return TimedPass(timed.stage, timed.kind, timed.microbatch, *times)
