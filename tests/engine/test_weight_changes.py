"""A weight that changes between B and W gives the right gradient, or an error."""

import pytest
import torch
from support import assert_same, each, leaf, leaves, oracle
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagegrad import GradientGenerator, split_backward, splittable

CHANGES = {
    "modified by an inplace": lambda w: w.detach().add_(1),
    "storage freed": lambda w: w.untyped_storage().resize_(0),
    "freed or replaced": lambda w: setattr(w, "data", torch.zeros_like(w)),
}


@each("change", CHANGES)
@each("depth", [1, 3])
def test_a_leaf_that_a_checkpoint_will_recompute_from(depth, change):
    x, p = leaves(2)

    def body(table):
        for _ in range(depth):  # these save nothing, so only the recompute reads p
            table = table + p
        return table.tanh()

    _, rest = split_backward(x * checkpoint(body, x.detach() * 2, use_reentrant=False), x)
    CHANGES[change](p)
    with pytest.raises(RuntimeError, match=change):
        rest.finish()


class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, constant, w):
        ctx.constant = constant
        return constant * w

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * ctx.constant


def offloaded(constant, w):
    with torch.autograd.graph.save_on_cpu():
        return constant * w


HIDERS = {
    "checkpoint": lambda constant, w: checkpoint(torch.mul, constant, w, use_reentrant=False),
    "save_on_cpu": offloaded,
    "ctx": lambda constant, w: Keeping.apply(constant.requires_grad_(), w),
}


@each("change", CHANGES)
@each("hider", HIDERS)
def test_a_tensor_that_is_kept_out_of_sight(hider, change):
    x, w = leaves(2)
    constant = leaf().detach()
    _, rest = split_backward(x @ HIDERS[hider](constant, w), x)
    CHANGES[change](constant)
    with pytest.raises(RuntimeError, match=change):
        rest.finish()


def test_an_argument_may_change_once_its_checkpoint_has_recomputed():
    x, w = leaves(2)

    def body(h):
        return (h.sin() * w.exp()).tanh()

    want = oracle(body(x).sum(), [w])
    _, rest = split_backward(checkpoint(body, x, use_reentrant=False), x)
    x.detach().zero_()
    rest.finish()
    assert_same([w.grad], want)


def test_a_weight_that_is_pointed_elsewhere_in_its_storage():
    x, w, other = leaves(3)
    flat = leaf(2, 3, 3).detach()
    other.data = flat[0]
    want = oracle((x @ (w * other)).sum(), [w])
    _, rest = split_backward(x @ (w * other), x)
    other.data = flat[1]
    rest.finish()
    assert_same([w.grad], want)


READERS = {
    "mul": lambda w, other: w * other,
    "mm": torch.mm,
    "a list": lambda w, other: torch.index_put(w, (torch.tensor([0]),), other[0]) * other,
    "in place on a view": lambda w, other: w.clone().t().mul_(other),
}


@each("requires_grad", [False, True])
@each("reader", READERS)
def test_a_freed_tensor_that_an_unstarted_node_reads(reader, requires_grad):
    x, w, other = leaves(3)
    other = torch.nn.Parameter(other, requires_grad)
    _, rest = split_backward(x @ READERS[reader](w, other), x)
    other.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        rest.finish()


def test_freed_indices_that_an_unstarted_node_reads():
    x, w = leaves(2)
    rows = torch.nn.Parameter(torch.tensor([2, 0, 1]), requires_grad=False)
    _, rest = split_backward(x @ w[rows], x)
    rows.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        rest.finish()


@each("reader", READERS)
def test_a_replaced_tensor_that_an_unstarted_node_reads(reader):
    x, w, other = leaves(3)
    want = oracle((x @ READERS[reader](w, other)).sum(), [w, other])
    _, rest = split_backward(x @ READERS[reader](w, other), x)
    other.data = torch.zeros_like(other)
    rest.finish()
    assert_same([w.grad, other.grad], want)


class ThroughData(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.sub_(weight.grad)
            weight.grad = None


OPTIMIZERS = {
    "fused AdamW": lambda weights: torch.optim.AdamW(weights, fused=True),
    "fused SGD": lambda weights: torch.optim.SGD(weights, fused=True),
    "through .data": ThroughData,
}


@each("first_stage", [False, True])
@each("optimizer", OPTIMIZERS)
def test_a_step_that_moves_no_version_counter(optimizer, first_stage):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    x = torch.randn(3, 4, requires_grad=not first_stage)
    model(x).sum().backward()
    want = [p.grad.clone() for p in model.parameters()]
    _, rest = split_backward(model(x).sum(), x)
    OPTIMIZERS[optimizer](model.parameters()).step()
    model.zero_grad()
    if first_stage:  # its W reads the weights
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            rest.finish()
    else:
        rest.finish()
        assert_same([p.grad for p in model.parameters()], want)


def test_a_weight_that_is_frozen_after_b_is_refused():
    x, w = leaves(2)
    _, rest = split_backward(x @ w, x)
    w.requires_grad_(False)
    with pytest.raises(RuntimeError, match="was frozen"):
        rest.finish()


@each("thawed", [False, True])
def test_a_weight_that_is_frozen_before_b_gets_nothing_as_in_torch(thawed):
    x, w = leaves(2)
    y = x @ w
    w.requires_grad_(False)
    _, rest = split_backward(y, x)
    w.requires_grad_(thawed)
    rest.finish()
    assert w.grad is None


@splittable
class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b):
        ctx.save_for_backward(x, w, b)
        return x @ w + b

    @staticmethod
    def backward(ctx, g):
        (x, w, _), (for_x, for_w, for_b) = ctx.saved_tensors, ctx.needs_input_grad
        return g @ w.T if for_x else None, x.T @ g if for_w else None, g if for_b else None


TWO_WEIGHTS = {
    "splittable": Affine.apply,
    "addmm": torch.addmm,
    "transposed": lambda x, a, b: torch.addmm(x, a.t(), b.t()),
    "bilinear": lambda x, a, b: nn.functional.bilinear(x, a, b.expand(3, 3, 3)),
    "detached": lambda x, a, b: x @ (a * b.detach()) @ b,
}


@each("name", TWO_WEIGHTS)
def test_a_yielded_parameter_may_be_updated(name):
    x, a, b = leaves(3)
    want = oracle(TWO_WEIGHTS[name](x, a, b).sum(), [a, b])
    for parameter in split_backward(TWO_WEIGHTS[name](x, a, b), x)[1]:
        parameter.detach().sub_(parameter.grad)
    assert_same([a.grad, b.grad], want)


def test_a_leaf_made_in_inference_mode_may_wait():
    with torch.inference_mode():
        offset = leaf()
    x, w = leaves(2)
    list(GradientGenerator(x * (offset + w), [x, ...], accumulate=True))
    assert_same([offset.grad, w.grad], [x, x])
