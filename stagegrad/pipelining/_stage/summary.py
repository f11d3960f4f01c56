"""What a stage did in one step."""

from dataclasses import dataclass
from statistics import mean

from stagegrad._plan.records import Obstacle
from stagegrad._plan.text import Amount
from stagegrad.pipelining._stage.timing import TimedPass


@dataclass(frozen=True)
class StepSummary:
    """One stage's last training step. `str()` gives a short report.

    Attributes:
        stage: The stage's place in the pipeline.
        passes: Each pass with its times, in the order in which they ran.
        deferrable_share: The share of the weight matrices, by size, whose matmuls can wait
            for W. None if no pass was split, or the stage has no such matrix.
        held_bytes: The most that waited for W after any B, over all pending passes.
        finished_early: How many weight passes ran ahead of their turn, for `hold_limit`.
        fused_matmuls: How many matmuls added straight into `.grad`, by `fuse`.
        obstacles: The nodes that do W's work in B, each with a reason and a cure.
    """

    stage: int
    passes: tuple[TimedPass, ...]
    deferrable_share: float | None
    held_bytes: int
    finished_early: int
    fused_matmuls: int
    obstacles: tuple[Obstacle, ...]

    @property
    def weight_share(self) -> float | None:
        """W's share of the time of the split backward passes, or None if none was split."""
        inputs, weights = sum(self._seconds("B")), sum(self._seconds("W"))
        return weights / (inputs + weights) if inputs + weights else None

    def _seconds(self, kind: str) -> list[float]:
        return [timed.end - timed.start for timed in self.passes if timed.kind == kind]

    def __str__(self) -> str:
        times = {kind: self._seconds(kind) for kind in ("F", "B", "W", "B+W")}
        means = (f"{len(t)} {kind} of {1e3 * mean(t):.2f} ms" for kind, t in times.items() if t)
        lines = [f"Stage {self.stage}: {', '.join(means)}"]
        if self.weight_share is not None:
            lines.append(f"W took {self.weight_share:.0%} of the split backward passes' time")
        if self.deferrable_share is not None:
            lines.append(f"{self.deferrable_share:.0%} of the weights' matmuls can wait for W")
        lines.append(f"At most {Amount(self.held_bytes).as_bytes()} waited for W")
        if self.finished_early:
            lines.append(f"{self.finished_early} weight passes ran early to keep to hold_limit")
        lines.append(f"{self.fused_matmuls} matmuls were fused into .grad")
        return "\n  ".join([*lines, *map(described, self.obstacles)])


def described(obstacle: Obstacle) -> str:
    """Say in two sentences what stands in the way, and what to do."""
    return (
        f"{obstacle.node} ({obstacle.count} of them) runs whole, in B: {obstacle.reason}. "
        f"To split it, {obstacle.cure}."
    )
