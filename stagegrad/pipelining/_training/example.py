"""Tries a model on the example: how it is cut, how a batch is divided, and how its loss weighs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from stagegrad._partition.calls import Task
from stagegrad._partition.layers import Layers, cut_model
from stagegrad.pipelining._training.batches import Batch, Divider
from stagegrad.pipelining._training.calls import Caller
from stagegrad.pipelining._training.inputs import InputGradients, form_of, on_device
from stagegrad.pipelining._training.weighing import Weighing


class Model(NamedTuple):
    """What the example has shown of a model."""

    layers: Layers
    caller: Caller
    divider: Divider
    weighing: Weighing


class Example(NamedTuple):
    """The example's largest microbatch."""

    task: Task
    form: Any


def study(
    model: nn.Module,
    batch: Batch,
    device: torch.device,
    *,
    loss_fn: Callable[[Any, Any], Any] | None,
    count: Callable[[Any, Any], Any] | None,
    microbatches: int,
    cut_at: Any,
    planned: int | None,
    slices: int,
) -> tuple[Model, Example]:
    """Return what the first reading of the example gives under which the model runs.

    Sizes alone cannot tell whether a mask's first dimension is the batch or a length that equals
    it. But a model takes only one of the two, unless a microbatch of one row is broadcast.
    """
    if not isinstance(batch.kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict, not {type(batch.kwargs).__name__}")
    caller, batch = Caller(model, loss_fn), on_device(batch, device)
    caller.check(batch)
    if batch.target is not None and loss_fn is None and count is None:
        raise TypeError(
            "target is given, but no loss_fn. A model's own loss takes its labels in x."
        )

    def task_of(microbatch: Batch) -> Task:
        return caller.task(InputGradients([microbatch]).microbatches[0], caller.loss_of)

    def attempt(divider: Divider) -> tuple[Model, Example]:
        parts, _ = divider.split(batch)
        largest = max(parts, key=Batch.size)
        layers = cut_model(model, task_of(largest), device, cut_at, planned, slices)
        weighing = Weighing(
            layers,
            list(map(task_of, parts)),
            lambda number: task_of(divider.doubled(batch, number)),
            count,
            microbatches,
        )
        return Model(layers, caller, divider, weighing), Example(task_of(largest), form_of(largest))

    usual, *others = Divider.candidates(batch, microbatches, caller.main_input)
    has_one_row = 1 in usual.split(batch)[1]
    found = first_error = None
    for divider in (usual, *others):
        try:
            result = attempt(divider)
        except Exception as error:
            first_error = first_error or error
        else:
            if result[0].weighing.is_sure or not has_one_row:
                return result
            found = found or (result if divider is usual else None)
    if found is not None:
        return found
    if first_error is not None and usual.divides_all:
        raise first_error
    cause = f"{type(first_error).__name__}: {first_error}"
    raise ValueError(f"The example failed with {cause}\n{usual.described()}") from first_error
