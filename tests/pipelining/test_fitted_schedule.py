"""FittedSchedule gives one process's gradients on any schedule, in bounded memory."""

import copy
import functools
import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from support import each
from support.orders import random_schedule
from support.peaks import Peak
from support.ranks import WIDTH, Pipeline, batch, grid, mlp, mse, on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from stagegrad.pipelining import FittedSchedule, PipelineStage
from stagegrad.schedules import Cost, simulate

CPU = torch.device("cpu")


class Fitted(Pipeline):
    """A rank's share of a model that has one layer for each of the plan's."""

    def __init__(self, plan, layer=mlp, *, wrap=None, loss=mse, **options):
        self.mesh, self.microbatches = grid(len(plan.actions)), plan.microbatches
        self.loss = loss
        torch.manual_seed(0)
        self.plain = [nn.Sequential(*(layer() for _ in layers)) for layers in plan.stages]
        own = [i for i, rank in enumerate(plan.placement) if rank == self.mesh.get_local_rank("pp")]
        self.modules = {index: copy.deepcopy(self.plain[index]) for index in own}
        options["group"] = self.mesh.get_group("pp")
        self.stages = [
            PipelineStage(wrap(module) if wrap else module, index, len(self.plain), CPU, **options)
            for index, module in self.modules.items()
        ]
        self.schedule = FittedSchedule(self.stages, plan, loss_fn=loss)


def named(name, ranks=2, microbatches=4):
    return simulate([Cost(1, 1, 1, 1, 1)] * 2 * ranks, ranks, microbatches, name)


def run_random_schedules(seeds):
    for seed in seeds:
        plan = random_schedule(seed, dist.get_world_size(), 7, 1 + seed % 4)
        pipeline = Fitted(plan, dynamic_shapes=seed % 2 == 1, hold_limit=[None, 300][seed % 3 == 0])
        for step in range(2):  # they add up
            length = (2 + step * (seed % 2),)
            data = functools.partial(batch, rows=2 * plan.microbatches, lengths=length)
            pipeline.step_both(data, step)
            pipeline.assert_gradients()
            pipeline.assert_evaluates(*data(step))


@on_ranks(2)
def test_random_schedules_on_two_ranks():
    run_random_schedules(range(12))


@on_ranks(4)
def test_random_schedules_on_four_ranks():
    run_random_schedules(range(20, 26))


@on_ranks(2)
def test_losses_and_outputs_come_in_the_order_of_the_microbatches():
    pipeline, (x, y), losses = Fitted(random_schedule(3, 2, 4, 4)), batch(0), []
    output = pipeline.schedule.step(*[x][: pipeline.stages[0].is_first], target=y, losses=losses)
    if pipeline.stages[-1].is_last:
        want = nn.Sequential(*pipeline.plain)(x)
        torch.testing.assert_close(output, want)
        torch.testing.assert_close(losses, list(map(mse, want.chunk(4), y.chunk(4))))


@each("wrapper", ["ddp", "fsdp", "fsdp of blocks"])
@on_ranks(4)
def test_data_parallelism(wrapper):
    replicas = grid(2)["dp"]

    def wrap(module):
        if wrapper == "ddp":
            return DistributedDataParallel(module, process_group=replicas.get_group())
        for block in module if wrapper == "fsdp of blocks" else ():
            fully_shard(block, mesh=replicas)
        return fully_shard(module, mesh=replicas)

    for seed in range(3):
        pipeline = Fitted(random_schedule(seed, 2, 6, 4), wrap=wrap)
        pipeline.assert_like_one_process()
        pipeline.assert_evaluates(*batch(0))
        pipeline.assert_like_one_process(steps=1)


@each("order, how", [("1F1B", "step"), ("ZBVZeroBubble", "step"), ("1F1B", "eval")])
@on_ranks(2)
def test_the_peak_does_not_grow_with_the_microbatches(order, how):
    peaks = []
    for count in (8, 32):
        pipeline = Fitted(named(order, microbatches=count))
        x, y = batch(0, rows=count, lengths=(512,))
        run = functools.partial(getattr(pipeline.schedule, how), target=y, return_outputs=False)
        with Peak() as peak:
            run(*[x][: pipeline.stages[0].is_first])
        peaks.append(peak.bytes)
    assert peaks[1] < peaks[0] + x[0].nbytes / 8


