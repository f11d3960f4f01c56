"""A pipeline keeps to `memory` and `device_memory`, even when its steps change."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import each
from support.peaks import Peak
from support.ranks import WIDTH, batch, mlp, mse, on_ranks
from support.replicas import Checkpointed
from torch import nn

from stagegrad.pipelining import Pipeline


def least(name, build):
    with pytest.raises(ValueError, match="does not fit") as caught:
        build(**{name: 100})
    return int(re.search(rf"\b{name}=(\d+)", str(caught.value))[1])


def peak_of(pipeline, x, y):
    for weight in pipeline.parameters():
        weight.grad = torch.zeros_like(weight)
    with Peak() as peak:
        pipeline.step(x, target=y)
    return peak.bytes


@each("layer, limit", [(mlp, 60), (Checkpointed, 40)])
@on_ranks(2)
def test_a_step_keeps_to_the_memory(layer, limit):
    def build(**options):
        return Pipeline(model, x, target=y, loss_fn=F.mse_loss, microbatches=16, **options)

    model = nn.Sequential(*(layer() for _ in range(6)))
    x, y = batch(0, rows=16, lengths=(512,))
    smallest = least("memory", build)
    assert smallest < limit * x[0].nbytes
    for memory in (smallest, limit * x[0].nbytes):
        pipeline = build(memory=memory)
        assert peak_of(pipeline, x, y) <= memory
    assert build(memory=memory, schedule=pipeline.schedule).schedule == pipeline.schedule


@each("change", ["longer", "unfrozen", "training", "autocast"])
@on_ranks(2)
def test_a_step_unlike_the_example_is_fitted_again_or_refused(change):
    def build(**options):
        model = nn.Sequential(*(nn.Sequential(mlp(), nn.Dropout()) for _ in range(4)))
        model[:3].requires_grad_(change != "unfrozen")
        with torch.autocast("cpu", enabled=change == "autocast"):
            return Pipeline(model.train(change != "training"), x, target=y, **settings, **options)

    x, y = batch(0, rows=8, lengths=(512,))
    settings, later = {"loss_fn": mse, "microbatches": 8, "recompute": False}, (x, y)
    if change == "longer":
        later = batch(0, rows=8, lengths=(1024,))
    smallest = least("memory", build)
    tight, ample = (build(memory=n * smallest).train().requires_grad_() for n in (1, 4))
    cut = ample.schedule.stages, ample.schedule.placement
    assert peak_of(ample, *later) <= 4 * smallest  # this step measures too, which is in no plan
    assert peak_of(ample, *later) <= ample.schedule.memory[dist.get_rank()] <= 4 * smallest
    assert (ample.schedule.stages, ample.schedule.placement) == cut
    with torch.profiler.profile(), pytest.raises(ValueError, match="does not fit"):
        tight.step(*later)
    assert all(weight.grad is None for weight in tight.parameters())


@on_ranks(2)
def test_device_memory_counts_the_weights():
    def build(**options):
        return Pipeline(model, x, target=x, loss_fn=F.mse_loss, microbatches=4, **options)

    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))
    for layer in model[:2]:  # they take no time, so only their bytes can part them
        layer.table = nn.Parameter(torch.zeros(2**16))
        layer.register_forward_hook(lambda layer, _, output: output + layer.table[0])
    x, table = batch(0)[0], 4 * 2**16
    assert 4 * table < least("device_memory", build) < 8 * table
    assert sum(w.nbytes for w in build(device_memory=7 * table).parameters()) < 2 * table
    assert least("device_memory", lambda **limit: build(optimizer_copies=0, **limit)) < 5 * table
