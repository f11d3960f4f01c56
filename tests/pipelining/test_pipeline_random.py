"""Random pipelines train as the uncut model does, and random numbers do not depend on the cut."""

import copy
import random

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.cuts import CPU, task_of
from support.orders import one_layer_each, random_schedule
from support.own_models import MODELS, Block, tokens
from support.ranks import WIDTH, batch, grid, mlp, on_ranks
from support.replicas import Checkpointed
from support.twins import assert_trains_alike, cross_entropy
from torch import nn
from torch.distributed.fsdp import fully_shard

from stagegrad._partition.layers import cut_model
from stagegrad.pipelining import Pipeline


class Dropping(nn.Dropout):
    """Notes its masks, so that the uncut model can use the same."""

    masks = None

    def forward(self, x):
        if Dropping.masks is None:
            return super().forward(x)
        return x * Dropping.masks.pop(0)


def random_model(draw, ranks):
    def frozen():
        return nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    shared = nn.Linear(WIDTH, WIDTH)
    kinds = [mlp, frozen, nn.Tanh, nn.Identity, Checkpointed, lambda: shared, Dropping]
    return nn.Sequential(*(draw.choice(kinds)() for _ in range(ranks + draw.randrange(3))), shared)


def masks_of_step(pipeline, model, x, y):
    """Return a step's loss, and each dropout's mask over the rows that ran."""
    own = {}

    def note(index):
        return lambda _, __, output: own.setdefault(index, []).append(2.0 * (output != 0))

    layers = [(i, layer) for i, layer in enumerate(model) if isinstance(layer, Dropping)]
    hooks = [layer.register_forward_hook(note(index)) for index, layer in layers]
    loss, everyone = pipeline.step(x, y), [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    for hook in hooks:
        hook.remove()
    found = {index: torch.cat(masks) for rank in everyone for index, masks in rank.items()}
    return loss, [found[index] for index in sorted(found)]


def run_random_problems(seeds):
    for seed in seeds:
        draw, ranks = random.Random(seed), dist.get_world_size()
        model, count = random_model(draw, ranks), draw.choice([1, 2, 3, 5])
        uncut = copy.deepcopy(model)

        def data(rows, length):
            x, y = batch(rows + length, rows=rows, lengths=(length,))
            labels = y.argmax(-1).masked_fill(y[..., 0] > 0, -100)
            labels[:, 0] = 1
            return x, labels

        x, y = data(2 * count, 4)
        options = {"microbatches": count, "memory": draw.choice([None, 40_000])}
        pipeline = Pipeline(model, x, target=y, loss_fn=cross_entropy, **options)
        for _ in range(3):  # the gradients add up
            x, y = data(draw.randint(1, 2 * count), draw.randint(2, 4))
            loss, masks = masks_of_step(pipeline, model, x, y)
            Dropping.masks = masks
            want, Dropping.masks = cross_entropy(uncut(x), y), None
            assert_trains_alike(pipeline, uncut, loss, want)


@on_ranks(1)
def test_random_problems_on_one_rank():
    run_random_problems([0])


@on_ranks(2)
def test_random_problems_on_two_ranks():
    run_random_problems([1, 2, 3, 6])


@on_ranks(4)
def test_random_problems_on_four_ranks():
    run_random_problems([4, 5])


@on_ranks(2)
def test_each_layer_and_microbatch_has_masks_of_its_own_whatever_the_cut():
    model, x, found = nn.Sequential(*(Dropping() for _ in range(4))), torch.ones(4, 512), []
    for plan in one_layer_each(4, 2, 4), random_schedule(0, 2, 4, 4):
        pipeline = Pipeline(model, x, target=x, loss_fn=F.mse_loss, schedule=plan)
        torch.manual_seed(0)
        found.append(torch.stack([pipeline.predict(x), pipeline.predict(x)]) != 0)
    assert torch.equal(*found)
    assert len({tuple(row.tolist()) for row in found[0].flatten(0, 1)}) == 8
    assert abs(found[0].float().mean() - 1 / 16) < 0.015  # masks that were alike would keep more


@on_ranks(2)
def test_ranks_that_were_seeded_alike_stay_alike():
    model, (x, y) = nn.Sequential(nn.Sequential(mlp(), nn.Dropout()), mlp()), batch(0)
    model[0].register_forward_hook(lambda *_: random.random() and None)
    pipeline = Pipeline(model, x, target=y, loss_fn=F.mse_loss, schedule=one_layer_each(2, 2))
    random.seed(0)
    pipeline.step(x, y)
    drawn = [None, None]
    dist.all_gather_object(drawn, (torch.rand(()).item(), random.random()))
    assert drawn[0] == drawn[1]


@on_ranks(2)
def test_replicas_share_masks_only_if_they_share_the_batch():
    options = {"schedule": one_layer_each(1, 1), "group": grid(1).get_group("pp")}
    x, kept = torch.ones(2, 64), [None, None]
    pipeline = Pipeline(nn.Sequential(nn.Dropout()), x, target=x, loss_fn=F.mse_loss, **options)
    for shift in 0, 1:
        dist.all_gather_object(kept, pipeline.predict(x + shift * dist.get_rank()) != 0)
        assert torch.equal(*kept) != shift


STEADY = sorted(MODELS.keys() - {"noise", "layer_drop", "python_s_and_numpy_s_random"})


def train_own_model(name, seed, wrap=None, **options):
    """Two microbatches of a model that is no chain, on a random cut and order."""
    pairs = []
    for _ in range(2):
        torch.manual_seed(0)
        made = MODELS[name]()
        pairs.append(made if isinstance(made, tuple) else (made, lambda loss, _: loss))
    (model, loss_fn), (uncut, uncut_loss) = ((one.eval(), loss) for one, loss in pairs)
    x = torch.cat([tokens(), tokens(seed=1)])
    count = cut_model(model, task_of(x, finish=loss_fn), CPU).count
    plan = random_schedule(seed, 2, count, 2)
    options |= {"loss_fn": loss_fn, "count": lambda *_: 1, "schedule": plan, "wrap": wrap}
    pipeline = Pipeline(model, x, **options)
    for length in (5, 3):
        want = sum(uncut_loss(uncut(rows), None) for rows in x[:, :length].chunk(2)) / 2
        assert_trains_alike(pipeline, uncut, pipeline.step(x[:, :length]), want)


@on_ranks(2)
def test_models_that_are_no_chain():
    for seed, name in enumerate(STEADY):
        if name != "counter_in_a_buffer":  # two uncut calls in one graph would spoil it
            train_own_model(name, seed)


@on_ranks(4)
def test_models_that_are_no_chain_under_fsdp():
    def wrap(stage):
        for block in [part for part in stage.modules() if isinstance(part, Block)]:
            fully_shard(block, mesh=mesh["dp"])
        return fully_shard(stage, mesh=mesh["dp"])

    mesh = grid(2)
    names = (
        "terms_kept_on_blocks",
        "terms_gathered_by_hooks",
        "sequential_whose_loss_reads_a_weight",
    )
    for seed, name in enumerate(names):
        train_own_model(name, seed, wrap, group=mesh.get_group("pp"))


@on_ranks(2)
def test_a_loss_s_own_weight_gets_its_gradient_on_every_rank():
    model, (x, y) = nn.Sequential(mlp(), mlp()), batch(0)
    head = nn.Linear(WIDTH, WIDTH)
    uncut, uncut_head = copy.deepcopy((model, head))
    options = {"loss_fn": lambda output, target: F.mse_loss(head(output), target), "target": y}
    Pipeline(model, x, schedule=one_layer_each(2, 2), **options).step(x, y)
    F.mse_loss(uncut_head(uncut(x)), y).backward()
    torch.testing.assert_close(head.weight.grad, uncut_head.weight.grad)
