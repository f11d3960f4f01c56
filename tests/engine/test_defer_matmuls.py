"""`defer_matmuls`: which matmuls wait, and how it works with the rest of the engine."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import Ops, count_flops, each, leaves, ops_per_stage, storage_ref
from support.backwards import (
    COLUMNS,
    INNER,
    PRODUCT,
    ROWS,
    assert_identical,
    linear,
    plain,
    split_like_torch,
    two_layers,
)
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint

import stagegrad
from stagegrad import GradientGenerator, split_backward
from stagegrad._engine import functions
from stagegrad._torch import operators
from stagegrad.integrations._rules import declare_tested

aten = torch.ops.aten


def layers(layer=None, **options):
    layer = layer or linear()
    return lambda seed: two_layers(layer, seed, **options)


def test_the_backward_runs_once_and_half_of_its_work_waits():
    calls = []
    y, g, x, _ = two_layers(linear(lambda *given: calls.append(1) or plain(*given)))
    rest = []
    assert count_flops(lambda: rest.append(split_backward(y, x, g)[1])) == 2 * PRODUCT
    assert [stage.flops for stage in rest[0].plan.stages] == [PRODUCT, PRODUCT]
    assert count_flops(rest[0].finish) == 2 * PRODUCT
    assert len(calls) == 2
    assert split_like_torch(layers()) == (2 * PRODUCT, ())


def test_it_returns_the_class_and_leaves_torchs_engine_alone():
    def ops(declare):
        y, g, *_ = two_layers(linear(declare=declare))
        with Ops() as seen:
            y.backward(g)
        return seen.seen

    assert ops(stagegrad.defer_matmuls) == ops(lambda function: function)
    function = type("Any", (Function,), {})
    assert stagegrad.defer_matmuls(function) is function
    with pytest.raises(TypeError, match="defer_matmuls takes a subclass"):
        stagegrad.defer_matmuls(torch.nn.Linear)


# ---- Operators


def float8(t):
    return t.to(torch.float8_e4m3fn)


def conv_weight(g, x):
    shape = g.shape[1], x.shape[1], 1
    return torch.nn.grad.conv1d_weight(x[..., None], shape, g[..., None]).squeeze(2)


ONE = torch.ones(())
WEIGHT_GRADIENTS = {
    "transposed": lambda g, x: (x.t() @ g).t(),
    "contiguous": lambda g, x: (x.t() @ g).t().contiguous(),
    "reshaped": lambda g, x: (x.t() @ g).t().reshape(-1).view(g.shape[1], -1),
    "cast": lambda g, x: (g.t().bfloat16() @ x.bfloat16()).float(),
    "cast by the engine": lambda g, x: g.t().double() @ x.double(),
    "sliced": lambda g, x: (g.t() @ x).expand(2, -1, -1).split(1)[1][0].detach(),
    "summed by the engine": lambda g, x: g.view(2, ROWS // 2, -1).mT @ x.view(2, ROWS // 2, -1),
    "linear": lambda g, x: F.linear(g.t(), x.t()),
    "einsum": lambda g, x: torch.einsum("ro,ri->oi", g, x),
    "addmm": lambda g, x: torch.addmm(x[0], g.t(), x, beta=0.5, alpha=2),
    "baddbmm": lambda g, x: torch.baddbmm(x[0], g.t()[None], x[None])[0],
    "addbmm": lambda g, x: torch.addbmm(x[0], g.t()[None], x[None]),
    "int": lambda g, x: torch._int_mm(g.t().char(), x.char()).float(),
    "scaled": lambda g, x: torch._scaled_mm(
        float8(g.t().contiguous()), float8(x.t().contiguous()).t(), ONE, ONE, out_dtype=g.dtype
    ),
    "convolution's weight": conv_weight,
    "convolution": lambda g, x: F.conv1d(g.t()[..., None], x.t()[..., None])[..., 0],
    "transposed convolution": lambda g, x: F.conv_transpose1d(g.t()[..., None], x[..., None])[
        ..., 0
    ],
}


def products_in(work):
    with Ops() as ops:
        result = work()
    return result, sum(operators.is_product(f"aten::{op}") or op == "_int_mm" for op in ops.seen)


@each("name", WEIGHT_GRADIENTS)
def test_each_way_to_write_a_weight_gradient_waits(name):
    layer = linear(lambda g, x, w: (g @ w, WEIGHT_GRADIENTS[name](g, x)))
    build = layers(layer, dtype=torch.float32)
    assert split_like_torch(build)[1] == ()
    y, g, x, _ = build(0)
    (_, rest), in_b = products_in(lambda: split_backward(y, x, g))
    assert (in_b, products_in(rest.finish)[1]) == (2, 2)


def test_the_bridge_knows_the_heavy_operators():
    source = (Path(stagegrad.__file__).parent / "csrc/tape/operators.h").read_text()
    known = set(re.findall(r'\{"(\w+)", \w+(?:<.*>)?\},', source))
    heavy = {name for product in operators.PRODUCTS for name in product.operators}
    composite, light = {"linear", "matmul"}, {"mv", "addmv", "_sparse_addmm", "_trilinear"}
    assert heavy - known == composite | light


@each("columns", [8, 4])
def test_grouped_matmuls_wait(columns):
    offsets = torch.tensor([8, 8, 24], dtype=torch.int32)

    @stagegrad.defer_matmuls
    class Experts(Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return torch._grouped_mm(x, w, offsets)

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return torch._grouped_mm(g, w.mT, offsets), torch._grouped_mm(x.t(), g, offsets)

    def build(seed):
        torch.manual_seed(seed)
        x, w = (torch.randn(s, requires_grad=True) for s in ((24, 12), (3, 12, columns)))
        return Experts.apply(x, w), torch.randn(24, columns), x, [w]

    assert split_like_torch(build)[1] == ()
    y, g, x, _ = build(0)
    _, rest = split_backward(y, x, g)
    assert rest.plan.stages[0].flops == 2 * 24 * 12 * columns
    assert products_in(rest.finish)[1] == 1


@each("transposed", [False, True])
@each("dtype", [torch.float32, torch.float64])
@each("layout", [torch.contiguous_format, torch.channels_last])
def test_one_call_for_all_of_a_convolutions_gradients_is_parted(transposed, dtype, layout):
    settings = [2, 1], [1, 0], [1, 1], transposed, [0, 0], 2

    @stagegrad.defer_matmuls
    class Convolution(Function):
        @staticmethod
        def forward(ctx, x, w, b):
            ctx.save_for_backward(x, w)
            return aten.convolution(x, w, b, *settings)

        @staticmethod
        def backward(ctx, g):
            return aten.convolution_backward(g, *ctx.saved_tensors, [4], *settings, [True] * 3)

    def build(seed):
        torch.manual_seed(seed)
        x, w, b = (torch.randn(s, dtype=dtype) for s in ((2, 4, 5, 5), (4, 2, 3, 3), 4))
        x, w, b = (t.requires_grad_() for t in (x.to(memory_format=layout), w, b))
        y = Convolution.apply(x, w, b)
        return y, torch.randn_like(y), x, [w, b]

    flops, obstacles = split_like_torch(build)
    y, g, x, (w, _) = build(0)
    _, rest = split_backward(y, x, g)
    assert (sum(stage.flops for stage in rest.plan.stages), obstacles) == (flops, ())
    w.untyped_storage().resize_(0)  # W needs only its shape
    assert count_flops(rest.finish) == flops > 0


def test_a_subclass_as_an_operand_runs_at_once():
    from torch.testing._internal.two_tensor import TwoTensor

    layer = linear(lambda g, x, w: (g @ w, (TwoTensor(g, g.clone()).t() @ x).a))
    flops, [obstacle] = split_like_torch(layers(layer))
    assert flops == 0
    assert "tensor subclass" in obstacle.reason


# ---- Stages


@each("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2), (1, 2, 0)])
def test_each_matmul_waits_for_its_own_stage(order):
    @stagegrad.defer_matmuls
    class Sum(Function):
        @staticmethod
        def forward(ctx, x, v, w):
            ctx.save_for_backward(x, v, w)
            return x @ (v + w)

        @staticmethod
        def backward(ctx, g):
            x, v, w = ctx.saved_tensors
            return g @ (v + w).t(), x.t() @ g, x.t() @ g

    inputs = leaves(3)
    targets = [inputs[i] for i in order]
    want = torch.autograd.grad(Sum.apply(*inputs).sum(), targets)
    assert_identical(GradientGenerator(Sum.apply(*inputs).sum(), targets), want)
    assert ops_per_stage(GradientGenerator(Sum.apply(*inputs).sum(), targets), "mm") == [1, 1, 1]


def test_two_gradients_may_share_one_matmul():
    @stagegrad.defer_matmuls
    class Joined(Function):
        @staticmethod
        def forward(ctx, x, v, w):
            ctx.save_for_backward(x, torch.cat([v, w]))
            return x @ torch.cat([v, w]).t()

        @staticmethod
        def backward(ctx, g):
            dx, both = plain(g, *ctx.saved_tensors)
            return dx, both[:3], both[3:].clone()

    inputs = leaves(3)
    want = torch.autograd.grad(Joined.apply(*inputs).sin().sum(), inputs)
    got = []
    for gradient in GradientGenerator(Joined.apply(*inputs).sin().sum(), inputs):
        got.append(gradient.clone())
        gradient._base.zero_() if gradient._is_view() else gradient.zero_()
    assert_identical(got, want)
    assert ops_per_stage(GradientGenerator(Joined.apply(*inputs).sum(), inputs), "mm") == [1, 1, 0]


def test_a_matmul_that_nothing_wants_never_runs():
    x, w = leaves(2)
    assert ops_per_stage(GradientGenerator(linear()(x, w).sum(), [x]), "mm") == [1]


def test_each_weight_may_be_updated_as_it_is_yielded():
    y, g, x, weights = two_layers(linear())
    want = torch.autograd.grad(y, weights, g, retain_graph=True)
    for weight in split_backward(y, x, g)[1]:
        weight.detach().zero_()
    assert_identical([weight.grad for weight in weights], want)


def test_a_retained_graph_may_have_two_passes_pending():
    y, g, x, weights = two_layers(linear())
    targets = [x, *weights]
    passes = [GradientGenerator(y, targets, g * k, retain_graph=True) for k in (1, 2)]
    got = zip(*zip(*passes, strict=True), strict=True)
    for k, gradients in enumerate(got, 1):
        assert_identical(gradients, torch.autograd.grad(y, targets, g * k, retain_graph=True))


def test_create_graph_runs_it_whole():
    def penalty(engine):
        y, g, x, weights = two_layers(linear())
        gradients = engine(y, [x, *weights], g, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), weights)

    torch.testing.assert_close(penalty(GradientGenerator), penalty(torch.autograd.grad))
    y, g, x, weights = two_layers(linear())
    [obstacle] = GradientGenerator(y, [x, *weights], g, create_graph=True).plan.obstacles
    assert "create_graph" in obstacle.reason


# ---- The rest of the engine


@each("end", ["finish", "close"])
def test_what_waits_is_counted_and_freed_and_not_copied(end):
    x, w = leaves(2)
    hidden = x * 2
    y = linear()(hidden, w)
    references = [storage_ref(hidden)]
    y.register_hook(lambda gradient: references.append(storage_ref(gradient)))
    loss = y.sin().sum()
    del hidden, y
    _, rest = split_backward(loss, x)
    assert [reference() is not None for reference in references] == [True, True]
    assert rest._pass.core.held_bytes == 2 * x.nbytes
    getattr(rest, end)()
    assert [reference() for reference in references] == [None, None]


@each("layers_held", [0, 1, 2])
def test_hold_limit(layers_held):
    limit = layers_held * 8 * ROWS * (INNER + COLUMNS)
    assert split_like_torch(layers(), hold_limit=limit)[0] == layers_held * PRODUCT


def test_a_checkpoint_recomputes_once():
    layer, calls = linear(), []

    def body(x, w):
        calls.append(1)
        return layer(x.cos(), w).cos()

    build = layers(lambda x, w: checkpoint(body, x, w, use_reentrant=False))
    assert split_like_torch(build) == (2 * PRODUCT, ())
    assert len(calls) == 4 * 2 * 2  # passes, layers, and runs of each


def test_an_offloader_unpacks_once():
    unpacked = []
    with torch.autograd.graph.saved_tensors_hooks(
        torch.clone, lambda t: unpacked.append(1) or t.clone()
    ):
        x, w = leaves(2)
        y = linear()(x, w)
    _, rest = split_backward(y, x)
    assert count_flops(rest.finish) > 0
    assert len(unpacked) == 2


@each("around_w", [False, True])
@each("in_backward", [False, True])
def test_autocast_is_that_of_the_backward(in_backward, around_w):
    def rule(g, x, w):
        with torch.autocast("cpu", torch.bfloat16, enabled=in_backward):
            return g @ w, torch.mm(g.t(), x)

    y, g, x, weights = two_layers(linear(rule), dtype=torch.float32)
    want = torch.autograd.grad(y, weights, g, retain_graph=True)
    _, rest = split_backward(y, x, g)
    with torch.autocast("cpu", torch.float16, enabled=around_w):
        assert count_flops(rest.finish) == 2 * PRODUCT
    assert_identical([weight.grad for weight in weights], want)


def test_hooks_see_real_gradients_once():
    def seen_by(engine):
        seen = []
        y, g, x, weights = two_layers(linear())
        node = y.grad_fn.next_functions[0][0]
        node.register_prehook(lambda gradients: (2 * gradients[0],))
        for weight in weights:
            weight.register_hook(lambda gradient: seen.append(gradient.clone()))
            weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad))
        engine(y, g, x)
        return seen

    got = seen_by(lambda y, g, x: split_backward(y, x, g)[1].finish())
    assert_identical(got, seen_by(lambda y, g, x: y.backward(g)))


def test_a_post_hook_makes_it_run_whole():
    x, w = leaves(2)
    y, seen = linear()(x, w), []
    y.grad_fn.register_hook(lambda gradients, _: seen.extend(gradients))
    (dx,), rest = split_backward(y, x)
    assert ["post-hook" in obstacle.reason for obstacle in rest.plan.obstacles] == [True]
    rest.finish()
    assert_identical(seen, [dx, w.grad])


def test_check():
    report = stagegrad.check(lambda: two_layers(linear())[::2])
    assert report.ok, report
    assert (report.flops_in_b, report.flops_in_w) == (2 * PRODUCT, 2 * PRODUCT)


@each("shapes", [False, True])
def test_the_profiler_may_watch(shapes):
    with torch.profiler.profile(record_shapes=shapes):
        assert split_like_torch(layers()) == (2 * PRODUCT, ())


# ---- The plan's advice


def obstacles_of(backward, shape=(3, 3)):
    members = {"forward": staticmethod(lambda ctx, x, w: x * w), "backward": staticmethod(backward)}
    function = type("Scale", (Function,), members | {"__module__": "their.layers"})
    x, w = torch.ones(3, 3, requires_grad=True), torch.ones(shape, requires_grad=True)
    return GradientGenerator(function.apply(x, w), [x, w]).plan.obstacles


def test_the_cure_is_the_line_to_add():
    [obstacle] = obstacles_of(lambda ctx, g: ctx.kernel(g))
    assert obstacle.cure == "add the line stagegrad.defer_matmuls(their.layers.Scale)"


def test_a_function_that_makes_no_matrix_is_not_named():
    assert obstacles_of(lambda ctx, g: ctx.kernel(g), shape=3) == ()


def test_a_subclass_with_another_backward_is_declared_again():
    parent = linear().__self__
    assert functions.rule_for(type("Same", (parent,), {})) == functions.DEFERS
    child = type("Other", (parent,), {"backward": staticmethod(lambda ctx, g: None)})
    assert functions.rule_for(child) == functions.PLAIN
    assert functions.rule_for(stagegrad.defer_matmuls(child)) == functions.DEFERS


# ---- Libraries


@each("version", ["1.2.7+local", "1.20.0", None])
def test_a_librarys_rule_holds_for_tested_releases(version, monkeypatch):
    library = types.ModuleType("theirs")
    library.Linear = linear(declare=lambda function: function).__self__
    library.Linear.__module__, library.Linear.__qualname__ = "theirs", "Linear"
    if version:
        library.__version__ = version
    monkeypatch.setitem(sys.modules, "theirs", library)
    monkeypatch.setattr(functions, "_by_name", {})
    declare_tested("theirs", ["1.2"], {"theirs.Linear": functions.DEFERS})
    if version != "1.2.7+local":
        flops, [obstacle] = split_like_torch(layers(library.Linear.apply))
        assert flops == 0
        assert "tested with theirs 1.2" in obstacle.reason
        assert "stagegrad.defer_matmuls(theirs.Linear)" in obstacle.cure
        stagegrad.defer_matmuls(library.Linear)
    assert split_like_torch(layers(library.Linear.apply)) == (2 * PRODUCT, ())


@pytest.mark.multiprocess
def test_no_library_is_imported_with_stagegrad_or_with_its_rules():
    program = """if True:
        import sys, stagegrad
        assert "stagegrad.integrations" not in sys.modules
        from stagegrad.integrations import deepspeed, megatron, torchao
        assert not {"deepspeed", "megatron", "torchao"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", program], check=True)
