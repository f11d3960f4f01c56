"""accumulate=True fills `.grad` as an ordinary backward does."""

import torch
from support import assert_same, both_orders, each, leaf, leaves, mlp, ops_per_stage, oracle
from torch import nn
from torch.autograd.graph import get_gradient_edge

from stagegrad import GradientGenerator


def assert_like_backward(build, order=1):
    """`build()` returns (root, leaves), and is called once for each engine."""
    torch.manual_seed(0)
    root, want = build()
    root.backward()
    torch.manual_seed(0)
    root, got = build()
    yielded = list(GradientGenerator(root, got[::order], accumulate=True))
    assert all(g is t.grad for g, t in zip(yielded, got[::order], strict=True))
    assert_same([t.grad for t in got], [t.grad for t in want], check_stride=True)


@both_orders
@each("existing", [False, True])
def test_adds_into_grad_and_yields_it(existing, order):
    def build():
        loss, targets = mlp()
        for target in targets:
            target.grad = torch.randn_like(target) if existing else None
        return loss, targets

    assert_like_backward(build, order)


def test_grad_is_written_in_its_stage():
    loss, targets = mlp()
    stages = GradientGenerator(loss, targets, accumulate=True)
    assert [sum(t.grad is not None for t in targets) for _ in stages] == [1, 2, 3]


def test_grad_waits_for_its_stage_though_the_gradient_is_known():
    a, b = leaves(2)
    assert [b.grad is None for _ in GradientGenerator(a * b, [a, b], accumulate=True)] == [
        True,
        False,
    ]


def test_other_leaves_are_left_alone():
    loss, (x, w2, w1) = mlp()
    list(GradientGenerator(loss, [w2], accumulate=True))
    assert (x.grad, w1.grad) == (None, None)


def test_repeated_target_accumulates_once():
    a = leaf()
    assert_same(GradientGenerator(a.sin(), [a, [a, a]], accumulate=True), [a.cos(), [a.cos()] * 2])


def test_unreached_target_gives_none_and_keeps_its_grad():
    a, unused = leaves(2)
    unused.grad = old = torch.ones_like(unused)
    assert next(GradientGenerator(a.sin(), [unused], accumulate=True)) is None
    assert unused.grad is old


def test_intermediate_target_and_ellipsis():
    a, b = leaves(2)
    h = a * b
    dh, rest = GradientGenerator(h.sin(), [h, ...], accumulate=True)
    assert rest[a] is a.grad
    assert_same([dh, a.grad, b.grad], [h.cos(), h.cos() * b, h.cos() * a])


def test_hooks_fire_once_in_torchs_order():
    logs = []

    def build():
        (x, w), log = leaves(2), []
        logs.append(log)
        loss = (x @ w @ w).sum()
        node = get_gradient_edge(w).node
        w.register_hook(lambda g: log.append("tensor") or g * 2)
        node.register_prehook(lambda g: log.append("pre") or (g[0] + 1,))
        w.register_post_accumulate_grad_hook(lambda w: log.append(w.grad.tolist()))
        node.register_hook(lambda *_: log.append("post"))
        return loss, [x, w]

    assert_like_backward(build)
    assert logs[1] == logs[0]
    assert len(logs[1]) == 4


def test_optimizer_step_in_a_post_accumulate_hook():
    def step(weight):
        weight.detach().sub_(weight.grad)
        weight.grad = None

    loss, (x, *weights) = mlp()
    want = [w - g for w, g in zip(weights, oracle(loss, weights, retain_graph=True), strict=True)]
    for weight in weights:
        weight.register_post_accumulate_grad_hook(step)
    assert list(GradientGenerator(loss, [x, *weights], accumulate=True))[1:] == [None, None]
    assert_same(weights, want)


@both_orders
@each(
    "make",
    [
        lambda: torch.randn(3, 4),
        lambda: torch.randn(4, 3).t(),
        lambda: torch.randn(3, 8)[:, ::2],
    ],
    ids=["contiguous", "transposed", "with_gaps"],
)
@each(
    "use",
    [lambda x, w: x @ w, lambda x, w: w.t() @ x, lambda x, w: x.sum() + w],
    ids=["mm", "transposed_mm", "expanded"],
)
def test_layout_contract(use, make, order):
    def build():
        x, w = leaf(dtype=torch.float32), make().requires_grad_()
        return use(x, w).sum(), [x, w]

    assert_like_backward(build, order)


def test_channels_last_weight():
    def build():
        x, layer = (
            leaf(2, 3, 4, 4),
            nn.Conv2d(3, 2, 2).double().to(memory_format=torch.channels_last),
        )
        return layer(x).sum(), [x, *layer.parameters()]

    assert_like_backward(build)


@each("hooked", [False, True])
def test_fresh_gradient_becomes_grad_without_a_copy(hooked):
    x, model = leaf(), nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    loss = model(x).sin().sum()
    for parameter in model.parameters() if hooked else ():
        get_gradient_edge(parameter).node.register_hook(lambda *_: None)
    stages = GradientGenerator(loss, [x, *model.parameters()], accumulate=True)
    assert ops_per_stage(stages, "clone", "copy_", "_to_copy") == [1, 0, 0, 0, 0]  # x


def test_existing_grad_is_updated_in_place():
    a = leaf()
    a.grad = old = torch.zeros_like(a)
    assert next(GradientGenerator(a.sin(), [a], accumulate=True)) is old
    assert_same([old], [a.cos()])


@each("view", [False, True])
def test_grads_share_no_memory_with_what_waits(view):
    x, w, b = leaf(), leaf(), leaf(9) if view else leaf()
    loss = (x @ w + (b.view(3, 3) if view else b)).sin().sum()
    want = oracle(loss, [w], retain_graph=True)
    stages = GradientGenerator(loss, [b, w], accumulate=True)
    next(stages).zero_()
    assert_same(stages, want)


def test_grad_does_not_alias_the_seed():
    a, seed = leaf(), torch.ones(3, 3, dtype=torch.float64)
    next(GradientGenerator(a + 1, [a], seed, accumulate=True)).zero_()
    assert seed.all()


def test_create_graph_gives_grad_a_history():
    a = leaf()
    (g,) = GradientGenerator(a.sin(), [a], accumulate=True, create_graph=True)
    a.grad = None
    assert_same(oracle(g.sum(), [a]), [-a.sin()])
