"""torch.compile(backend="stagegrad") against the same model run eagerly."""

import copy
import itertools
import os
import subprocess
import sys
import uuid
import warnings

import pytest
import torch
from support import Ops, assert_same, each, storage_ref
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from stagegrad import GradientGenerator, split_backward

pytestmark = pytest.mark.compiler
each_inner = each("inner", ["aot_eager", "inductor"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


class Layers(nn.Sequential):
    """`compile()` leaves a module alone whose forward is torch's own."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def block():
    return Layers(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8), nn.Linear(8, 8))


def compiled(model, inner="aot_eager", **settings):
    twin = copy.deepcopy(model)
    twin.compile(backend="stagegrad", options={"inner": inner}, **settings)
    return twin


def batch(*shape):
    return torch.randn(shape or (4, 8), requires_grad=True)


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


def count_kernels(work, *names):
    """Count by the profiler, which also sees the calls that Inductor's code makes."""
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        result = work()
    names = names or ("aten::mm", "aten::addmm", "aten::bmm")
    return sum(event.name in names for event in trace.events()), result


def has_compiled_node(node):
    below = (child for child, _ in node.next_functions if child is not None)
    return node.name() == "CompiledFunctionBackward" or any(map(has_compiled_node, below))


def assert_splits_right(model, twin, batches, run=lambda model, x: model(x)):
    """Run every B, then every W in reverse, and compare with the eager model."""
    model.zero_grad()
    twin.zero_grad()
    pending = []
    for x, loss in [(x, run(twin, x).square().sum()) for x in batches]:
        assert has_compiled_node(loss.grad_fn)
        (got,), rest = split_backward(loss, x)
        pending.append(rest)
        run(model, x).square().sum().backward()
        torch.testing.assert_close(got, x.grad)
        x.grad = None
    assert all(grad is None for grad in grads(twin))
    for rest in reversed(pending):
        rest.finish()
    assert_same(grads(twin), grads(model))


@each_inner
def test_three_matmuls_in_each_pass(inner):
    model, x = block(), batch()
    twin = compiled(model, inner)
    assert_splits_right(model, twin, [batch(), batch(), batch()])
    loss = twin(x).sum()
    in_b, (_, rest) = count_kernels(lambda: split_backward(loss, x))
    in_w, _ = count_kernels(rest.finish)
    assert (in_b, in_w) == (3, 3)


@each_inner
def test_plain_backward_gives_the_same(inner):
    model, x = block(), batch()
    twin = compiled(model, inner)
    want = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
    twin(x).square().sum().backward()
    assert_same([x.grad, *grads(twin)], want)


def test_any_order_of_targets():
    model, x = block(), batch()
    twin = compiled(model)
    want = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
    targets = [x, *twin.parameters()]
    for size in (1, 3):
        for order in itertools.permutations([0, 1, 2, 5, 7], size):
            got = GradientGenerator(twin(x).square().sum(), [targets[i] for i in order])
            assert_same(got, [want[i] for i in order])


def test_weight_part_is_skipped_if_no_target_needs_it():
    twin, x = compiled(block()), batch()
    twin(x).sum().backward()  # compiling calls the kernels too, on fake tensors
    loss = twin(x).sum()
    assert count_kernels(lambda: list(GradientGenerator(loss, [x])))[0] == 3


def test_only_what_the_weight_part_reads_stays_alive():
    x, saved = batch(), []
    twin = compiled(block())

    def remember(tensor):
        saved.append((tuple(tensor.shape), storage_ref(tensor)))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
        loss = twin(x).sum()

    def alive():
        return sorted(shape for shape, ref in saved if shape[0] == 4 and ref() is not None)

    before = alive()
    _, rest = split_backward(loss, x)
    assert set(alive()) <= {(4, 8), (4, 16)} < set(before)
    assert len(alive()) <= 3
    rest.finish()
    assert alive() == [(4, 8)]  # x itself


@each_inner
def test_weights_may_be_updated_between_the_parts(inner):
    model, x = block(), batch()
    twin = compiled(model, inner)
    model(x).square().sum().backward()
    _, rest = split_backward(twin(x).square().sum(), x)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.add_(1)
    rest.finish()
    assert_same(grads(twin), grads(model))


def test_changed_activation_is_refused():
    x = batch()
    _, rest = split_backward(compiled(block())(activation := x * 2).sum(), x)
    with torch.no_grad():
        activation.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        rest.finish()


class Wrapped(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)
        self.p, self.q = (nn.Parameter(torch.randn(8, 8)) for _ in range(2))
        self.body = forward

    def forward(self, x):
        return self.body(self, x)


def graph_break(m, x):
    h = m.a(x).tanh()
    torch._dynamo.graph_break()
    return m.b(h) + h


MODELS = {
    "graph_break": graph_break,
    "tied": lambda m, x: m.a(m.b(m.a(x).tanh()).tanh()),
    "one_gradient_for_two_weights": lambda m, x: x @ (m.p + m.q),
    "low_rank_product": lambda m, x: m.a(x) + x @ (m.p @ m.q) / 8,
    "input_gradient_is_read_later": lambda m, x: (x + m.a(m.p[:4])).sin(),
    "checkpoint_inside": lambda m, x: checkpoint(
        lambda h: m.b(m.a(h).tanh()).sin(), x, use_reentrant=False
    ),
}


@each("name", MODELS)
def test_model(name):
    model = Wrapped(MODELS[name])
    assert_splits_right(model, compiled(model), [batch(), batch()])


def test_overwriting_the_input_gradient_leaves_the_weights_right():
    model, x = Wrapped(MODELS["input_gradient_is_read_later"]), batch()
    twin = compiled(model)
    model(x).sum().backward()
    (gradient,), rest = split_backward(twin(x).sum(), x)
    gradient.zero_()
    rest.finish()
    assert_same(grads(twin), grads(model))


def test_frozen_weight():
    model = block()
    model[2].requires_grad_(False)
    assert_splits_right(model, compiled(model), [batch()])


def test_unused_output():
    model = Wrapped(lambda m, x: (m.a(x).tanh(), m.b(x)))
    twin, x = compiled(model), batch()
    model(x)[0].sum().backward()
    (got,), rest = split_backward(twin(x)[0].sum(), x)
    rest.finish()
    assert_same([got, *grads(twin.a)], [x.grad, *grads(model.a)])
    assert all(grad is None or not grad.any() for grad in grads(twin.b))


def test_checkpoint_around():
    model = block()
    assert_splits_right(
        model,
        compiled(model),
        [batch(), batch()],
        lambda model, x: checkpoint(model, x, use_reentrant=False),
    )


def test_autocast():
    def run(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    model = Wrapped(lambda m, x: m.b(m.a(x).tanh()))
    assert_splits_right(model, compiled(model), [batch()], run)


@each_inner
def test_dynamic_shapes(inner):
    model = block().double()
    batches = [batch(3, rows, 8).detach().double().requires_grad_() for rows in (4, 5, 7)]
    assert_splits_right(model, compiled(model, inner, dynamic=True), batches)


@each_inner
def test_convolution(inner):
    model = Layers(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Conv2d(3, 2, 3)).double()
    twin = compiled(model, inner)
    x = torch.randn(2, 2, 8, 8, dtype=torch.float64, requires_grad=True)
    assert_splits_right(model, twin, [x])
    loss, kernel = twin(x).sum(), "aten::convolution_backward"
    in_b, (_, rest) = count_kernels(lambda: split_backward(loss, x), kernel)
    assert (in_b, count_kernels(rest.finish, kernel)[0]) == (2, 2)


def test_tensor_subclass_weights():
    def pair(*shape):
        return TwoTensor(torch.randn(shape), torch.randn(shape))

    model = nn.Linear(8, 8, bias=False)
    model.weight = nn.Parameter(pair(8, 8))
    x = pair(4, 8).requires_grad_()
    want = torch.autograd.grad(model(x).sin().sum(), [x, model.weight])
    twin = torch.compile(model, backend="stagegrad", options={"inner": "aot_eager"})
    twin(x).sin().sum().backward()
    stages = GradientGenerator(twin(x).sin().sum(), [x, model.weight])
    for expected in want:
        count, got = count_kernels(lambda: next(stages))
        assert_same([got.a, got.b], [expected.a, expected.b])
        assert count == 2


def test_post_hook_on_the_region_sees_real_gradients():
    model, x, seen = block(), batch(), []
    twin = compiled(model)
    model(x).sum().backward()
    output = twin(x)
    output.grad_fn.register_hook(lambda made, _: seen.extend(g.clone() for g in made))
    split_backward(output.sum(), x)[1].finish()
    assert_same(grads(twin), grads(model))
    assert any(torch.equal(gradient, twin[0].weight.grad) for gradient in seen)


@each(("is_parameter", "count"), [(True, 1), (False, 0)])
def test_region_that_cannot_be_cut_says_why_once_if_it_has_parameters(is_parameter, count):
    def product(x, w):
        return (x * w).sin()

    function = torch.compile(product, backend="stagegrad", options={"inner": "aot_eager"})
    x, w = batch(), nn.Parameter(batch(8)) if is_parameter else batch(8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            got = GradientGenerator(function(x, w).sum(), [x, w])
            assert_same(got, torch.autograd.grad(product(x, w).sum(), [x, w]))
    messages = [str(warning.message) for warning in caught]
    assert ["no matmul" in text for text in messages if "whole" in text] == [True] * count


def test_split_none_runs_both_parts_at_once():
    twin, x = compiled(block()), batch()
    twin(x).sum().backward()
    stages = GradientGenerator(twin(x).sum(), [x, twin.parameters()], split="none")
    with Ops() as ops:
        next(stages)
    assert ops.seen.count("mm") == 6


def test_second_backward_is_refused():
    x = batch()
    loss = compiled(block())(x).sum()
    split_backward(loss, x)[1].finish()
    with pytest.raises(RuntimeError, match="second time"):
        split_backward(loss, x)


@each_inner
def test_retained_graph_gives_the_same_twice(inner):
    model, x = block(), batch()
    twin = compiled(model, inner)
    twin(x).sum().backward()
    want = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
    loss = twin(x).square().sum()
    for _ in range(2):
        assert_same(GradientGenerator(loss, [x, *twin.parameters()], retain_graph=True), want)


def test_double_backward_is_refused():
    twin, x = compiled(block()), batch()
    stages = GradientGenerator(twin(x).square().sum(), [x, twin[0].weight], create_graph=True)
    _, gradient = stages
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


@each(
    "options,message",
    [
        ({"inner": "tvm"}, "must be 'inductor' or 'aot_eager'"),
        ({"inner": "aot_eager", "max_autotune": True}, "max_autotune"),
        ({"no_such_option": 1}, "no_such_option"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(block(), backend="stagegrad", options=options)(batch())


WITHOUT_IMPORT = """
import sys, torch
from torch._dynamo.utils import counters
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8))
x = torch.randn(4, 8, requires_grad=True)
targets = [x, *model.parameters()]
loss = torch.compile(model, backend="stagegrad")(x).square().sum()
got = list(sys.modules["stagegrad"].GradientGenerator(loss, targets))
torch.testing.assert_close(got, list(torch.autograd.grad(model(x).square().sum(), targets)))
print(counters["inductor"]["fxgraph_cache_hit"])
"""


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=350)


def test_entry_point_with_a_cold_and_a_warm_cache():
    unseen = uuid.uuid4().hex
    hits = [run_python(WITHOUT_IMPORT, TORCH_COMPILE_CACHE_KEY_TAG=unseen) for _ in range(2)]
    assert [int(count) for count in hits] == [0, 3]


def test_importing_stagegrad_does_not_import_the_compiler():
    modules = run_python("import stagegrad, sys; print(*sys.modules)").split()
    assert "stagegrad._core" in modules
    assert not {"torch._dynamo", "torch._inductor", "stagegrad._compile"} & set(modules)
