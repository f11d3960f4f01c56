"""The rest of a loop around Pipeline: clipping, replicas and repeating a run."""

import math

import pytest
import torch
import torch.distributed as dist
from support import each
from support.language_models import BLOCKS, language_model, tokens
from support.orders import one_layer_each, random_schedule
from support.ranks import WIDTH, batch, grid, on_ranks
from support.training import adam, train
from support.twins import SharedFolder, Twins, cross_entropy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from stagegrad.pipelining import Pipeline
from stagegrad.schedules import Schedule

LAYERS = BLOCKS + 2
# The tied embedding is on two ranks, or in two stages of one.
APART, TOGETHER = (
    next(
        plan
        for plan in (random_schedule(seed, 2, LAYERS, 2) for seed in range(99))
        if (plan.placement[0] == plan.placement[-1]) == is_together
    )
    for is_together in (False, True)
)


def tied():
    return language_model("llama", tie_word_embeddings=True)


def sharding(mesh, **options):
    def wrap(module):
        for part in list(module.modules()):
            if type(part).__name__ == "LlamaDecoderLayer":
                fully_shard(part, mesh=mesh, **options)
        return fully_shard(module, mesh=mesh, **options)

    return wrap


def replicating(mesh):
    group = mesh.get_group()
    return lambda module: DistributedDataParallel(module, process_group=group)


@each("order", [2, 1, math.inf])
@on_ranks(2)
def test_clipping_is_by_the_uncut_model_s_norm(order):
    x, y, _ = tokens(0)
    twins = Twins(tied(), x, y, cross_entropy, schedule=APART)
    twins.step(x, y)
    want = nn.utils.clip_grad_norm_(twins.uncut.parameters(), 0.01, order)
    torch.testing.assert_close(twins.pipeline.clip_grad_norm_(0.01, order), want)
    twins.assert_same(lambda weight: weight.grad, rtol=1e-4, atol=1e-9)


@on_ranks(2)
def test_ranks_that_drew_other_weights_start_from_one_tied_weight():
    model, (x, y, _) = tied(), tokens(0)
    want = model.lm_head.weight.detach().clone()
    model.lm_head.weight.data += dist.get_rank()
    pipeline = Pipeline(model, x, target=y, loss_fn=cross_entropy, schedule=APART)
    assert torch.equal(pipeline.get_parameter("model.embed_tokens.weight"), want)


@each("wrapper", ["sharding", "replicating"])
@each("plan", ["APART", "TOGETHER", None])
@on_ranks(4)
def test_a_second_dimension_for_data_parallelism(wrapper, plan):
    mesh = grid(2)
    replica, options = (
        mesh.get_local_rank("dp"),
        {"schedule": globals().get(plan), "microbatches": 2},
    )
    options |= {"group": mesh.get_group("pp"), "wrap": globals()[wrapper](mesh["dp"])}
    twins = Twins(tied(), *tokens(0)[:2], cross_entropy, **options)
    optimizers = [torch.optim.SGD(one.parameters(), 1.0) for one in (twins.pipeline, twins.uncut)]
    for step in range(4):
        data = [tokens(2 * step + other, length=5 + other)[:2] for other in range(2)]
        loss = twins.pipeline.step(*data[replica])
        torch.testing.assert_close(loss, [twins.uncut_loss(*one, 0.5) for one in data][replica])
        twins.assert_same(lambda weight: weight.grad)
        if step % 2:  # two steps add up
            want = nn.utils.clip_grad_norm_(twins.uncut.parameters(), 0.1)
            torch.testing.assert_close(twins.pipeline.clip_grad_norm_(0.1), want)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            twins.evaluate(*data[replica])
    twins.assert_same(lambda weight: weight)
    twins.uncut.lm_head.weight.data += 1
    twins.pipeline.load_state_dict(twins.uncut.state_dict())
    twins.evaluate(*data[replica])


@on_ranks(4)
def test_sharding_in_mixed_precision():
    mesh, (x, y, mask) = grid(2), tokens(0)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    options = {"group": mesh.get_group("pp"), "wrap": sharding(mesh["dp"], mp_policy=policy)}
    twins = Twins(tied(), x, y, cross_entropy, schedule=one_layer_each(LAYERS, 2), **options)
    for weight in twins.uncut.parameters():
        weight.data = weight.data.bfloat16()
    got = twins.pipeline.step(x, target=y, attention_mask=mask)
    torch.testing.assert_close(got, twins.uncut_loss(x, y, attention_mask=mask))


@pytest.mark.compiler
@on_ranks(2)
def test_wrap_may_compile():
    def wrap(module):
        return torch.compile(module, backend="stagegrad", options={"inner": "aot_eager"})

    x, y = batch(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    Twins(model, x, y, schedule=one_layer_each(3, 2), wrap=wrap).step(x, y)
    x, y, _ = tokens(0)
    Twins(tied(), x, y, cross_entropy, schedule=APART, wrap=wrap).step(x, y)


@on_ranks(2)
def test_a_saved_schedule_repeats_a_run_bit_for_bit():
    def run(**options):
        model = language_model("gpt2", resid_pdrop=0.1)
        pipeline = Pipeline(model, x, target=y, loss_fn=cross_entropy, **options)
        train(pipeline, adam(pipeline), range(2))
        return pipeline

    x, y, _ = tokens(0)
    first = run(microbatches=4, memory=10**6)
    with SharedFolder() as folder:
        first.schedule.save(path := f"{folder}/{dist.get_rank()}.json")
        second = run(schedule=Schedule.load(path), memory=10**6)
    assert second.schedule == first.schedule
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
