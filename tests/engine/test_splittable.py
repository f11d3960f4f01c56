"""A @splittable Function runs once per stage, and is told what is due."""

import contextlib

import pytest
import torch
from support import (
    Product,
    assert_like_torch,
    assert_same,
    both_orders,
    each,
    leaf,
    leaves,
    ops_per_stage,
    oracle,
    storage_ref,
)
from torch import nn
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from stagegrad import GradientGenerator, in_order, splittable


@splittable
class Linear(Function):
    """Has arguments that are not tensors before and after those that are."""

    @staticmethod
    def forward(ctx, log, x, w, spoil):
        ctx.save_for_backward(x, w)
        ctx.log, ctx.spoil, ctx.calls = log, spoil, 0
        return x @ w

    @staticmethod
    def backward(ctx, g):
        ctx.calls += 1
        ctx.log.append(ctx.needs_input_grad)
        x, w = ctx.saved_tensors
        _, want_x, want_w, _ = ctx.needs_input_grad
        dx, dw = g @ w.t() if want_x else None, x.t() @ g if want_w else None
        if ctx.calls == ctx.spoil:
            g.zero_()
        return None, dx, dw, None


X, W, BOTH = (False, True, False, False), (False, False, True, False), (False, True, True, False)


def graph(log, function=Linear, spoil=None):
    x, w = leaves(2)
    return [function.apply(log, x, w, spoil).sin().sum()], [x, w]


def calls(function=Linear, order=1, **options):
    """Check the gradients, and return what each call under stagegrad was asked for."""
    log = []
    assert_like_torch(lambda: graph(log, function), order, **options)
    return log[1:]


@both_orders
@each("split", ["auto", "all"])
def test_each_call_is_asked_for_what_is_due(split, order):
    assert calls(order=order, split=split) == [X, W][::order]


def test_runs_once_without_splitting():
    assert calls(split="none") == [BOTH]


def test_runs_once_for_a_group():
    log = []
    roots, targets = graph(log)
    list(GradientGenerator(roots, [targets]))
    assert log == [BOTH]


def test_is_not_asked_for_a_gradient_that_no_target_needs():
    log = []
    roots, (_, w) = graph(log)
    list(GradientGenerator(roots, [w]))
    assert log == [W]


def test_argument_that_needs_no_gradient():
    x, w, log = leaf().detach(), leaf(), []
    assert_same(GradientGenerator(Linear.apply(log, x, w, None), [w]), [x.t() @ torch.ones_like(x)])
    assert log == [W]


def test_weight_work_waits():
    assert ops_per_stage(GradientGenerator(*graph([])), "mm") == [1, 1]


def test_needs_input_grad_is_put_back_for_torch():
    log = []
    roots, targets = graph(log)
    got = list(GradientGenerator(roots, targets, retain_graph=True))
    assert_same(got, oracle(roots, targets))
    assert log == [X, W, BOTH]


def test_needs_input_grad_is_put_back_after_an_error():
    x, w = leaves(2)
    y = Linear.apply([], x, w, 1)
    with pytest.raises(RuntimeError, match="splittable"):
        next(GradientGenerator(y, [x, w]))
    assert y.grad_fn.needs_input_grad == BOTH


def test_gradient_that_was_not_asked_for_is_ignored():
    @splittable
    class Greedy(Linear):
        @staticmethod
        def backward(ctx, g):
            ctx.log.append(ctx.needs_input_grad)
            x, w = ctx.saved_tensors
            return None, g @ w.t(), x.t() @ g, None

    assert calls(Greedy) == [X, W]


def test_changing_the_gradient_before_the_last_call_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"LinearBackward is declared @splittable.*in place"):
        next(GradientGenerator(*graph([], spoil=1)))


def test_last_call_may_change_the_gradient():
    assert_like_torch(lambda: graph([], spoil=2))


def test_weight_changed_between_calls_is_refused():
    x, w = leaf(), torch.nn.Parameter(leaf())
    declared = splittable(type("Declared", (Product,), {}))
    stages = GradientGenerator(declared.apply(x, w), [x, w])
    next(stages)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        next(stages)


def test_saved_tensors_are_freed_after_the_last_call():
    x, w = leaves(2)
    h = x.sin()
    saved, y = storage_ref(h), Linear.apply([], h, w, None)
    del h
    assert [saved() is not None for _ in GradientGenerator(y, [x, w, x])] == [True, False, False]


@both_orders
def test_under_a_checkpoint(order):
    log, forwards = [], []

    def block(x, w):
        forwards.append(1)
        return Linear.apply(log, x.sin(), w, None).sin()

    def build():
        x, w = leaves(2)
        return [checkpoint(block, x, w, use_reentrant=False).sum()], [x, w]

    assert_like_torch(build, order)
    assert (log[1:], len(forwards)) == ([X, W][::order], 4)


def test_offloaded_tensors_are_unpacked_once():
    unpacks = []
    with saved_tensors_hooks(lambda t: t.detach(), lambda t: unpacks.append(1) or t):
        x, w = leaves(2)
        y = Linear.apply([], x, w, None)
    list(GradientGenerator(y, [x, w]))
    assert len(unpacks) == 2


@each("offload", [False, True])
def test_second_derivatives(offload):
    def gradients(x, w):
        with torch.autograd.graph.save_on_cpu() if offload else contextlib.nullcontext():
            y = Linear.apply([], x.sin(), w, None).sin()
        return tuple(GradientGenerator(y, [x, w], create_graph=True))

    assert torch.autograd.gradcheck(gradients, leaves(2), fast_mode=True)


@both_orders
@each("checkpointed", [False, True])
def test_setup_context_with_an_unused_output_and_a_saved_one(checkpointed, order):
    @splittable
    class Exp(Function):
        @staticmethod
        def forward(x, w):
            y = (x @ w).exp()
            return y, y * 2

        @staticmethod
        def setup_context(ctx, inputs, outputs):
            ctx.save_for_backward(*inputs, None, outputs[0])

        @staticmethod
        def backward(ctx, g, h):
            x, w, _, y = ctx.saved_tensors
            g, (want_x, want_w) = (g + 2 * h) * y, ctx.needs_input_grad
            return g @ w.t() if want_x else None, x.t() @ g if want_w else None

    def build():
        x, w = leaves(2)
        _, y = checkpoint(Exp.apply, x, w, use_reentrant=False) if checkpointed else Exp.apply(x, w)
        return [y.sin().sum()], [x, w]

    assert_like_torch(build, order)


def test_post_hook_makes_it_run_once():
    x, w, log = *leaves(2), []
    y = Linear.apply(log, x, w, None)
    y.grad_fn.register_hook(lambda *_: None)
    list(GradientGenerator(y, [x, w]))
    assert log == [BOTH]


def test_subclass_that_keeps_the_backward_splits():
    class Same(Linear):
        pass

    assert calls(Same) == [X, W]


def test_subclass_with_a_new_backward_must_be_declared_again():
    class Changed(Linear):
        @staticmethod
        def backward(ctx, g):
            return Linear.backward(ctx, g)

    assert calls(Changed) == [BOTH]
    assert calls(splittable(Changed)) == [X, W]


@each("decorator", [splittable, in_order])
@each("bad", [torch.sin, nn.Linear, None])
def test_only_a_function_can_be_declared(decorator, bad):
    with pytest.raises(TypeError, match=decorator.__name__):
        decorator(bad)
