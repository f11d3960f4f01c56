"""The arguments of a `Pipeline`: checked, compared between the ranks, and turned into a plan."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stagegrad._engine.arguments import to_flag
from stagegrad._numbers import to_count, to_limits
from stagegrad._partition.language import LanguageLayers, is_language_model
from stagegrad._partition.layers import Layers
from stagegrad._partition.sequential import SequentialLayers
from stagegrad._partition.trees import size_of, tensors_in
from stagegrad.pipelining._planning.fitting import Limits, checked, fit_within, measure_everywhere
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._training.batches import Batch
from stagegrad.pipelining._training.local import weights_by_name
from stagegrad.schedules import Schedule
from stagegrad.schedules.problem import MOST_FORWARDS, check_size


def scalar_loss(loss_fn: Callable[[Any, Any], Any], output: Any, target: Any) -> Tensor:
    """Return a microbatch's loss, or say what is wrong with it."""
    loss = loss_fn(output, target)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return a scalar tensor, not {found}")
    return loss


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller has asked for, as yet unchecked."""

    model: nn.Module
    example: Batch
    loss_fn: Any
    microbatches: Any
    memory: Any
    fuse: Any
    wrap: Any
    schedule: Any

    def plan(self, peers: Peers) -> tuple[Layers, Schedule]:
        """Return the model's layers and their schedule, or raise on every rank."""
        has_replicas = self.wrap is not None and self.schedule is None and dist.is_initialized()
        everyone = Peers(None, peers.device) if has_replicas else peers
        with peers.together():
            count, memory = self._check(peers)
            summary = self._summary(count, memory, peers)
        _refuse_differences(peers.gather(summary | {"example's shapes": self.example.form()}))
        if everyone.size > peers.size:
            _refuse_differences(everyone.gather(summary))
        with everyone.together():
            x, target, kwargs = self.example.split(count)[0]
            layers = self._layers(x, kwargs, peers.device)
            check_size(layers.count, peers.size, count)
        brought = [t for t in tensors_in(tuple(self.example)) if t.device != peers.device]
        room = Limits(memory, None, max(everyone.gather(size_of(brought))))
        if self.schedule is not None:
            if (planned := self.schedule.stages[-1][-1] + 1) != layers.count:
                raise ValueError(
                    f"The schedule is for {planned} layers, and the model has {layers.count}. A "
                    "language model has two more than its blocks."
                )
            return layers, checked(self.schedule, self.schedule.problem.layers, room)
        loss_fn = _MeasuredLoss(self.loss_fn, layers.output_of)
        costs, link = measure_everywhere(layers, target, loss_fn, self.fuse, peers, everyone)
        return layers, fit_within(costs, peers.size, count, link, room, self._tied_bytes(layers))

    def _check(self, peers: Peers) -> tuple[int, list[int] | None]:
        """Return the number of microbatches, and each rank's limit."""
        to_flag(self.fuse, "fuse")
        for name, value in ("loss_fn", self.loss_fn), ("wrap", self.wrap or callable):
            if not callable(value):
                raise TypeError(f"{name} must be callable, not {type(value).__name__}")
        if not isinstance(self.example.kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not {type(self.example.kwargs).__name__}")
        count, schedule = self.microbatches, self.schedule
        if schedule is not None:
            if not isinstance(schedule, Schedule):
                raise TypeError(
                    f"schedule must be a Schedule, such as Schedule.load(path) returns, not "
                    f"{type(schedule).__name__}"
                )
            count = schedule.microbatches if count is None else count
            if (len(schedule.actions), schedule.microbatches) != (peers.size, count):
                raise ValueError(
                    f"The schedule is for {len(schedule.actions)} ranks and "
                    f"{schedule.microbatches} microbatches, and there are {peers.size} and "
                    f"{count}. Leave it out, to have a new one fitted."
                )
        memory = to_limits(self.memory, "memory", peers.size)
        return to_count(count, "microbatches", MOST_FORWARDS), memory

    def _summary(self, count: int, memory: list[int] | None, peers: Peers) -> dict[str, object]:
        weights = self.model.named_parameters(remove_duplicate=False)
        model = [(name, tuple(w.shape), w.dtype, w.requires_grad) for name, w in weights]
        layers = [type(part).__name__ for part in self.model.children()]
        plan = self.schedule and (self.schedule.stages, self.schedule.actions)
        return {
            "number of ranks": peers.size,
            "microbatches": count,
            "memory": memory,
            "model": f"checksum {zlib.crc32(repr((layers, model)).encode()):08x}",
            "schedule": plan and f"checksum {zlib.crc32(repr(plan).encode()):08x}",
            "fuse": self.fuse,
            "wrap": self.wrap and "given",
        }

    def _layers(self, x: Any, kwargs: Mapping[str, Any], device: torch.device) -> Layers:
        if isinstance(self.model, nn.Sequential):
            return SequentialLayers(self.model, x, kwargs, device)
        if is_language_model(self.model):
            return LanguageLayers(self.model, x, kwargs, device)
        raise TypeError(
            f"Pipeline cuts an nn.Sequential or a transformers causal language model, and "
            f"{type(self.model).__name__} is neither. Put its layers in an nn.Sequential."
        )

    def _tied_bytes(self, layers: Layers) -> int:
        tied = [
            self.model.get_parameter(names[0])
            for names in weights_by_name(self.model)
            if {0, layers.count - 1} <= {layer for name in names for layer in layers.users_of(name)}
        ]
        return size_of([weight for weight in tied if weight.requires_grad])


class _MeasuredLoss(nn.Module):
    """A module, so that `measure` leaves no trace in a loss that is one."""

    def __init__(self, loss_fn: Any, output_of: Callable[[Any], Any]) -> None:
        super().__init__()
        self.loss_fn, self._output_of = loss_fn, output_of

    def forward(self, measured: Any, target: Any) -> Tensor:
        return scalar_loss(self.loss_fn, self._output_of(measured), target)


def _refuse_differences(summaries: list[dict[str, object]]) -> None:
    for rank, summary in enumerate(summaries):
        for name, value in summary.items():
            if value != summaries[0][name]:
                raise ValueError(
                    f"The ranks disagree on the {name}: rank 0 has {summaries[0][name]}, and rank "
                    f"{rank} has {value}. Give Pipeline the same arguments on every rank."
                )
