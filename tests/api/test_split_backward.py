"""split_backward's arguments, and the weight pass that it returns."""

import copy
import itertools
import re
import warnings

import pytest
import torch
from support import (
    Ops,
    assert_same,
    each,
    failing,
    leaf,
    leaves,
    mlp,
    ops_per_stage,
    oracle,
    queue_callback,
    spied,
    storage_ref,
    transformer,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from stagegrad import split_backward


def network():
    return nn.Sequential(
        nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3, bias=False), nn.Tanh(), nn.Linear(3, 3)
    ).double()


def grads(model):
    return [p.grad for p in model.parameters()]


@each("order", list(itertools.permutations(range(3))), ids=str)
@each("fuse", [False, True])
def test_microbatches_finish_in_any_order(fuse, order):
    x, model = transformer(1)
    inputs = [leaf(*x.shape) for _ in order]
    outputs = [model(x) for x in inputs]
    seeds = [torch.randn_like(y) for y in outputs]
    want = oracle(outputs, [*inputs, *model.parameters()], seeds, retain_graph=True)
    pending = [
        split_backward(*batch, fuse=fuse) for batch in zip(outputs, inputs, seeds, strict=True)
    ]
    assert grads(model) == [None] * 12
    for index in order:
        pending[index][1].finish()
    assert_same([dx for (dx,), _ in pending] + grads(model), want)


