"""Small models, each with one way for something to pass outside the chain of its blocks."""

import dataclasses
import functools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, WORDS = 8, 11
MODELS = {}


def model(make):
    MODELS[make.__name__] = make
    return make


def tokens(length=5, seed=0):
    return torch.randint(WORDS, (2, length), generator=torch.Generator().manual_seed(seed))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x, shift=0):
        return x + self.down(F.dropout(torch.tanh(self.up(x + shift)), 0.2, self.training))


class Net(nn.Module):
    """`body(net, h)` runs the blocks, and may return a term for the loss too."""

    def __init__(self, body=None, block=Block, count=3):
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.body = body or in_turn

    def forward(self, x):
        h = self.body(self, self.table(x))
        h, term = h if isinstance(h, tuple) else (h, 0)
        return F.cross_entropy(self.head(h).flatten(0, 1), x.flatten()) + term


def in_turn(net, h, *more):
    for block in net.blocks:
        h = block(h, *more)
    return h


def body(function):
    MODELS[function.__name__] = functools.partial(Net, function)
    return function


body(in_turn)


@body
def skip_connection(net, h):
    return in_turn(net, h) + h


@body
def condition_with_dropout(net, h):
    return in_turn(net, h, F.dropout(h.mean(1, keepdim=True) * net.scale, 0.5, net.training))


@body
def noise(net, h):
    drawn = torch.randn(h.shape)
    return in_turn(net, h + drawn) - drawn


class Jittered(Block):
    def forward(self, x):
        return super().forward(x) * random.random()


@model
def python_s_and_numpy_s_random():
    def draws(net, h):
        factors = [np.random.rand()]
        for block in net.blocks:
            h = block(h)
            factors.append(random.random() + np.random.randn())
        return h * sum(factors)

    return Net(draws, Jittered)


@body
def sum_of_terms(net, h):
    total = 0
    for block in net.blocks:
        h = block(h)
        total += h.square().mean()
    return h, total


@body
def blocks_run_twice(net, h):
    return in_turn(net, in_turn(net, h))


@body
def forward_called_directly(net, h):
    for block in net.blocks:
        h = block.forward(h)
    return h


@body
def layer_drop(net, h):
    for block in net.blocks:
        if torch.rand([]) < 0.5:
            h = block(h)
    return h


@body
def shapes_from_values(net, h):
    kept = h[..., 0] > 0
    count = int(kept.sum())
    return h.masked_scatter(kept[..., None], in_turn(net, h[kept]) * count)


@body
def written_after_a_cut(net, h):
    for block in net.blocks:
        h = block(h.clone()).add_(1)
        h[:, 0] *= 2
    return h


@body
def gathered_in_a_tensor(net, h):
    states = torch.zeros(len(net.blocks), *h.shape)
    first = states[0]
    for index, block in enumerate(net.blocks):
        states[index] = h = block(h)
    return states.mean(0) + first


@body
def weights_read_outside(net, h):
    scale = net.scale.to(h.dtype)
    penalty = sum(weight.square().sum() for weight in net.blocks.parameters())
    return in_turn(net, h + net.blocks[2].down.bias) * scale + net.table.weight[1], penalty


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def reverse(h):
    return Reversed.apply(h)


@body
def custom_backward(net, h):
    for block in net.blocks:
        h = reverse(block(h))
    return h


@body
def checkpoints(net, h):
    for block in net.blocks:
        h = checkpoint(block, h, use_reentrant=False)
    return h


@body
def reentrant_checkpoints(net, h):
    for block in net.blocks:
        h = checkpoint(lambda x, block=block: block(x), h, use_reentrant=True)
    return h


@body
def counter_in_an_attribute(net, h):
    net.steps = getattr(net, "steps", 0) + 1
    return in_turn(net, h * net.steps) / net.steps


@body
def counter_in_a_buffer(net, h):
    net.calls += 1
    return in_turn(net, h) * net.calls


def _with_counter():
    net = Net(counter_in_a_buffer)
    net.register_buffer("calls", torch.zeros(()))
    return net


MODELS["counter_in_a_buffer"] = _with_counter


@body
def hooks_on_gradients(net, h):
    for block in net.blocks:
        h = block(h)
        if torch.is_grad_enabled():
            h.register_hook(lambda gradient: gradient / 2)
    return h


class Penalised(Block):
    penalty = 0.0

    def forward(self, x):
        self.penalty = self.up(x).square().mean()
        return super().forward(x)


@model
def terms_kept_on_blocks():
    net = Net(block=Penalised)
    return net, lambda loss, _: loss + sum(block.penalty for block in net.blocks)


@model
def terms_gathered_by_hooks():
    net, terms = Net(), []
    for block in net.blocks:
        block.up.register_forward_hook(lambda _, __, output: terms.append(output.square().mean()))

    def finish(loss, _):
        loss = loss + sum(terms)
        terms.clear()
        return loss

    return net, finish


@model
def outputs_gathered_on_the_model():
    def gather(net, h):
        net.outputs = []
        in_turn(net, h)
        return sum(net.outputs)

    net = Net(gather)
    for block in net.blocks:
        block.register_forward_hook(lambda _, __, output: net.outputs.append(output))
    return net


class Counting(Block):
    def forward(self, x, shared):
        shared["depth"] += 1
        return super().forward(x) / shared["depth"]


@model
def python_state_shared_by_blocks():
    return Net(lambda net, h: in_turn(net, h, {"depth": 0}), Counting)


@dataclasses.dataclass
class Box:
    value: torch.Tensor


class Boxed(Block):
    def forward(self, box):
        return Box(super().forward(box.value))


@model
def objects_between_blocks():
    return Net(lambda net, h: in_turn(net, Box(h)).value, Boxed)


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def square(output, _):
    return output.square().mean()


@model
def sequential():
    layers = nn.Embedding(WORDS, WIDTH), Block(), nn.ReLU(inplace=True), nn.Dropout(), Block()
    return nn.Sequential(*layers), square


@model
def sequential_with_a_dict():
    kept = {}
    store, add = Call(lambda h: kept.update(h=h) or h), Call(lambda h: h + kept["h"])
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), store, Block(), Block(), add), square


@model
def sequential_whose_loss_reads_a_weight():
    net = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block())
    weight = net[0].weight
    return net, lambda h, _: (h @ weight.T).square().mean()


@model
def sequential_whose_loss_calls_a_layer():
    net = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block())
    return net, lambda h, _: net[1](h).square().mean()


@model
def sequential_with_a_hook():
    net = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block())
    net.register_forward_hook(lambda _, __, output: output * 2)
    return net, square
