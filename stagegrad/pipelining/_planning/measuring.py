"""Measures a model's layers on all ranks at once, and counts the bytes that stay on each."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stagegrad._partition.calls import Task
from stagegrad._partition.layers import Layers
from stagegrad._partition.trees import size_of
from stagegrad._torch import fsdp
from stagegrad._torch.allocations import is_profiling
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.schedules import Cost, measure

_USABLE = 0.9  # of a device's free memory; the rest is for the allocator's waste and for kernels


def measure_everywhere(
    layers: Layers, task: Task, everyone: Peers, *, fuse: bool, recompute: bool
) -> list[Cost]:
    """Return the same costs on every rank: the median of each time, and the most of each size.

    All ranks measure at once, so that those that share a machine slow each other as in a step.
    """
    loss_only = task._replace(finish=lambda output, target: task.finish(output, target).value)
    with everyone.together():
        arguments = layers.for_measuring(loss_only, recompute) | {"recompute": recompute}
        options = {"device": everyone.device, "fuse": fuse, "progress": everyone.rank == 0}
        costs = _apart_from_profiler(lambda: measure(**arguments, **options), everyone.device)  # type: ignore[arg-type]
    return merged(everyone.gather(costs))


def _apart_from_profiler(work: Callable[[], list[Cost]], device: torch.device) -> list[Cost]:
    """Run on another thread if this one is being profiled, since `measure` needs its own."""
    if not is_profiling():
        return work()
    kind = device.type
    cast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
    with ThreadPoolExecutor(1) as pool:
        found: list[Cost] = pool.submit(cast(work)).result()
    return found


def merged(measurements: Sequence[Sequence[Cost]]) -> list[Cost]:
    """Return each layer's median times and its largest sizes, at the grades that all offer."""

    def merge(costs: Sequence[Cost]) -> Cost:
        found: dict[str, Any] = {"recompute": costs[0].recompute}
        for field in dataclasses.fields(Cost):
            if (join := {float: statistics.median, int: max}.get(field.type)) is not None:  # type: ignore[arg-type]
                found[field.name] = join([getattr(cost, field.name) for cost in costs])  # type: ignore[operator]
        alternatives = tuple(
            merge([cost.by_grade[other.recompute] for cost in costs])
            for other in costs[0].alternatives
            if all(other.recompute in cost.by_grade for cost in costs)
        )
        return Cost(**found, alternatives=alternatives)

    return [merge(column) for column in zip(*measurements, strict=True)]


def resident_bytes(tensors: Iterable[Tensor], optimizer_copies: float) -> int:
    """Return what this rank's part of the tensors takes, with gradients and optimizer state."""
    total = 0.0
    for tensor in tensors:
        total += (size := size_of(tensor))
        if tensor.requires_grad:
            wider = (tensor.grad_dtype or tensor.dtype).itemsize / tensor.dtype.itemsize
            total += size * (wider + optimizer_copies)
    return round(total)


def wrapper_bytes(module: nn.Module) -> int:
    """Return what a stage's wrapper holds during a step, beside its weights and their gradients."""
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    if fsdp.is_sharded(module):  # the weights, gathered, and their gradients, not yet reduced
        return sum(one.numel() * one.element_size() for one in (*module.parameters(), *trained))
    return size_of(trained) if isinstance(module, DistributedDataParallel) else 0


def free_memory(model: nn.Module, device: torch.device) -> int | None:
    """Return what a pipeline may take of an accelerator, on which the model may be already."""
    try:
        free, _ = torch.accelerator.get_memory_info(device)
    except NotImplementedError:  # not every accelerator tells
        return None
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    present = [one for one in (*model.parameters(), *model.buffers()) if one.device == device]
    return int(_USABLE * (free + cached + size_of(present)))
