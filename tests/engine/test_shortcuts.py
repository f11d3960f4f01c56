"""The shortcuts through linear layers and views give torch's bits, in torch's layouts."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, leaf, oracle
from torch.profiler import ProfilerActivity, profile

from stagegrad import GradientGenerator

LAYOUTS = {
    "rows": lambda m, n, dtype: torch.randn(m, n, dtype=dtype),
    "columns": lambda m, n, dtype: torch.randn(n, m, dtype=dtype).t(),
    "gaps": lambda m, n, dtype: torch.randn(m + 1, 2 * n + 1, dtype=dtype)[1:, 1::2],
    "repeats": lambda m, n, dtype: torch.randn(n, dtype=dtype).expand(m, n),
    "negated": lambda m, n, dtype: torch.randn(m, n, dtype=dtype)._neg_view(),
}
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.complex64]


def assert_identical(root, targets, seed):
    want = oracle(root, targets, seed, retain_graph=True)
    got = list(GradientGenerator(root, targets, seed))
    assert_same(got, want, rtol=0, atol=0)
    assert [one.stride() for one in got] == [one.stride() for one in want]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "sizes", [(33, 17, 9), (1, 5, 3), (4, 1, 3), (4, 5, 1), (0, 5, 3)], ids=str
)
def test_a_product_in_any_layouts(sizes, dtype):
    m, k, n = sizes
    # W reads a copy of the seed. That has no gaps, so BLAS may add in another order.
    seeds = [layout for name, layout in LAYOUTS.items() if name != "gaps"]
    for left, right, seed in itertools.product(LAYOUTS.values(), LAYOUTS.values(), seeds):
        # Parameters, so that later stages read these very layouts, and not copies.
        x, w = torch.nn.Parameter(left(m, k, dtype)), torch.nn.Parameter(right(k, n, dtype))
        b, gradient = leaf(n, dtype=dtype), seed(m, n, dtype)
        assert_identical(x @ w, [x, w], gradient)
        assert_identical(torch.addmm(b, x, w), [w, b, x], gradient)


@pytest.mark.parametrize("shape", [(), (1,), (4,), (1, 4), (4, 1), (4, 4)], ids=str)
@pytest.mark.parametrize("scales", [{}, {"alpha": 2}, {"beta": 0}, {"beta": 1.0}], ids=str)
def test_any_bias_and_scale(shape, scales):
    x, w, b = leaf(4, 3), leaf(3, 4), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert_identical(torch.addmm(b, x, w, **scales), [x, w, b], leaf(4, 4).detach())


VIEWS = {
    "flatten": lambda x: x.flatten(),
    "ones": lambda x: x.view(1, 6, 1, 4),
    "transpose": lambda x: x.view(6, 4).t(),
    "vector": lambda x: x.view(24).t(),
    "strided": lambda x: x.view(2, 12).t().view(3, 4, 2),
    "copied": lambda x: x.view(4, 6).t().reshape(24),
    "linear": lambda x: F.linear(x, torch.ones(5, 4, dtype=x.dtype)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_of_a_gradient_that_nothing_else_holds(view):
    x = leaf(2, 3, 4)
    y = view(x).sin()
    assert_identical(y, [x], torch.randn_like(y))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("holder", ["seed", "hook", "retained", "target", "sibling"])
def test_a_gradient_that_another_holds_keeps_its_shape(view, holder):
    x = leaf(2, 3, 4)
    middle = view(x)
    other, held = leaf(*middle.shape), []
    if holder == "hook":
        middle.register_hook(held.append)
    if holder == "retained":
        middle.retain_grad()
    y = {"seed": middle, "sibling": (middle + other).sin()}.get(holder, middle.sin())
    seed = torch.randn_like(y)
    targets = [x, *{"target": [middle], "sibling": [other]}.get(holder, [])]
    assert_identical(y, targets, seed)
    held += [seed, *([middle.grad] if holder == "retained" else [])]
    assert {one.shape for one in held} == {middle.shape}


def test_a_profiler_sees_the_operators_of_torchs_formulas():
    def operators(run):
        x, w, b = leaf(2, 3, 4), leaf(5, 4), leaf(5)
        y = F.linear(x, w, b).sin()
        seed = torch.ones_like(y)
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            run(y, [x, w, b], seed)
        names = "aten::t", "aten::mm", "aten::reshape", "aten::sum"
        return sorted(event.name for event in profiler.events() if event.name in names)

    assert operators(lambda *given: list(GradientGenerator(*given))) == operators(oracle)
