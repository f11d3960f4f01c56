"""Pipeline trains an nn.Sequential as one process does, or says on every rank why not."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import each
from support.orders import one_layer_each, random_schedule
from support.ranks import WIDTH, batch, mlp, on_ranks
from support.twins import Twins
from torch import nn

from stagegrad.pipelining import Pipeline


def linear():
    return nn.Linear(WIDTH, WIDTH)


def frozen():
    return linear().requires_grad_(False)


def test_a_lone_process_needs_no_process_group():
    x, y = batch(0)
    twins = Twins(nn.Sequential(mlp(), mlp()).double(), x.double(), y.double(), microbatches=4)
    twins.step(x.double(), y.double())
    assert not dist.is_initialized()
    assert [len(row) >= 8 for row in twins.pipeline.timeline()] == [True]


def test_measuring_leaves_no_trace():
    model, (x, y) = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Dropout()), batch(0)
    model[0].bias.grad = torch.ones(WIDTH)
    state, random_state = (
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
    )
    Pipeline(model, x, target=y, loss_fn=F.mse_loss, microbatches=2)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model[0].weight.grad is None
    assert model[0].bias.grad.tolist() == [1] * WIDTH


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = linear(), function

    def forward(self, value, unused=None):
        return self.function(self.linear, value)


@on_ranks(2)
def test_any_structure_passes_between_layers():
    model = nn.Sequential(
        Apply(lambda f, pair: (f(pair[0]), pair[1] > 0)),
        Apply(lambda f, pair: {"x": f(pair[0]).mT, "more": [pair[1], None, 3]}),
        Apply(lambda f, box: (f(box["x"].mT) * box["more"][0] * box["more"][2],)),
        Apply(lambda f, one: f(one[0])),
        nn.ReLU(inplace=True),
        linear(),
    )
    x, y = batch(0, lengths=(3,))
    twins = Twins(model, (x, y), y, schedule=one_layer_each(6, 2))
    twins.step((x, y), y)
    twins.step((x[:, 1:], y[:, 1:]), y[:, 1:])


class Masked(nn.Linear):
    def forward(self, x, mask=None, shift=0):
        return super().forward(x) * mask + shift


@on_ranks(2)
def test_each_layer_gets_the_keywords_that_it_takes():
    def call(model, x, **kwargs):
        return model[2](model[1](model[0](x, **kwargs)), **kwargs)

    model, (x, y) = nn.Sequential(Masked(WIDTH, WIDTH), linear(), Masked(WIDTH, WIDTH)), batch(0)
    twins = Twins(model, x, y, call=call, kwargs={"mask": y > 0}, schedule=one_layer_each(3, 2))
    twins.step(x, y, mask=y > 0)
    twins.step(x, y, mask=y[:1] > 0, shift=2)
    with pytest.raises(TypeError, match="takes the keyword 'masks'"):
        twins.pipeline.step(x, target=y, masks=y)


@on_ranks(2)
def test_unfreezing_and_autocast_may_change_between_steps():
    x, y = batch(0)
    loss_fn = lambda output, target: F.mse_loss(output.float(), target)  # noqa: E731
    twins = Twins(nn.Sequential(frozen(), linear()), x, y, loss_fn, schedule=one_layer_each(2, 2))
    twins.step(x, y)
    for model in (twins.pipeline, twins.uncut):
        model.requires_grad_()
    twins.step(x, y)
    with torch.autocast("cpu"):
        twins.step(x, y)


@on_ranks(2)
def test_only_this_rank_s_layers_are_kept():
    model, (x, y) = nn.Sequential(linear(), linear()), batch(0)
    weights = [weakref.ref(layer.weight) for layer in model]
    pipeline = Pipeline(model, x, target=y, loss_fn=F.mse_loss, microbatches=2)
    del model
    gc.collect()
    rank = dist.get_rank()
    assert [weight() is not None for weight in weights] == [rank == 0, rank == 1]
    assert list(pipeline.state_dict()) == [f"{rank}.weight", f"{rank}.bias"]


@on_ranks(2)
def test_ranks_that_disagree_all_say_so():
    rank, (x, y) = dist.get_rank(), batch(0)

    def build(model=None, x=x, **options):
        options = {"target": y, "loss_fn": F.mse_loss, "microbatches": 4} | options
        return Pipeline(model or nn.Sequential(linear(), linear()), x, **options)

    for message, options in {
        "disagree on the microbatches": {"microbatches": 2 + 2 * rank},
        "disagree on the memory": {"memory": [None, 2**30][rank]},
        "disagree on the model": {"model": nn.Sequential(*[linear()] * (2 + rank))},
        "disagree on the example": {"x": x[:, rank:]},
        "disagree on the schedule": {"schedule": random_schedule(rank, 2, 2, 4)},
        "microbatches must be from 1": {"microbatches": 4 * rank},
        "fewer layers": {"model": nn.Sequential(linear())},
        "must return a scalar": {"loss_fn": [F.mse_loss, torch.sub][rank]},
    }.items():
        with pytest.raises(ValueError, match=message):
            build(**options)

    twins = Twins(nn.Sequential(linear(), linear()), x, y, schedule=one_layer_each(2, 2))
    step = twins.pipeline.step
    for message, call in {
        "differ in their shapes": lambda: step(x[4 * rank :], target=y[4 * rank :]),
        "differ in their values": lambda: step(x, target=y + rank),
        "in what they are to do": lambda: (step, twins.pipeline.evaluate)[rank](x, target=y),
        "target has shape": lambda: step(x, target=y.flatten()),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    twins.step(x, y)


@on_ranks(2)
def test_a_failed_step_ends_on_every_rank_and_the_next_is_right():
    x, y = batch(0)
    twins = Twins(nn.Sequential(linear(), linear()), x, y, schedule=one_layer_each(2, 2))
    for _ in range(2):
        with pytest.raises(RuntimeError):
            twins.pipeline.step(x[:, 1:], target=y)
        twins.zero_grad()
        twins.step(x, y)


@each(
    "options, error, message",
    [
        ({"model": linear()}, ValueError, "Linear has no list of blocks"),
        ({"model": [linear()]}, TypeError, "must be an nn.Module"),
        ({"microbatches": None}, TypeError, "microbatches must be an integer"),
        ({"memory": -1}, ValueError, "memory must be"),
        ({"memory": "1"}, ValueError, "memory must have a unit"),
        ({"memory": [1, 2]}, ValueError, "2 entries"),
        ({"loss_fn": 1}, TypeError, "loss_fn must be callable"),
        ({"loss_fn": None}, TypeError, "target is given, but no loss_fn"),
        ({"count": 1}, TypeError, "count must be callable"),
        ({"kwargs": [1]}, TypeError, "kwargs must be a dict"),
        ({"x": None}, ValueError, "x must be a tensor"),
        ({"schedule": "plan.json"}, TypeError, "Schedule.load"),
        ({"schedule": one_layer_each(2, 2)}, ValueError, "for 2 ranks"),
        ({"schedule": one_layer_each(2, 1)}, ValueError, "for 2 layers"),
        ({"schedule": one_layer_each(1, 1), "memory": 0}, ValueError, "does not fit"),
        ({"schedule": one_layer_each(1, 1), "wrap": print}, TypeError, "wrap must return"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    x, y = batch(0)
    given = {"model": nn.Sequential(linear()), "x": x, "loss_fn": F.mse_loss, "microbatches": 2}
    with pytest.raises(error, match=message):
        Pipeline(target=y, **given | options)


def test_the_model_s_own_train_has_the_last_word():
    class KeepingStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    model, (x, y) = KeepingStatistics(nn.BatchNorm1d(WIDTH), linear()), batch(0)
    pipeline = Pipeline(model, x, target=y, loss_fn=F.mse_loss, schedule=one_layer_each(2, 1))
    pipeline.eval().train().step(x, y)
    assert [layer.training for layer in model] == [False, True]
    assert model[0].num_batches_tracked == 0
