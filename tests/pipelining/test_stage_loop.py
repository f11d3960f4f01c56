"""The loop around a step: evaluation, accumulation, shared weights, failures, new modules."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from support import each, failing, spied
from support.ranks import (
    ROWS,
    SCHEDULES,
    STAGEGRAD,
    Pipeline,
    Traced,
    batch,
    grid,
    mlp,
    mse,
    on_ranks,
)
from support.replicas import ddp, layers, sharded
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard

from stagegrad._torch.releases import since

# For two replicas of a pipeline on one rank.
WRAPPERS = {
    "plain": None,
    "ddp": functools.partial(ddp, depth=1),
    "ddp bucket views": functools.partial(ddp, depth=1, gradient_as_bucket_view=True),
    "fsdp": functools.partial(sharded, depth=1),
}


def replicated(schedule, wrapper, build=layers, **options):
    pipeline = Pipeline(schedule, build, wrap=WRAPPERS[wrapper], depth=1, **options)
    return pipeline, batch if WRAPPERS[wrapper] else lambda step, _: batch(step)


@each("schedule", SCHEDULES)
@each("steps_before", [0, 1])
@on_ranks(2)
def test_evaluation_before_and_between_training_steps(schedule, steps_before):
    pipeline = Pipeline(schedule)
    pipeline.assert_like_one_process(steps=steps_before)
    pipeline.assert_evaluates(*batch(5))
    pipeline.assert_gradients()  # they are not scaled again
    pipeline.assert_like_one_process(steps=1)


@each("schedule", ["1f1b", "zbv"])
@on_ranks(2)
def test_evaluation_needs_no_target(schedule):
    pipeline = Pipeline(schedule)
    pipeline.assert_evaluates(batch(0)[0], None)
    pipeline.assert_like_one_process(steps=1)


@each("schedule", SCHEDULES)
@on_ranks(2)
def test_steps_add_up(schedule):
    pipeline = Pipeline(schedule)
    pipeline.build_schedule(microbatches=6)  # dividing by it rounds
    for step in range(3):
        pipeline.step_both(functools.partial(batch, rows=12), step)
    pipeline.assert_gradients()


@each(
    ("schedule", "wrapper"),
    [("1f1b", "ddp"), ("zbv", "ddp bucket views"), ("1f1b", "fsdp"), ("zbv", "fsdp")],
)
@on_ranks(2)
def test_steps_of_replicas_add_up(schedule, wrapper):
    pipeline, data = replicated(schedule, wrapper)
    for step in range(2):
        pipeline.step_both(data, step)
        pipeline.assert_evaluates(*batch(5))
    pipeline.assert_gradients()


@pytest.mark.skipif(not since(2, 15), reason="step() has no finalize_gradients")
@on_ranks(2)
def test_steps_add_up_when_their_reduction_is_put_off():
    pipeline, data = replicated("zbv", "fsdp")
    for step, finalize in enumerate([True, False, True]):
        pipeline.step(*data(step, dist.get_rank()), finalize_gradients=finalize)
        for replica in range(2):
            pipeline.step_plain(*data(step, replica))
    pipeline.assert_gradients()


@on_ranks(2)
def test_a_schedule_that_does_not_scale_is_left_alone():
    pipeline = Pipeline("zbv")
    pipeline.loss = lambda output, target: mse(output, target) / 4
    pipeline.build_schedule(scale_grads=False)
    pipeline.loss = mse
    for step in range(2):
        pipeline.step_both(batch, step)
    pipeline.assert_gradients()


# ---- Shared weights


def tying():
    """Return a builder whose first and last stages share a weight."""
    modules = []

    def build(index, count):
        modules.append(layers())
        if index == count - 1:
            modules[-1][3].weight = modules[0][3].weight
        return modules[-1]

    return build


@each("schedule", ["zbv", "dualpipev"])
@on_ranks(2)
def test_a_weight_that_two_stages_share_is_scaled_once(schedule):
    pipeline = Pipeline(schedule, tying())
    if dist.get_rank() == 0:
        assert pipeline.modules[0][3].weight is pipeline.modules[3][3].weight
    for step in range(2):
        pipeline.step_both(batch, step)
        pipeline.assert_gradients()


@each("wrapper", ["ddp", "ddp bucket views"])
@on_ranks(2)
def test_a_weight_that_two_ddp_stages_share(wrapper):
    pipeline, data = replicated("zbv", wrapper, tying())
    pipeline.assert_like_one_process(data, steps=3)


@each("stages", [(0, 1), (0,), (1,)], ids=str)
@on_ranks(2)
def test_a_weight_that_sharding_has_untied_is_refused(stages):
    pipeline = Pipeline("zbv", tying(), depth=1)
    for index in stages:
        sharded(pipeline.modules[index], depth=1)
    with pytest.raises(RuntimeError, match=r"weight were one shared weight.*ignored_params="):
        pipeline.step(*batch(0))


@on_ranks(2)
def test_a_shared_weight_that_is_kept_out_of_sharding():
    def wrap(module):
        return fully_shard(module, mesh=grid(1)["dp"], ignored_params={module[3].weight})

    pipeline = Pipeline("zbv", tying(), wrap=wrap, depth=1)
    pipeline.step_both(batch, 0)
    dist.all_reduce(pipeline.modules[0][3].weight.grad.div_(2))
    pipeline.assert_gradients()


# ---- Failures


def fail_once(pipeline, part):
    """Make the last stage raise in its third microbatch, or in DDP's reduction."""
    module, calls, spy = pipeline.modules[len(pipeline.plain) - 1], [], failing()

    def count(*_):
        calls.append(None)
        if len(calls) == (4 if part == "last W" else 3):
            spy()

    def in_weight_pass(layer, inputs, output):
        return output + 0 * spied(layer[1].bias, count).sum()

    if part == "F":
        module[2].register_forward_hook(count)
    elif part == "loss":
        pipeline.schedule._loss_fn = lambda *arguments: count() or mse(*arguments)
    elif part == "B":
        module[0].register_forward_hook(lambda _, __, output: spied(output, count))
    else:
        module[0].register_forward_hook(in_weight_pass, prepend=True)


