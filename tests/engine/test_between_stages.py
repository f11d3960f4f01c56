"""Whatever the caller changes between stages, a later gradient is right or is refused."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import Returns, assert_same, each, every_split, leaf, leaves, ops_per_stage, oracle
from torch import nn

from stagegrad import GradientGenerator


def test_overwriting_an_intermediate_gradient():
    a = leaf()
    h = a.sin()
    stages = GradientGenerator([h.exp().sum()], [h, a])
    next(stages).detach().zero_()
    assert_same(stages, [h.exp() * a.cos()])


def test_grad_roots_not_modified():
    a = leaf()
    seed = torch.ones_like(a)
    roots = [a + 1, a + 2]
    with torch.no_grad():
        list(GradientGenerator(roots, [a], [seed, seed]))
    assert_same([seed], [torch.ones_like(a)])


SHARING = {
    "added": lambda h, b: h + b,
    "transposed": lambda h, b: h + b.t(),
    "stacked": lambda h, b: torch.stack([h, b]),
    "function": lambda h, b: Returns.apply(h, b, lambda g: (g, g.detach())),
}


@every_split
@each("how", SHARING)
def test_yielded_gradient_belongs_to_the_caller(how, split):
    x, w, b = leaves(3)
    h = x @ w
    loss = SHARING[how](h, b).sin().sum()
    for targets in itertools.permutations([x, w, b, h, b], 3):
        want = oracle(loss, targets, retain_graph=True)
        for g, expected in zip(
            GradientGenerator(loss, targets, retain_graph=True, split=split), want, strict=True
        ):
            assert_same([g], [expected])
            g.data.zero_()


def test_gradient_that_a_function_took_from_a_saved_activation():
    x, w, b = leaves(3)
    h = x.sin()
    loss = (h @ w).sum() + Returns.apply(b, b.detach(), lambda g: (h.detach(), None)).sum()
    want = oracle(loss, [w], retain_graph=True)
    stages = GradientGenerator(loss, [[x, b], w])
    next(stages)[1].zero_()
    assert_same(stages, want)


def test_only_the_input_is_copied_where_nothing_is_shared():
    x, model = leaf(), nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    stages = GradientGenerator(model(x), [x, *model.parameters()])
    assert ops_per_stage(stages, "clone", "copy_") == [1, 0, 0, 0, 0]


def test_shared_gradient_is_copied_only_while_a_later_stage_needs_it():
    x, w, b = map(nn.Parameter, leaves(3))
    loss = (x @ w + b).sin().sum()
    assert ops_per_stage(GradientGenerator(loss, [b, w], retain_graph=True), "clone") == [1, 0]
    assert ops_per_stage(GradientGenerator(loss, [[w, b], leaf()]), "clone") == [0, 0]


@each("writer", ["hook", "function"])
def test_backward_that_writes_to_a_shared_gradient_spoils_no_later_stage(writer):
    x, w, b = leaves(3)
    side = (
        b.clone() if writer == "hook" else Returns.apply(b, b.detach(), lambda g: (g.mul_(2), None))
    )
    if writer == "hook":
        side.register_hook(lambda g: g.mul_(2))
    z = x @ w + side
    assert_same(GradientGenerator(z.sin(), [b, w]), [2 * z.cos(), x.t() @ z.cos()])


@each(
    "write",
    [
        lambda seed: seed.zero_(),
        lambda seed: seed.data.zero_(),  # as a receive does, without a new version
        lambda seed: seed.untyped_storage().resize_(0),
    ],
    ids=["in_place", "through_data", "freed"],
)
@each(
    "model",
    [
        lambda x, w: x @ w,
        lambda x, w: (x @ w).t() + 1,
        lambda x, w: x.sin() + w,
        lambda x, w: x.sin() + w.sin(),
    ],
    ids=["matmul", "view", "leaf", "late_node"],
)
def test_seed_buffer_may_be_reused_after_the_first_stage(model, write):
    x, w = leaves(2)
    y, seed = model(x, w), leaf().detach()
    want = oracle(y, [w], seed.clone(), retain_graph=True)
    stages = GradientGenerator(y, [x, w], seed)
    next(stages)
    write(seed)
    assert_same(stages, want)


def test_seed_of_a_root_that_only_a_later_stage_needs():
    a, b = leaves(2)
    seed = torch.ones_like(b)
    stages = GradientGenerator([a.sin(), b.sin()], [a, b], [None, seed])
    next(stages)
    seed.data.zero_()
    assert_same(stages, [b.cos()])


def test_seed_changed_before_the_first_stage_is_refused():
    x, w = leaves(2)
    seed = torch.ones_like(x)
    stages = GradientGenerator(x @ w, [x, w], seed)
    seed.zero_()
    with pytest.raises(RuntimeError, match=r"seed.*MmBackward0.*inplace"):
        next(stages)


def test_seed_that_no_later_stage_reads_is_not_copied():
    x, w = leaves(2)
    stages = GradientGenerator((x.sin() @ w).sin(), [x, w], torch.ones_like(x))
    assert ops_per_stage(stages, "clone") == [0, 0]


def step_each(order):
    x, w1, w2 = map(nn.Parameter, leaves(3))
    loss, got = ((x.detach() @ w1).tanh() @ w2).sum(), []
    targets = [w1, w2][::order]
    want = oracle([loss], targets, retain_graph=True)
    with torch.no_grad():
        for t, g in zip(targets, GradientGenerator([loss], targets), strict=True):
            got.append(g.clone())
            t.sub_(g)
    assert_same(got, want)


def test_weight_step_first_layer_first():
    step_each(1)  # w2 changes last; nothing later reads w1


def test_weight_step_last_layer_first_is_refused():
    with pytest.raises(RuntimeError, match="inplace"):
        step_each(-1)  # w1's gradient needs the old w2


def test_weight_that_a_later_stage_reads_may_not_change():
    x, w = leaf(), nn.Parameter(leaf())
    stages = GradientGenerator(x @ w, [w, x])
    next(stages)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match=r"saved by MmBackward0.*inplace"):
        next(stages)


LAYERS = {
    "mm": (torch.mm, (3, 3), (3, 3)),
    "linear": (lambda x, w: F.linear(x, w, torch.ones(2, dtype=x.dtype)), (2, 4, 3), (2, 3)),
    "bmm": (torch.bmm, (2, 3, 3), (2, 3, 3)),
    "convolution": (F.conv2d, (1, 2, 4, 4), (3, 2, 2, 2)),
}
CHANGES = {
    "updated": lambda t: t.detach().add_(1),
    "freed": lambda t: t.untyped_storage().resize_(0),
    "swapped": lambda t: setattr(t, "data", t.new_empty(0)),  # as sharded optimizers do
}


def after_the_input_stage(name, dtype=torch.float64):
    layer, *shapes = LAYERS[name]
    x, w = (leaf(*shape, dtype=dtype) for shape in shapes)
    activation = x * 2
    y = layer(activation, w).sin()
    want = oracle(y.sum(), [w], retain_graph=True)
    stages = GradientGenerator(y, [x, w])
    next(stages)
    return stages, activation, w, want


@each("change", CHANGES)
@each("dtype", [torch.float32, torch.float64], ids=str)
@each("name", LAYERS)
def test_weight_may_change_once_only_its_own_gradient_remains(name, dtype, change):
    stages, _, w, want = after_the_input_stage(name, dtype)
    CHANGES[change](w)
    assert_same(stages, want)


@each("change", ["updated", "freed"])
@each("name", LAYERS)
def test_changed_activation_is_refused(name, change):
    stages, x, _, _ = after_the_input_stage(name)
    CHANGES[change](x)
    with pytest.raises(RuntimeError, match=r"saved by \w+Backward0.*later stage"):
        next(stages)


def test_changed_activation_of_a_node_that_has_not_run_is_refused():
    a, b = leaves(2)
    activation = b * 2
    stages = GradientGenerator(a.sin() + activation.sin(), [a, b])
    next(stages)
    activation.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        next(stages)


def test_gradient_that_a_hook_kept_and_changed_is_refused():
    (x, w), kept = leaves(2), []
    h = x @ w
    h.register_hook(kept.append)
    stages = GradientGenerator(h.sin(), [x, w])
    next(stages)
    kept[0].zero_()
    with pytest.raises(RuntimeError, match=r"gradient that waits for MmBackward0.*inplace"):
        next(stages)
