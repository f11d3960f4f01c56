"""Checkpoints recompute once, and offloaders unpack once, however many stages there are."""

import collections
import functools

import pytest
import torch
from support import (
    assert_like_torch,
    assert_same,
    both_orders,
    count_flops,
    each,
    every_split,
    leaf,
    leaves,
    mlp,
    oracle,
    storage_ref,
    transformer,
)
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stagegrad import GradientGenerator, split_backward

SELECTIVE = functools.partial(
    create_selective_checkpoint_contexts, [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
)
plain_and_selective = each("options", [{}, {"context_fn": SELECTIVE}], ids=["plain", "selective"])


def checkpointed(calls, **kw):
    x, w1, w2 = leaves(3)

    def block(x):
        calls.append(1)
        return ((x @ w1).tanh() @ w2).sin()

    return [checkpoint(block, x, **kw).sum()], [x, w2, w1]


@every_split
@both_orders
@plain_and_selective
@each("count", [1, 3])
def test_one_recompute(count, options, order, split):
    calls = []

    def build():
        calls.clear()
        roots, targets = checkpointed(calls, use_reentrant=False, **options)
        return roots, targets[:count]

    assert_like_torch(build, order, split=split)
    assert len(calls) == 2  # the forward pass, and one recompute


@every_split
@both_orders
@plain_and_selective
def test_two_transformer_layers_recompute_twice(options, order, split):
    calls = []

    def build():
        x, model = transformer()
        h = x
        for layer in model:
            layer.register_forward_pre_hook(lambda *_: calls.append(1))
            h = checkpoint(layer, h, use_reentrant=False, **options)
        calls.clear()
        return [h.square().sum()], [x, *model.parameters()]

    assert_like_torch(build, order, split=split)
    assert len(calls) == 2


@plain_and_selective
def test_weight_work_waits_and_none_is_repeated(options):
    whole = checkpointed([], use_reentrant=False, **options)
    stages = GradientGenerator(*checkpointed([], use_reentrant=False, **options))
    flops = [count_flops(lambda: next(stages)) for _ in range(3)]
    assert flops[1:] == [2 * 3**3] * 2
    assert sum(flops) == count_flops(lambda: oracle(*whole))


@every_split
@both_orders
def test_nested(order, split):
    logs = []

    def build():
        x, w1, w2, w3 = leaves(4)
        log = collections.Counter()
        logs.append(log)

        def inner(h):
            log["inner"] += 1
            return (h @ w2).sin()

        def outer(h):
            log["outer"] += 1
            return (checkpoint(inner, (h @ w1).tanh(), use_reentrant=False) @ w3).sin()

        return [checkpoint(outer, x, use_reentrant=False).sum()], [x, w3, w2, w1]

    assert_like_torch(build, order, split=split)
    assert logs[1] == logs[0]


def test_recompute_waits_for_the_first_stage_that_needs_it():
    calls, b = [], leaf()
    (loss,), (x, *_) = checkpointed(calls, use_reentrant=False)
    assert [len(calls) for _ in GradientGenerator(loss + b.sum(), [b, x])] == [1, 2]


def test_passes_that_interleave_on_one_graph_recompute_once_each():
    calls = []
    roots, targets = checkpointed(calls, use_reentrant=False)
    pair = [GradientGenerator(roots, targets[::-1], retain_graph=True) for _ in range(2)]
    got = list(zip(*pair, strict=True))
    assert len(calls) == 3
    assert_same(got, [(g, g) for g in oracle(roots, targets[::-1])])


def test_recomputed_activation_is_freed_with_its_last_stage():
    (x, w), made = leaves(2), []

    def block(x):
        h = x.sin()
        made.append(storage_ref(h))
        return (h @ w).sin()

    y = checkpoint(block, x, use_reentrant=False)
    assert [made[1]() is not None for _ in GradientGenerator(y, [x, w, x])] == [True, False, False]


@each("reader", ["split_matmul", "node_that_has_not_run"])
def test_tensor_changed_after_the_recompute_is_refused(reader):
    x, w1, w2 = map(torch.nn.Parameter, leaves(3))
    y = checkpoint(lambda x: ((x @ w1).sin() @ w2).sin(), x, use_reentrant=False)
    stages = GradientGenerator(y, [w2, x])
    next(stages)
    (w2 if reader == "split_matmul" else w1).detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        next(stages)


def test_reentrant_is_refused_without_accumulate():
    roots, targets = checkpointed([], use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant"):
        list(GradientGenerator(roots, targets))
    assert [t.grad for t in targets] == [None] * 3


@both_orders
def test_reentrant_runs_whole_with_accumulate(order):
    want, calls = oracle(*checkpointed([], use_reentrant=False)), []
    torch.manual_seed(0)
    roots, targets = checkpointed(calls, use_reentrant=True)
    got = [g.clone() for g in GradientGenerator(roots, targets[::order], accumulate=True)]
    assert_same(got, want[::order])
    assert len(calls) == 2


def test_weight_used_inside_and_outside_a_reentrant_checkpoint():
    x, w = leaves(2)
    want = oracle(((x @ w).sin() @ w).sum(), [w, x])
    y = checkpoint(lambda h: (h @ w).sin(), x, use_reentrant=True) @ w
    assert_same([g.clone() for g in GradientGenerator(y, [w, x], accumulate=True)], want)


def test_reentrant_checkpoint_that_closes_over_an_input_is_refused():
    x, memory, w = leaves(3)
    y = checkpoint(lambda h: (h @ w * memory).sin(), x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="reentrant"):
        split_backward(y, [x, memory])


def test_reentrant_checkpoint_that_closes_over_an_intermediate_target_is_refused():
    x, w = leaves(2)
    scale = w.sin()
    y = checkpoint(lambda h: (h * scale).sin(), x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="reentrant"):
        list(GradientGenerator(y, [scale, x], accumulate=True))


def test_saved_tensors_hooks_values():
    def build():
        with saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
            loss, targets = mlp()
        return [loss], targets

    assert_like_torch(build)


@every_split
@both_orders
def test_each_offloaded_tensor_is_unpacked_once(order, split):
    packed, unpacked = [], []

    def pack(tensor):
        packed.append(tensor.detach().clone())
        return len(packed) - 1

    def build():
        x, model = transformer(1)
        with saved_tensors_hooks(pack, lambda index: unpacked.append(index) or packed[index]):
            return [model(x).square().sum()], [x, *model.parameters()]

    assert_like_torch(build, order, split=split)
    assert sorted(unpacked) == list(range(len(packed)))


def test_hooks_that_are_active_in_a_stage_pack_nothing():
    stages, packed = GradientGenerator(*mlp()), []
    with saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        list(stages)
    assert packed == []


def test_offloaded_graph_can_be_retained():
    with torch.autograd.graph.save_on_cpu():
        loss, targets = mlp()
    assert_same(list(GradientGenerator(loss, targets, retain_graph=True)), oracle(loss, targets))
