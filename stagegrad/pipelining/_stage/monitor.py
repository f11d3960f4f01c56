"""Keeps the figures of a stage's step, and warns of a split that does not pay."""

import warnings
from dataclasses import dataclass, field

from torch import nn

from stagegrad._clock import Clock
from stagegrad._engine.core import DEFERS
from stagegrad._plan.text import Amount
from stagegrad.pipelining._stage.diagnosis import Diagnosis, Kept, diagnose, measure_kept
from stagegrad.pipelining._stage.microbatch import Microbatch
from stagegrad.pipelining._stage.summary import StepSummary, described
from stagegrad.pipelining._stage.timing import MarkedPass, read_passes

_SEVERAL_TIMES = 3


@dataclass(slots=True)
class Figures:
    """The running figures of one step."""

    passes: list[MarkedPass] = field(default_factory=list)
    held_bytes: int = 0
    finished_early: int = 0
    fused_matmuls: int = 0
    was_split: bool = False


class Monitor:
    """What one stage knows of its own steps."""

    def __init__(self, stage: int, clock: Clock) -> None:
        self.figures = Figures()
        self.kept = Kept()
        self.warned: set[str] = set()  # the stages of a schedule share one
        self._stage, self._clock = stage, clock
        self._diagnosis = Diagnosis()
        self._signature: object = None  # of the graph that was last looked at
        self._is_new = False

    def look_at(self, microbatch: Microbatch, module: nn.Module, *, must_be_exact: bool) -> None:
        """Study a step's first split pass, or each if `must_be_exact`, unless it is as before."""
        if self.figures.was_split and not must_be_exact:
            return
        self.figures.was_split = True
        signature = id(module), microbatch.signature(with_shapes=self._stage == 0)
        if signature != self._signature:
            self._signature, self._is_new = signature, True
            self.kept = measure_kept(microbatch.backward, module)
            # The first stage's B does nothing, so nothing is in the way.
            whole = Diagnosis((), 1.0)
            self._diagnosis = diagnose(microbatch.backward, module) if self._stage else whole

    def look_again(self, microbatch: Microbatch, module: nn.Module) -> None:
        """Study a new graph after its B, if only that shows which matmuls could not wait."""
        core = microbatch.backward.core
        if self._is_new and self._stage and core.stages_left and core.traits & DEFERS:
            self._diagnosis = diagnose(microbatch.backward, module)

    def after_input_pass(self, held: int, held_by_all: int, *, has_limit: bool) -> None:
        """Note what waits for W, and warn once of each thing that is amiss."""
        self.figures.held_bytes = max(self.figures.held_bytes, held_by_all)
        if not self._is_new or self._stage == 0:
            return
        self._is_new = False
        obstacles, share = self._diagnosis
        if share is not None and share < 0.5:
            self._warn(
                "obstacles",
                f"In stage {self._stage}, {1 - share:.0%} of the weights' matmuls cannot wait for "
                f"W, so the split gains little. {' '.join(map(described, obstacles))}",
            )
        kept = self.kept.by_nodes + self.kept.by_checkpoints
        if not has_limit and self.kept.may_recompute and held >= _SEVERAL_TIMES * kept > 0:
            self._warn(
                "memory",
                f"Under checkpointing, each microbatch of stage {self._stage} holds "
                f"{Amount(held).as_bytes()} from B until W, {held / kept:.0f} times what it held "
                "after F, and a schedule may keep many waiting. Give the stage a hold_limit.",
            )

    def _warn(self, subject: str, message: str) -> None:
        if subject not in self.warned:
            self.warned.add(subject)
            warnings.warn(f"{message} See stage.summary().", stacklevel=1)

    def summary(self) -> StepSummary | None:
        """Return the figures as they stand, or None before any pass."""
        figures = self.figures
        if not figures.passes:
            return None
        obstacles, share = self._diagnosis if figures.was_split else Diagnosis()
        return StepSummary(
            stage=self._stage,
            passes=tuple(read_passes(figures.passes, self._clock)),
            deferrable_share=share,
            held_bytes=figures.held_bytes,
            finished_early=figures.finished_early,
            fused_matmuls=figures.fused_matmuls,
            obstacles=obstacles,
        )