class Brittle(nn.Linear):
    """Fails at the nth of its rank's forward, input and weight passes."""

    fuse = -1

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    @classmethod
    def tick(cls, *_):
        cls.fuse -= 1
        if cls.fuse == 0:
            raise KeyError("burnt")

    def forward(self, x):
        self.tick()
        weight = self.weight * 1
        y = nn.functional.linear(x, weight, self.bias)
        for tensor in (y, weight) if y.requires_grad else ():
            tensor.register_hook(self.tick)
        return y


@each("dynamic_shapes", [False, True])
@on_ranks(2)
def test_every_rank_hears_of_a_failure_and_the_next_step_is_right(dynamic_shapes):
    pipeline = Fitted(named("ZBVZeroBubble"), Brittle, dynamic_shapes=dynamic_shapes)
    for step, fuse in enumerate(range(1, 25)):
        data = functools.partial(batch, lengths=(2 + step % 3 * dynamic_shapes,))
        culprit = step % 2
        Brittle.fuse = fuse if dist.get_rank() == culprit else -1
        with pytest.raises((KeyError, RuntimeError)) as caught:
            pipeline.step(*data(0))
        if dist.get_rank() != culprit:
            assert f"Rank {culprit} failed with KeyError: 'burnt'" in str(caught.value)
        pipeline.assert_like_one_process(data, steps=1)


@on_ranks(2)
def test_a_missing_target_or_an_uneven_batch_is_an_error_on_every_rank():
    pipeline, (x, _) = Fitted(named("1F1B")), batch(0)
    with pytest.raises((ValueError, RuntimeError), match="must pass target="):
        pipeline.step(x, None)
    pipeline.assert_like_one_process(functools.partial(batch, rows=16))
    with pytest.raises(RuntimeError, match="run the step again"):
        pipeline.step(*batch(0, rows=7))
    pipeline.assert_like_one_process(functools.partial(batch, rows=7))


@on_ranks(2)
def test_uneven_microbatches_with_dynamic_shapes():
    pipeline = Fitted(named("ZBVZeroBubble"), dynamic_shapes=True)
    pipeline.assert_like_one_process(functools.partial(batch, rows=7))


@on_ranks(2)
def test_a_dw_builder_takes_the_place_of_the_weight_pass():
    calls = []
    pipeline = Fitted(named("ZBVZeroBubble"), dw_builder=lambda: lambda: calls.append("W"))
    pipeline.assert_like_one_process(steps=1)
    assert len(calls) == 4 * len(pipeline.stages)


@on_ranks(2)
def test_stages_of_a_traced_model():
    pipeline = Fitted(plan := named("ZBVZeroBubble"))
    pipeline.build_schedule = lambda: None
    pipeline.trace(batch(0)[0][:2])
    pipeline.schedule = FittedSchedule(pipeline.stages, plan, loss_fn=mse)
    pipeline.assert_like_one_process()


@on_ranks(2)
def test_the_timeline_has_every_rank_s_passes_and_is_drawn():
    plan = named("ZBVZeroBubble")
    pipeline = Fitted(plan)
    with pytest.raises(RuntimeError, match="no timeline"):
        pipeline.schedule.timeline()
    pipeline.step(*batch(0))
    rows = pipeline.schedule.timeline()
    spelled = [[f"{p.stage}{p.kind}{p.microbatch}".replace("B", "I") for p in row] for row in rows]
    assert spelled == [list(row) for row in plan.actions]
    for row in rows:
        times = [time for timed in row for time in (timed.start, timed.end)]
        assert times == sorted(times)
    assert min(row[0].start for row in rows) == 0
    with tempfile.TemporaryDirectory() as folder:
        pipeline.schedule.draw(f"{folder}/step.svg")
        assert os.listdir(folder) == ["step.svg"][: dist.get_rank() == 0]


@on_ranks(2)
def test_stages_and_schedules_that_do_not_match_are_refused():
    rank, plan = dist.get_rank(), named("1F1B")
    stage = PipelineStage(mlp(), rank, 2, CPU)
    with pytest.raises(TypeError, match="must be a Schedule"):
        FittedSchedule(stage, "1F1B")
    with pytest.raises(TypeError, match="stagegrad"):
        FittedSchedule([dist.pipelining.PipelineStage(mlp(), rank, 2, CPU)], plan)
    with pytest.raises(ValueError, match="for 4 ranks"):
        FittedSchedule(stage, named("1F1B", 4))
    with pytest.raises(ValueError, match=f"gives rank {rank} stages"):
        FittedSchedule(stage, named("ZBVZeroBubble"))
    with pytest.raises(ValueError, match="different schedules"):
        FittedSchedule(stage, named(["1F1B", "GPipe"][rank]), mse).step(batch(0)[0])
