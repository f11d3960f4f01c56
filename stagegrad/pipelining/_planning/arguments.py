"""The arguments of a `Pipeline`: checked, and compared between the ranks."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from stagegrad._engine.arguments import to_flag
from stagegrad._numbers import to_amount, to_count, to_limits
from stagegrad.pipelining._training.inputs import digest
from stagegrad.schedules import Schedule
from stagegrad.schedules.problem import MOST_FORWARDS


@dataclasses.dataclass(frozen=True)
class Settings:
    """What the caller has asked for, apart from the model and the example."""

    loss_fn: Callable[[Any, Any], Any] | None
    count: Callable[[Any, Any], Any] | None
    microbatches: int
    memory: list[int] | None
    device_memory: list[int] | None
    optimizer_copies: float
    cut_at: Any
    recompute: bool
    spread_output: bool
    fuse: bool
    wrap: Callable[[nn.Module], nn.Module] | None
    schedule: Schedule | None

    def checked(self, ranks: int) -> "Settings":
        """Return the settings as their types say, or raise an error that names one."""
        for name in ("loss_fn", "count", "wrap"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} must be callable, not {type(value).__name__}")
        count, schedule = self.microbatches, self.schedule
        if schedule is not None:
            if not isinstance(schedule, Schedule):
                raise TypeError(
                    f"schedule must be a Schedule, such as Schedule.load(path) returns, not "
                    f"{type(schedule).__name__}"
                )
            count = schedule.microbatches if count is None else count
            if (len(schedule.actions), schedule.microbatches) != (ranks, count):
                raise ValueError(
                    f"The schedule is for {len(schedule.actions)} ranks and "
                    f"{schedule.microbatches} microbatches, and there are {ranks} and "
                    f"{count}. Leave it out, to have a new one fitted."
                )
            if schedule.recomputes and self.recompute is False:
                raise ValueError(
                    "The schedule recomputes, and recompute is False. Leave one of the two out."
                )
        return dataclasses.replace(
            self,
            microbatches=to_count(count, "microbatches", MOST_FORWARDS),
            memory=to_limits(self.memory, "memory", ranks),
            device_memory=to_limits(self.device_memory, "device_memory", ranks),
            optimizer_copies=to_amount(self.optimizer_copies, "optimizer_copies", 1000),
            recompute=to_flag(self.recompute, "recompute"),
            spread_output=to_flag(self.spread_output, "spread_output"),
            fuse=to_flag(self.fuse, "fuse"),
        )

    def summary(self, model: nn.Module) -> dict[str, object]:
        """Return what must be the same on every rank."""
        weights = model.named_parameters(remove_duplicate=False)
        shapes = [(name, tuple(w.shape), w.dtype, w.requires_grad) for name, w in weights]
        layers = [type(part).__name__ for part in model.children()]
        schedule = self.schedule
        plan = schedule and (schedule.stages, schedule.actions, schedule.recompute)
        given = {name: "given" if callable(one) else one for name, one in vars(self).items()}
        return given | {
            "model": f"checksum {digest((layers, shapes)):08x}",
            "schedule": plan and f"checksum {digest(plan):08x}",
            "cut_at": self.cut_at and "given",
        }


def refuse_differences(summaries: list[Mapping[str, object]]) -> None:
    """Name the first thing in which a rank differs from the first."""
    for rank, summary in enumerate(summaries):
        for name, value in summary.items():
            if value != summaries[0][name]:
                raise ValueError(
                    f"The ranks disagree on the {name}: rank 0 has {summaries[0][name]}, and rank "
                    f"{rank} has {value}. Give Pipeline the same arguments on every rank."
                )