def assert_fails(pipeline, data):
    with pytest.raises((ZeroDivisionError, RuntimeError)) as caught:
        pipeline.step(*data(0, dist.get_rank()))
    assert isinstance(caught.value.__cause__ or caught.value, ZeroDivisionError)


@each(
    ("schedule", "wrapper"),
    [("gpipe", "plain"), ("zbv", "plain"), ("zbv", "ddp"), ("gpipe", "fsdp"), ("zbv", "fsdp")],
)
@on_ranks(2)
def test_on_one_rank_the_step_after_a_failure_is_right(schedule, wrapper):
    pipeline, data = replicated(schedule, wrapper)
    pipeline.assert_like_one_process(data, steps=1)
    for part in ["F", "loss", "B", "W", "last W"][:: 2 if wrapper == "fsdp" else 1]:
        fail_once(pipeline, part)
        assert_fails(pipeline, data)
        pipeline.assert_like_one_process(data, steps=1)


@on_ranks(1)
def test_a_failure_leaves_earlier_gradients_as_they_were():
    pipeline = Pipeline("gpipe", layers, depth=1)
    pipeline.assert_like_one_process(steps=1)
    fail_once(pipeline, "F")
    assert_fails(pipeline, batch)
    pipeline.assert_gradients()


@on_ranks(2)
def test_on_several_ranks_the_step_after_a_failure_says_so():
    pipeline = Pipeline("gpipe", layers)
    with pytest.raises(ValueError, match="Expecting 4"):  # nothing was sent, so this is no failure
        pipeline.schedule._step_microbatches([()])
    pipeline.assert_like_one_process(steps=1)
    pipeline.stages[0].perform_reduce_grad = failing()
    assert_fails(pipeline, batch)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"earlier step failed.*schedule must be rebuilt"):
            pipeline.step(*batch(0))
    del pipeline.stages[0].perform_reduce_grad
    pipeline.build_schedule()
    pipeline.assert_like_one_process()


# ---- Replacing the module


@each("wrapper", ["ddp", "fsdp"])
@on_ranks(2)
def test_the_module_may_be_wrapped_after_the_stage_is_built(wrapper):
    pipeline = Pipeline("zbv", layers, depth=1)
    try:
        for stage in pipeline.stages:
            stage.submod = WRAPPERS[wrapper](stage.submod)
        gc.freeze()  # hides a wrapper from any search
        pipeline.assert_like_one_process()
    finally:
        gc.unfreeze()


@on_ranks(2)
def test_the_module_may_be_replaced_between_steps():
    pipeline = Pipeline("zbv")
    pipeline.assert_like_one_process(steps=1)
    pipeline.plain = [mlp() for _ in pipeline.plain]
    for stage in pipeline.stages:
        index = stage.stage_index
        stage.submod = pipeline.modules[index] = copy.deepcopy(pipeline.plain[index])
    pipeline.assert_like_one_process()


@pytest.mark.compiler
@on_ranks(1)
def test_the_module_may_be_compiled_after_the_stage_is_built():
    pipeline = Pipeline("zbv", depth=1)
    for stage in pipeline.stages:
        stage.submod = torch.compile(Traced(stage.submod), **STAGEGRAD)
    pipeline.build_schedule()
    pipeline.assert_like_one_process()


@on_ranks(2)
def test_a_traced_module_may_be_wrapped():
    pipeline = Pipeline("zbv", depth=1)
    pipeline.trace(batch(0)[0][:ROWS])
    for stage in pipeline.stages:
        stage.submod = ddp(stage.submod, depth=1)
    pipeline.assert_like_one_process()


@on_ranks(1)
def test_only_our_schedules_are_changed_and_none_is_kept_alive():
    gc.disable()
    try:
        pipeline = Pipeline("gpipe", depth=1)
        pipeline.assert_like_one_process(steps=1)
        references = weakref.ref(pipeline.schedule), weakref.ref(pipeline.stages[0])
        del pipeline
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    theirs = Pipeline("gpipe", depth=1, stage=pipelining.PipelineStage)
    assert "_step_microbatches" not in vars(theirs.schedule)
