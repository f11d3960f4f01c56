"""check is right about models on which a plain comparison would mislead."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import each, leaf, leaves
from torch import nn
from torch.autograd import Function
from torch.jit._script import script  # no longer public in torch 2.16

from stagegrad import check, splittable


def function(forward, backward, declare=splittable):
    def saving(ctx, x, w):
        ctx.save_for_backward(x, w)
        return forward(x, w)

    methods = {"forward": staticmethod(saving), "backward": staticmethod(backward)}
    return declare(type("Layer", (Function,), methods)).apply


def wrong(report):
    return [difference.name for difference in report.differences if not difference.ok]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    model = script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU()))
    x = leaf(3, 4, dtype=torch.float32)
    report = check(lambda: (model(x), x))
    assert report.ok, report
    assert model.state_dict()["1.num_batches_tracked"] == 0


@each("dtype", [torch.float32, torch.bfloat16])
@each("factor", [-1, 0, 1.5])
def test_a_small_gradient_that_is_wrong(factor, dtype):
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * w, g * x * (1 if ctx.needs_input_grad[0] else factor)

    apply, (x, w, v) = function(torch.mul, backward), leaves(3, dtype=dtype)
    assert wrong(check(lambda: (apply(x, w) * 1e-9 + x * v, x))) == ["w.grad"]


@each("offset", [0, 1e-3])
def test_a_gradient_that_is_all_rounding_error_is_no_fault(offset):
    """Centring cancels a bias, so its gradient is whatever the order of a sum leaves over."""

    def backward(ctx, g):
        is_split = not all(ctx.needs_input_grad)
        return g, sum(g.flip(0)) + offset if is_split else sum(g)

    add_bias = function(torch.add, backward)
    x, bias, w = (leaf(*shape, dtype=torch.float32) for shape in [(16, 8), (8,), (8, 1)])

    def fn():
        h = add_bias(x, bias)
        return (h - h.mean(0)) @ w, x

    report = check(fn)
    (noise,) = (found for found in report.differences if found.name == "bias.grad")
    assert 0 < noise.scale < 1e-5
    assert noise.error > noise.scale / 10  # far beyond any tolerance for its own size
    assert wrong(report) == (["bias.grad"] if offset else [])
    assert report.ok == (not offset)


def test_grouped_matmuls_are_counted():
    offsets = torch.tensor([16, 32], dtype=torch.int32)
    x, w = leaf(32, 16, dtype=torch.float32), leaf(2, 16, 8, dtype=torch.float32)

    def grouped(a, b):
        return F.grouped_mm(a, b, offs=offsets)

    def wasteful(ctx, g):
        x, w = ctx.saved_tensors
        return grouped(g, w.mT), grouped(x.T, g)

    one = 2 * 32 * 16 * 8
    report = check(lambda: (grouped(x, w), x))
    assert (report.ok, report.flops_in_b, report.flops_in_w) == (True, one, one)
    assert check(lambda: (function(grouped, wasteful)(x, w), x)).flops_repeated == 2 * one


@each("times", [1, 2])
def test_the_throwaway_beside_main_grad_is_ignored_and_main_grad_is_not(times):
    garbage = itertools.count(1)

    def backward(ctx, g):
        x, w = ctx.saved_tensors
        if ctx.needs_input_grad[1]:
            w.main_grad.addmm_(x.T, g, alpha=1 if ctx.needs_input_grad[0] else times)
            w.grad_added_to_main_grad = True
        return g @ w.T if ctx.needs_input_grad[0] else None, torch.full_like(
            w, 1e25 * next(garbage)
        )

    x, w = leaves(2)
    w.main_grad, w.grad_added_to_main_grad = torch.zeros_like(w), False
    apply = function(torch.mm, backward)
    report = check(lambda: (apply(x, w), x))
    assert wrong(report) == ([] if times == 1 else ["w.main_grad"])
    assert (report.flops_in_w, w.grad_added_to_main_grad) == (54, False)


def stashing(put, get):
    def backward(ctx, g):
        (x, w), (for_x, for_w) = ctx.saved_tensors, ctx.needs_input_grad
        if for_x:
            put(g.clone())
        return g @ w.T if for_x else None, x.T @ get() if for_w else None

    return function(torch.mm, backward)


def test_state_that_microbatches_share():
    stash, (x, w) = [], leaves(2)
    apply = stashing(stash.append, stash.pop)
    report = check(lambda: (apply(x, w), x))
    assert wrong(report) == ["w.grad"]
    assert "only when another microbatch runs between B and W" in str(report)


def test_a_queue_is_sound_and_is_left_empty():
    queue, (x, w) = [], leaves(2)
    apply = stashing(queue.append, lambda: queue.pop(0))
    assert check(lambda: (apply(x, w), x)).ok
    assert (queue, w.grad) == ([], None)


def test_an_input_buffer_that_each_forward_pass_fills():
    x, w, buffer = leaves(3)

    def fn():
        buffer.data.normal_()
        return buffer @ w, buffer

    assert check(fn).ok
    assert "w.grad" in wrong(check(lambda: (fn()[0] * x, x)))  # it is not among the inputs


def test_an_fn_with_data_for_two_calls_says_what_was_not_tried():
    x, w = leaves(2)
    data = iter([x, x])
    report = check(lambda: ((h := next(data)) @ w, h))
    assert report.ok
    assert "two passes were not tried at once" in str(report)