def test_many_microbatches_interleave_a_parameter_at_a_time():
    model, inputs = network(), leaves(40)
    outputs = [model(x).sin().sum() for x in inputs]
    want = oracle(outputs, list(model.parameters()), retain_graph=True)
    passes = [split_backward(y, x)[1] for y, x in zip(outputs, inputs, strict=True)]
    for turn in torch.randperm(len(passes) * 5).tolist():
        next(passes[turn // 5])
    assert [len(rest) for rest in passes] == [0] * 40
    assert_same(grads(model), want)


def test_iteration_goes_last_layer_first_and_yields_final_grads():
    x, model = leaf(), network()
    names = {p: name for name, p in model.named_parameters()}
    loss = model(x).sum()
    want = dict(zip(names, oracle(loss, list(names), retain_graph=True), strict=True))
    _, rest = split_backward(loss, x)
    order = []
    for parameter in rest:
        order.append(names[parameter])
        assert_same([parameter.grad], [want[parameter]])
        assert sum(g is not None for g in grads(model)) == len(order) == 5 - len(rest)
        parameter.detach().zero_()  # an optimizer step, which no later gradient may feel
    assert [name[0] for name in order] == ["4", "4", "2", "0", "0"]


def test_each_step_does_one_weights_matmul():
    loss, (x, *_) = mlp()
    assert ops_per_stage(split_backward(loss, x)[1], "mm") == [1, 1]


def test_tied_weight_is_yielded_once():
    x, tied, middle = leaves(3)
    assert [id(p) for p in split_backward(x @ tied @ middle @ tied, x)[1]] == [id(middle), id(tied)]


def test_finish_after_some_steps_and_again():
    x, model = leaf(), network()
    loss = model(x).sum()
    want = oracle(loss, list(model.parameters()), retain_graph=True)
    _, rest = split_backward(loss, x)
    next(rest)
    rest.finish()
    rest.finish()
    assert (len(rest), list(rest)) == (0, [])
    assert_same(grads(model), want)


def test_close_discards_in_silence():
    loss, (x, w2, w1) = mlp()
    with warnings.catch_warnings(record=True, action="always") as caught:
        _, rest = split_backward(loss, x)
        next(rest)
        rest.close()
        rest.finish()
        assert list(rest) == []
        del rest
    assert (caught, w2.grad is not None, w1.grad) == ([], True, None)


@each("steps", [0, 1])
def test_dropping_an_unfinished_pass_warns(steps):
    loss, (x, *_) = mlp()
    _, rest = split_backward(loss, x)
    list(itertools.islice(rest, steps))
    with pytest.warns(RuntimeWarning, match=f"{2 - steps} parameter"):
        del rest


@each("compiles", [False, pytest.param(True, marks=pytest.mark.compiler)])
def test_the_step_after_a_dropped_pass_is_refused(compiles):
    loss, (x, w2, w1) = mlp()
    _, rest = split_backward(loss, x)
    next(rest)
    with pytest.warns(RuntimeWarning):
        del rest
    torch.optim.SGD([w2]).step()  # its gradient is whole
    step, before = torch.optim.SGD([w2, w1]).step, w2.detach().clone()
    if compiles:
        step = torch.compile(step, backend="eager")
    with pytest.raises(RuntimeError, match="gradients of 1 of this optimizer's parameters"):
        step()
    assert torch.equal(w2, before)
    step()  # the error is raised once
    assert not torch.equal(w2, before)


def test_a_closed_pass_allows_the_step():
    loss, (x, *weights) = mlp()
    split_backward(loss, x)[1].close()
    assert torch.optim.SGD(weights).step() is None


def test_stage_without_weights_leaves_nothing_to_warn_of():
    x = leaf()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(split_backward(x.sin(), x)[0], [x.cos()])
    assert caught == []


@each("drain", [lambda rest: rest.finish(), list], ids=["finish", "iterate"])
def test_a_failed_weight_pass_does_not_look_finished(drain):
    loss, (x, w2, _) = mlp()
    w2.register_hook(failing())
    _, rest = split_backward(loss, x)
    with pytest.raises(ZeroDivisionError):
        drain(rest)
    for again in (list, next, type(rest).finish):
        with pytest.raises(RuntimeError, match="failed earlier, with ZeroDivisionError"):
            again(rest)
    assert len(rest) == 0


def test_dropping_a_copy_leaves_the_weight_pass_alone():
    loss, (x, w2, _) = mlp()
    want = oracle(loss, [w2], retain_graph=True)
    _, rest = split_backward(loss, x)
    copy.copy(rest)
    with pytest.raises(TypeError):
        copy.deepcopy(rest)
    rest.finish()
    assert_same([w2.grad], want)


def test_graph_behind_a_non_leaf_input_is_left_alone():
    source, early, late = leaves(3)
    x = (source @ early).tanh()
    loss = (x @ late).sin().sum()
    want = oracle(loss, [source, early, late], retain_graph=True)
    (dx,), rest = split_backward(loss, x)
    assert [id(p) for p in rest] == [id(late)]
    assert (source.grad, early.grad) == (None, None)
    x.backward(dx)
    assert_same([source.grad, early.grad, late.grad], want)


def test_two_stages_in_one_graph_share_a_weight():
    source, w = leaves(2)
    x = (source @ w).tanh()
    loss = (x @ w).sin().sum()
    want = oracle(loss, [source, w], retain_graph=True)
    dx, second = split_backward(loss, x)
    (d_source,), first = split_backward(x, source, dx)
    second.finish()
    first.finish()
    assert_same([d_source, w.grad], want)


def test_non_leaf_input_keeps_no_grad():
    source, w = leaves(2)
    x = source.sin()
    x.retain_grad()
    split_backward(x @ w, x)[1].finish()
    assert x.grad is None


def test_inputs_that_are_outputs_of_one_node():
    source, w = leaf(2, 3, 3), leaf()
    p, q = source.unbind()
    loss = (p @ w * q).sum()
    want = oracle(loss, [p, q, w], retain_graph=True)
    input_grads, rest = split_backward(loss, [p, q])
    rest.finish()
    assert_same([*input_grads, w.grad, source.grad], [*want, None])


def test_sibling_of_an_input_is_followed_to_its_leaf():
    source, w = leaf(2, 3, 3), leaf()
    p, q = source.unbind()
    loss = (p @ w * q).sum()
    want = oracle(loss, [source, w], retain_graph=True)
    (dp,), rest = split_backward(loss, p)
    rest.finish()
    p.backward(dp)
    assert_same([source.grad, w.grad], want)


def test_input_that_the_stage_changes_in_place_is_given_as_an_edge():
    source, w = leaves(2)
    x = source.clone()
    edge = torch.autograd.graph.get_gradient_edge(x)
    (dx,), rest = split_backward(x.mul_(w), edge)
    rest.finish()
    assert_same([dx, w.grad], [w, source])


def test_first_stage_may_step_in_post_accumulate_hooks():
    def step(parameter):
        parameter.detach().zero_()

    model = nn.Sequential(nn.Embedding(5, 3), network()).double()
    loss = model(torch.arange(4)).sin().sum()
    want = oracle(loss, list(model.parameters()), retain_graph=True)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    split_backward(loss, [])[1].finish()
    assert_same(grads(model), want)


def test_input_that_is_passed_on_and_repeated():
    x, w = leaves(2)
    ones = torch.ones_like(x)
    input_grads, rest = split_backward([x, x @ w], [x, None, x])
    rest.finish()
    assert type(input_grads) is tuple
    assert_same([*input_grads, x.grad], [ones + ones @ w.t(), None, ones + ones @ w.t(), None])


def test_nothing_needs_a_gradient():
    input_grads, rest = split_backward([torch.ones(2), None], [torch.ones(2), leaf()])
    assert (input_grads, list(rest)) == ((None, None), [])


def test_buffers_may_be_reused_between_the_passes():
    x, w = leaves(2)
    seed = leaf().detach()
    want = x.t() @ seed
    (dx,), rest = split_backward(x @ w + x, x, seed)
    seed.data.zero_()
    dx.data.zero_()
    rest.finish()
    assert_same([w.grad], [want])


def test_output_may_be_deallocated_before_the_backward():
    (x, w), seed = leaves(2), leaf().detach()
    y = x @ w
    y.data = y.new_empty(1)  # as pipeline runtimes do once they have sent it
    split_backward(y, x, seed)[1].finish()
    assert_same([w.grad], [x.t() @ seed])


def test_final_callback_and_accumulate_hooks_wait_for_the_weight_pass():
    (x, w), log = leaves(2), []
    w.register_post_accumulate_grad_hook(lambda _: log.append("accumulated"))
    _, rest = split_backward(
        spied(x @ w, lambda: queue_callback(lambda: log.append("callback"))), x
    )
    assert log == []
    rest.finish()
    assert log == ["accumulated", "callback"]


@each(
    "call,error,name",
    [
        (
            lambda x, y: split_backward([None, y], x, [None, torch.ones(2)]),
            ValueError,
            "grad_outputs[1]",
        ),
        (lambda x, y: split_backward([None, y], x, [None, 1.0]), TypeError, "grad_outputs[1]"),
        (lambda x, y: split_backward([None, y], x, [None]), ValueError, "grad_outputs has 1"),
        (lambda x, y: split_backward([y, {"aux": y}], x), TypeError, "outputs[1]"),
        (lambda x, y: split_backward(y, [3, (x,)]), TypeError, "inputs[1]"),
        (lambda x, y: split_backward({"logits": y}, x), TypeError, "outputs"),
        (lambda x, y: split_backward(y, x, fuse="yes"), TypeError, "fuse"),
    ],
)
def test_bad_argument_is_named_and_leaves_the_graph_usable(call, error, name):
    x = leaf()
    y = x.sin()
    with pytest.raises(error, match=re.escape(name)):
        call(x, y)
    assert_same(oracle(y.sum(), [x]), [x.cos()])


class Allocations(TorchDispatchMode):
    """Watches the storage of every tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.refs = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = result if isinstance(result, tuple | list) else [result]
        self.refs += [storage_ref(t) for t in tensors if isinstance(t, torch.Tensor)]
        return result

    def sizes(self, ignore):
        """Return the element counts of the double tensors that are still alive."""
        alive = {ref() for ref in self.refs} - {None, *(t.untyped_storage() for t in ignore)}
        return sorted(storage.nbytes() // 8 for storage in alive)


@each("checkpointed", [False, True])
def test_only_linear_inputs_and_output_gradients_wait(checkpointed):
    tokens, model = (
        10,
        nn.Sequential(
            nn.LayerNorm(3), nn.Linear(3, 5), nn.GELU(), nn.Dropout(), nn.Linear(5, 7), nn.Tanh()
        ).double(),
    )
    x = leaf(2, tokens // 2, 3)
    with Allocations() as made:
        y = (
            checkpoint(model, x, use_reentrant=False, preserve_rng_state=False)
            if checkpointed
            else model(x)
        )
        rest = split_backward(y, x)[1]
        del y
        norm_gradients, linears = [3, 3], [3 * tokens, 5 * tokens, 5 * tokens, 7 * tokens]
        assert made.sizes([x, *model.parameters()]) == norm_gradients + linears
        next(rest), next(rest)
        done = [x, *model.parameters(), *(p.grad for p in model[4].parameters())]
        assert made.sizes(done) == norm_gradients + linears[:2]
        rest.finish()
    assert made.sizes([x, *model.parameters(), *grads(model)]) == []


def test_finish_accumulates_each_gradient_before_it_makes_the_next():
    x, model = leaf(), network()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    _, rest = split_backward(model(x), x)
    with Ops() as ops:
        rest.finish()
    steps = [name for name in ops.seen if name in ("mm", "add_")]
    assert steps == ["mm", "add_", "add_", "mm", "add_", "mm", "add_", "add_"]


def test_each_parameter_may_be_updated_as_soon_as_it_is_yielded():
    model = torch.nn.Sequential(
        torch.nn.Embedding(5, 4), torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    )
    tokens = torch.arange(5)
    want = oracle(model(tokens).square().sum(), list(model.parameters()))
    for parameter in split_backward(model(tokens).square().sum(), [])[1]:
        parameter.data.zero_()
    assert_same([parameter.grad for parameter in model.parameters()], want)
