"""A trainer may receive the next microbatch into an input's buffer before W has run."""

import pytest
import torch
from support import Ops, Product, assert_same, each, leaf, ops_per_stage, oracle
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.checkpoint import checkpoint

from stagegrad import GradientGenerator, defer_matmuls, split_backward, splittable
from stagegrad._api.split import Split
from stagegrad._engine.options import Options

Deferring = defer_matmuls(type("Deferring", (Product,), {}))
Splitting = splittable(type("Splitting", (Product,), {}))

READERS = {
    "matmul": torch.mm,
    "view": lambda x, w: x.t()[1:] @ w,
    "deferring": Deferring.apply,
    "splittable": Splitting.apply,
    "unstarted": lambda x, w: x + x.detach() * w,
    "checkpoint": lambda x, w: checkpoint(lambda h: (h @ w).sin(), x, use_reentrant=False),
}


def assert_like_torch(microbatch, buffer, weight, draw=torch.randn_like):
    """`microbatch()` gives (output, inputs). Every receive and B comes before the first W."""
    want, passes = 0, []
    for _ in range(3):
        buffer.data.copy_(draw(buffer))  # as a receive does, without a new version
        want += oracle(microbatch()[0].sin().sum(), [weight])[0]
        output, inputs = microbatch()
        passes.append(split_backward(output.sin().sum(), inputs)[1])
    for rest in passes:
        rest.finish()
    assert_same([weight.grad], [want])


@each("reader", READERS)
def test_whatever_reads_the_input(reader):
    x, w = leaf(), leaf()
    assert_like_torch(lambda: (READERS[reader](x, w), x), x, w)


@each("as_edge", [False, True])
@each(
    "receive", [lambda b: b.detach().requires_grad_(), lambda b: b.view(3, 3)], ids=["leaf", "view"]
)
def test_however_the_input_is_given(receive, as_edge):
    buffer, w = leaf(), leaf()

    def microbatch():
        x = receive(buffer)
        return x @ w, get_gradient_edge(x) if as_edge else x

    assert_like_torch(microbatch, buffer, w)


def test_a_listed_batch_that_needs_no_gradient():
    batch, w = leaf().detach(), leaf()
    assert_like_torch(lambda: (Product.apply(batch, w), [{"batch": batch}]), batch, w)


def test_token_ids_that_are_not_listed():
    ids, w = torch.zeros(2, 8, dtype=torch.long), leaf()
    embed = nn.functional.embedding
    assert_like_torch(lambda: (embed(ids[0], w), []), ids, w, lambda t: torch.randint_like(t, 3))


def test_a_second_operand_that_is_not_listed():
    x, context, w = leaf(), leaf().detach(), leaf()
    assert_like_torch(lambda: (x * (context @ w), x), context, w)


@each("input_stage", [0, 1])
def test_a_generator(input_stage):
    x, w = leaf(), nn.Parameter(leaf())
    y, targets = x.sin() @ w + x @ w, [w, x] if input_stage else [x, w]
    want = oracle(y.sum(), targets, retain_graph=True)
    stages = GradientGenerator(y, targets)
    first = next(stages)
    x.data.zero_()
    assert_same([first, *stages], want)


def test_a_checkpoint_that_starts_in_w_is_refused():
    batch, w = leaf().detach(), leaf()
    _, rest = split_backward(checkpoint(torch.mm, batch, w, use_reentrant=False), batch)
    batch.data.zero_()
    with pytest.raises(RuntimeError, match="was overwritten"):
        rest.finish()


def test_a_nan_is_not_taken_for_such_a_change():
    batch, w = leaf().detach().fill_(torch.nan), leaf()
    split_backward(checkpoint(torch.mm, batch, w, use_reentrant=False), batch)[1].finish()
    assert w.grad.isnan().all()


OVERLAPPING = {
    "expanded": lambda square: square[0].clone().expand(5, 3),
    "windows": lambda square: square.flatten().unfold(0, 3, 1),
}


@each("view", OVERLAPPING)
def test_an_argument_may_show_an_element_twice(view):
    batch, w = OVERLAPPING[view](leaf().detach()), leaf()
    split_backward(checkpoint(torch.mm, batch, w, use_reentrant=False).sum(), batch)[1].finish()
    assert_same([w.grad], oracle((batch @ w).sum(), [w]))


@each("kept", [0, 8])
def test_an_argument_that_has_lost_memory_is_refused(kept):
    batch, w = leaf().detach()[0].clone().expand(5, 3), leaf()
    _, rest = split_backward(checkpoint(torch.mm, batch, w, use_reentrant=False).sum(), batch)
    batch.untyped_storage().resize_(kept)
    with pytest.raises(RuntimeError, match="freed or replaced"):
        rest.finish()


def test_frozen_weights_and_activations_are_not_copied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.LayerNorm(3), nn.Linear(3, 3)).double()
    model[3].requires_grad_(False)
    stages = GradientGenerator(model(leaf() * 2), [[], ...])
    assert ops_per_stage(stages, "clone")[0] == 0


def test_an_owner_who_vouches_for_its_buffers_pays_no_copy():
    x, w = leaf(), leaf()
    split = Split(x @ w, x, torch.ones_like(x), Options(seeds_are_stable=True))
    with Ops() as ops:
        split.run()[1].finish()
    assert "mm" in ops.seen and "clone" not in ops.seen
