"""Whatever passes outside the chain of a model's blocks is sent, or the model is refused."""

import itertools
import random
import time

import pytest
import torch
from support import each
from support.cuts import CPU, Cut, chained, parts_of, task_of
from support.own_models import (
    MODELS,
    WIDTH,
    WORDS,
    Block,
    Net,
    Penalised,
    Reversed,
    in_turn,
    square,
    tokens,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagegrad._partition.layers import cut_model
from stagegrad._torch.interception import APPLY_IS_NATIVE
from stagegrad.schedules import measure


@each("cuts", [None, [2]])
@each("name", MODELS)
def test_the_uncut_model_s_gradients(name, cuts):
    cut = Cut(MODELS[name], tokens(), cuts=cuts)
    for length in (5, 3):
        cut.step(tokens(length, seed=length))
    for model in (cut.model, cut.twin):
        model.eval()
    with torch.inference_mode():
        cut.step(tokens())


@each("name", MODELS)
def test_measuring_counts_all_that_is_sent_and_leaves_no_trace(name):
    cut = Cut(MODELS[name], tokens())
    arguments = cut.layers.for_measuring(task_of(tokens(), finish=cut.finish))
    costs = measure(**arguments, progress=False)
    sent = [sum(tensor.nbytes for tensor in one.tensors) for one in cut.step(tokens())]
    assert len(costs) == cut.layers.count
    if name != "layer_drop":
        assert [cost.sent for cost in costs] == [*sent, 0]


@each("seed", range(4))
def test_skipped_blocks_keep_their_numbers(seed):
    def skipping(net, h):
        for index, block in enumerate(net.blocks):
            h = block(h) if (len(h[0]) + seed) >> index & 1 else h
        return h

    cut = Cut(lambda: Net(skipping), tokens(1))
    assert cut.layers.count == 5
    for length in range(1, 9):
        cut.step(tokens(length))


GENERATOR = random.Random(0)


def own_generator(net, h):
    factor = GENERATOR.random()
    return in_turn(net, h * factor) * factor


def views_of_one_tensor(net, h):
    h = net.blocks[0](h)
    half = h[:, :2]
    other = net.blocks[2](net.blocks[1](h.clone()))
    h += other
    return h + half.sum()


def counts_too_late(net, h):
    h = in_turn(net, h * min(1, 0.5 + getattr(net, "steps", 0) / 1000))
    net.steps = getattr(net, "steps", 0) + 1
    return h


COUNTS = {"calls": 0}


def counts_outside(net, h):
    COUNTS["calls"] += 1
    return in_turn(net, h) * COUNTS["calls"]


def shared_checkpoint(net, h):
    return checkpoint(in_turn, net, h, use_reentrant=False)


def uses_an_earlier_result(net, h):
    return in_turn(net, h) * EARLIER


EARLIER = torch.ones(WIDTH, requires_grad=True) * 2


def slope(net, h):
    return torch.autograd.grad(in_turn(net, h).sum(), h, create_graph=True)[0]


@each(
    "body, message",
    [
        (own_generator, "Net cannot be cut exactly.*generator of its own"),
        (views_of_one_tensor, "Net cannot be cut exactly.*two views"),
        (uses_an_earlier_result, r"shape \(8,\) that was computed earlier"),
        (shared_checkpoint, r"cannot be cut at blocks\.1, since one checkpoint.*cut_at="),
        (counts_too_late, "reads 'steps', a number that another changes.*before the first block"),
        (counts_outside, "changes 'calls' in a container.*attribute of the model"),
        (lambda net, h: h, "no list of blocks.*cut_at="),
        (slope, "takes a gradient"),
        (lambda net, h: torch.vmap(lambda row: in_turn(net, row))(h), "under vmap"),
        (lambda net, h: (h.to_sparse(), in_turn(net, h))[0].to_dense(), "sparse tensor"),
        (lambda net, h: slope(net, h.detach().requires_grad_()), "takes a gradient"),
    ],
)
def test_what_cannot_be_cut_is_refused_by_name(body, message):
    with pytest.raises(ValueError, match=message):
        cut_model(Net(body), task_of(tokens()), CPU)


def test_an_alias_of_apply_is_exact_or_refused_where_torch_hides_it():
    alias = Reversed.apply

    def make():
        return Net(lambda net, h: in_turn(net, alias(h)))

    if APPLY_IS_NATIVE:
        with pytest.raises(ValueError, match="alias of its apply"):
            Cut(make, tokens())
    else:
        Cut(make, tokens()).step(tokens())


def test_a_loss_may_differ_from_call_to_call():
    calls = itertools.count()
    task = task_of(tokens(), finish=lambda loss, _: (loss * next(calls), {"time": time.time()}))
    assert cut_model(Net(), task, CPU).count == 5


def test_a_path_that_the_example_did_not_take_raises():
    def body(net, h):
        return in_turn(net, h) + (h * net.table.weight[0] if len(h[0]) > 5 else 0)

    parts = parts_of(cut_model(Net(body), task_of(tokens()), CPU))
    with pytest.raises(RuntimeError, match=r"reads table.weight.*an example that takes it"):
        chained(parts, task_of(tokens(6)))


@each(
    "build",
    [
        lambda: Net(block=Penalised),
        lambda: nn.Sequential(nn.Embedding(WORDS, WIDTH), Penalised(), Block()),
    ],
)
@each(
    "term, name", [(lambda one: one.penalty, "penalty"), (lambda one: one.up.bias.sum(), "up.bias")]
)
def test_a_loss_that_starts_to_read_another_stage_s_tensor_raises(build, term, name):
    model = build()
    parts = parts_of(cut_model(model, task_of(tokens(), finish=square), CPU))
    block = next(one for one in model.modules() if isinstance(one, Penalised))
    with pytest.raises(RuntimeError, match=f"{name}, which another stage has"):
        chained(parts, task_of(tokens(), finish=lambda output, _: output.sum() + term(block)))


def test_a_model_that_was_cut_in_eval_mode_is_tried_again_for_training():
    def make():
        return Net(lambda net, h: in_turn(net, h, torch.randn(WIDTH) if net.training else 0)).eval()

    cut = Cut(make, tokens())
    cut.step(tokens())
    for model in (cut.model, cut.twin):
        model.train()
    cut.step(tokens())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = Block(), Block(), Block()

    def forward(self, x):
        skip = self.down(x)
        return self.up(self.middle(skip) + skip).square().mean()


def test_cut_at_names_where_the_layers_begin():
    x = torch.randn(2, WIDTH)
    cut = Cut(UNet, x, cut_at=["middle.down", "up"])
    assert cut.layers.count == 3
    names = [[name for name, _ in part.module.named_parameters()][::2] for part in cut.parts]
    assert names == [
        ["down.up.weight", "down.down.weight", "middle.up.weight"],
        ["middle.down.weight"],
        ["up.up.weight", "up.down.weight"],
    ]
    cut.step(x)
    with pytest.raises(ValueError, match="cut_at names 'left'"):
        cut_model(UNet(), task_of(x), CPU, ["left"])


def test_running_statistics_cannot_be_on_two_stages():
    norm = nn.BatchNorm1d(WIDTH)
    layers = cut_model(
        nn.Sequential(norm, Block(), norm), task_of(torch.randn(4, WIDTH), finish=square), CPU
    )
    layers.part(range(3))
    with pytest.raises(ValueError, match=r"0\.num_batches_tracked changes.*layers 0 and 2"):
        layers.part(range(2))


def test_tensors_that_only_the_loss_trains_are_found():
    weight, teacher = nn.Parameter(torch.ones(())), nn.Linear(1, 1)

    def finish(loss, _):
        return loss * weight + teacher(torch.ones(1)).detach().sum()

    layers = cut_model(Net(), task_of(tokens(), finish=finish), CPU)
    assert [id(tensor) for tensor in layers.outside] == [id(weight)]
    assert weight.grad is None
