"""The runtime on stages of our own: what may cross a cut, and how a step may fail."""

import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.orders import one_layer_each, random_schedule
from support.ranks import grid, on_ranks
from support.twins import Twins
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from stagegrad._partition.calls import Carried
from stagegrad.pipelining._runtime.forms import Form
from stagegrad.pipelining._runtime.interpreter import Work
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._runtime.runtime import Runtime
from stagegrad.pipelining._stage.stage import Output, Stage

CPU = torch.device("cpu")


@on_ranks(2)
def test_values_skip_stages_and_every_stage_adds_to_the_loss():
    def forward(index, number, layer, given):
        hidden, skip, tags = given.tensors if given else (x[number], None, None)
        assert given is None or given.note == "n" * 1000
        hidden = layer(hidden).tanh()
        if index == 0:
            skip, tags = hidden.sin().mT, x[number].to(torch.int16)
        if index == last:
            return Output(None, (hidden * skip.mT * tags).sum())
        return Output(Carried((hidden, skip, tags), "n" * 1000), hidden.square().sum())

    for seed in range(6):
        plan, x = random_schedule(seed, 2, 5, 3), 3 * torch.randn(3, 2, 4)
        layers, last = [nn.Linear(4, 4) for _ in plan.stages], len(plan.stages) - 1
        total = 0
        for number in range(3):
            given = None
            for index, layer in enumerate(layers):
                given, loss = forward(index, number, layer, given)
                total = total + loss
        want = torch.autograd.grad(total, [layer.weight for layer in layers])
        own = [index for index, rank in enumerate(plan.placement) if rank == dist.get_rank()]
        stages = [Stage(layers[index], index, last + 1, CPU) for index in own]
        Runtime(stages, plan, Peers(None, CPU)).run(Work(forward, [0] * 3, True))
        torch.testing.assert_close([layers[i].weight.grad for i in own], [want[i] for i in own])


@on_ranks(4)
def test_a_dtensor_crosses_a_cut():
    def wrap(stage):
        styles = ColwiseParallel(use_local_output=False), RowwiseParallel(input_layouts=Shard(-1))
        rank = mesh.get_local_rank("pp")
        return parallelize_module(stage, mesh["dp"], {str(rank): styles[rank]})

    mesh, (x, y) = grid(2), torch.randn(2, 4, 8)
    options = {"group": mesh.get_group("pp"), "wrap": wrap, "schedule": one_layer_each(2, 2)}
    Twins(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), x, y, **options).step(x, y)


def two_layers(first=nn.Linear, **options):
    x, y = torch.randn(12, 5), torch.randn(12, 2)
    model = nn.Sequential(first(5, 7), nn.Linear(7, 2))
    return Twins(model, x, y, schedule=one_layer_each(2, 2, 4), **options), x, y


@on_ranks(2)
def test_a_receive_buffer_that_cannot_be_allocated_fails_the_step_on_every_rank():
    (twins, x, y), allocate = two_layers(), Form.buffer
    for culprit, failing in (0, 1), (0, 4), (1, 1), (1, 3):
        calls, failing = [], failing * (dist.get_rank() == culprit)

        def buffer(*arguments, calls=calls, failing=failing):
            calls.append(None)
            if len(calls) == failing:
                raise torch.OutOfMemoryError("out of memory")
            return allocate(*arguments)

        with (
            mock.patch.object(Form, "buffer", buffer),
            pytest.raises(RuntimeError, match="of memory"),
        ):
            twins.pipeline.step(x, y)
        twins.zero_grad()
        twins.step(x, y)


def test_a_stage_may_ignore_its_input():
    x, model = torch.randn(4, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].register_forward_pre_hook(lambda _, args: args[0].detach())
    twins = Twins(model, x, x, schedule=one_layer_each(2, 1))
    torch.testing.assert_close(twins.pipeline.step(x, x), twins.uncut_loss(x, x, 1))
    torch.testing.assert_close(model[1].weight.grad, twins.uncut[1].weight.grad)
    assert not model[0].weight.grad.any()


class Pruning(nn.Linear):
    def forward(self, x):
        return super().forward(x)[None].expand(1 + int(x[0, 0] > 0), -1, -1)


@on_ranks(2)
def test_shapes_may_depend_on_values():
    twins, x, y = two_layers(Pruning, loss_fn=lambda output, y: F.mse_loss(output.sum(0), y))
    x[0, 0], x[3, 0] = 1, -1
    twins.step(x, y)


@on_ranks(2)
def test_shapes_that_change_for_no_cause_in_sight_are_followed_after_one_error():
    class Repeating(nn.Linear):
        def forward(self, x):
            return super().forward(x).expand(next(copies), -1, -1)

    copies = itertools.repeat(1)
    twins, x, y = two_layers(Repeating, loss_fn=lambda output, y: F.mse_loss(output.mean(0), y))
    copies = itertools.cycle([1, 2])
    with pytest.raises(RuntimeError, match="run the step again"):
        twins.pipeline.step(x, y)
    twins.zero_grad()
    twins.step(x, y)


@on_ranks(2)
def test_after_an_interrupt_the_next_call_says_to_rebuild():
    twins, x, y = two_layers(group=dist.new_group())
    stop = mock.Mock(side_effect=KeyboardInterrupt)
    with mock.patch.multiple(Peers, send=stop, receive=stop), pytest.raises(KeyboardInterrupt):
        twins.pipeline.step(x, y)
    with pytest.raises(RuntimeError, match=r"KeyboardInterrupt.*rebuilt"):
        twins.pipeline.evaluate(x, y)


@pytest.mark.multiprocess
def test_a_pipeline_patches_nothing():
    source = """
import torch
from torch.distributed.pipelining import schedules
from stagegrad.pipelining import Pipeline
state = lambda: (dict(vars(schedules)), schedules.PipelineScheduleMulti.__init__)
before, x, model = state(), torch.ones(2, 2), torch.nn.Sequential(torch.nn.Linear(2, 2))
Pipeline(model, x, target=x, loss_fn=torch.nn.MSELoss(), microbatches=2).step(x, x)
assert state() == before and not torch.distributed.is_initialized()
"""
    subprocess.run([sys.executable, "-c", source], check=True)
