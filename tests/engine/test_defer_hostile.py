"""Backwards that are written to trip `defer_matmuls`. Each must give torch's gradients."""

import copy
import ctypes
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import Ops, each
from support.backwards import (
    PRODUCT,
    assert_identical,
    linear,
    plain,
    split_like_torch,
    two_layers,
)
from support.ranks import grid, on_ranks
from torch.distributed.tensor import DTensor, Shard

import stagegrad
from stagegrad import split_backward
from stagegrad._torch.releases import since

sees_pointers = pytest.mark.skipif(not since(2, 13), reason="storages have hooks from torch 2.13")


def run(rule):
    layer = linear(rule)
    return split_like_torch(lambda seed: two_layers(layer, seed))


def assert_runs_early(rule, reason):
    flops, [obstacle] = run(rule)
    assert (flops, obstacle.node, obstacle.count) == (0, "LinearBackward", 2)
    assert reason in obstacle.reason


def assert_waits(rule):
    assert run(rule) == (2 * PRODUCT, ())


def on_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def raw_zero(address, tensor):
    ctypes.memset(address, 0, tensor.numel() * tensor.element_size())


# ---- Operands

WRITES = {
    "in place": lambda t: t.mul_(0),
    "data": lambda t: t.data.zero_(),
    "view": lambda t: t.t()[0].fill_(1),
    "index": lambda t: t.__setitem__(t > 0, 0),
    "out": lambda t: torch.add(t, 1, out=t),
    "foreach": lambda t: torch._foreach_zero_([t]),
    "storage": lambda t: t.untyped_storage().fill_(0),
    "resize": lambda t: t.resize_(1000).zero_(),
    "transpose": lambda t: t.t_().zero_(),
}
RAW_WRITES = {
    "numpy": lambda t: t.detach().numpy().fill(0),
    "pointer": lambda t: raw_zero(t.data_ptr(), t),
    "pointer after a read": lambda t: (t.cumsum(0), t @ t.t(), raw_zero(t.data_ptr(), t)),
    "thread": lambda t: on_a_thread(t.data.zero_),
}


def writing(write, operand):
    def rule(g, x, w):
        operands = {"gradient": g, "saved": x, "temporary": x + 0}
        gradients = plain(g, operands["saved" if operand == "gradient" else operand], w)
        write(operands[operand].detach())
        return gradients

    return rule


operands = each("operand", ["gradient", "saved", "temporary"])


@operands
@each("how", WRITES)
def test_a_write_to_an_operand_computes_its_readers_first(how, operand):
    assert_runs_early(writing(WRITES[how], operand), "write to a matmul's operand")


@sees_pointers
@operands
@each("how", RAW_WRITES)
def test_so_does_taking_a_pointer(how, operand):
    assert_runs_early(writing(RAW_WRITES[how], operand), "raw pointer")


def test_the_input_gradient_may_go_over_the_input():
    def rule(g, x, w):
        dw = g.t() @ x
        return torch.mm(g, w, out=x.detach()), dw

    assert_runs_early(rule, "aten::mm write")


def test_an_operand_may_be_replaced_or_cloned_lazily():
    def replacing(g, x, w):
        gradients = plain(g, x, w)
        x.data = torch.empty(0, dtype=x.dtype)
        return gradients

    assert_waits(replacing)
    assert_runs_early(writing(lambda t: (torch._lazy_clone(t), t.zero_()), "saved"), "operand")


@sees_pointers
def test_a_kernel_may_move_the_version_before_it_writes_as_inductors_do():
    def write(tensor):
        torch.autograd.graph.increment_version(tensor)
        raw_zero(tensor.data_ptr(), tensor)

    assert_runs_early(writing(write, "saved"), "raw pointer")


def test_a_write_that_only_the_version_shows_is_an_error():
    def rule(g, x, w):
        address = g.data_ptr()
        gradients = plain(g, x, w)
        raw_zero(address, g)
        torch.autograd.graph.increment_version(g)
        return gradients

    y, g, x, _ = two_layers(linear(rule))
    with pytest.raises(RuntimeError, match="freed or modified"):
        split_backward(y, x, g)


def test_an_operand_that_numpy_can_reach_is_copied_first():
    def rule(g, x, w):
        array = x.detach().numpy()
        gradients = plain(g, x, w)
        array.fill(0)
        return gradients

    assert_waits(rule)


def test_check_finds_a_write_through_an_older_pointer():
    def rule(g, x, w):
        address = x.data_ptr()
        gradients = plain(g, x, w)
        raw_zero(address, x)
        return gradients

    assert not stagegrad.check(lambda: two_layers(linear(rule))[::2]).ok


def test_a_backward_that_frees_a_storage_runs_whole():
    @stagegrad.defer_matmuls
    class Freeing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w.t()

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            gradients = plain(g, x, w)
            x.untyped_storage().resize_(0)
            return gradients

    flops, [obstacle] = split_like_torch(lambda seed: two_layers(Freeing.apply, seed))
    assert flops == 0
    assert "resizes a storage" in obstacle.reason


def test_freeing_an_operand_out_of_sight_is_an_error():
    y, g, x, _ = two_layers(linear(writing(lambda t: t.untyped_storage().resize_(0), "saved")))
    with pytest.raises(RuntimeError, match="operand of aten::mm was freed"):
        split_backward(y, x, g)


# ---- Workspaces


@each("memory", [torch.empty, lambda size: torch.from_numpy(np.empty(size, np.float32))])
@each("fill", [torch.Tensor.copy_, lambda to, x: to.data.copy_(x)])
def test_an_operand_in_a_workspace_waits_as_a_copy(memory, fill):
    workspace = memory(200).view(torch.float64)

    def rule(g, x, w):
        gathered = workspace[: x.numel()].view_as(x)
        fill(gathered, x)
        return plain(g, gathered, w)

    assert_waits(rule)


@each("keep", [lambda t: t, torch.Tensor.detach, torch.Tensor.untyped_storage])
@each("operand", ["gradient", "saved", "temporary"])
def test_so_does_one_that_is_put_in_a_pool_for_the_next_layer(keep, operand):
    pool = []

    def rule(g, x, w):
        for used in pool:
            (used.data if isinstance(used, torch.Tensor) else used).fill_(0)
        x = x + 0 if operand == "temporary" else x
        pool[:] = [keep(g if operand == "gradient" else x)]
        return plain(g, x, w)

    def build(seed):
        pool.clear()
        return two_layers(layer, seed)

    layer = linear(rule)
    assert split_like_torch(build) == (2 * PRODUCT, ())


def test_so_does_a_saved_workspace_that_the_next_forward_fills():
    workspaces = {}

    @stagegrad.defer_matmuls
    class Staging(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            staged = workspaces.setdefault(x.shape, torch.empty_like(x))
            staged.data.copy_(x)
            ctx.save_for_backward(staged, w)
            return x @ w.t()

        @staticmethod
        def backward(ctx, g):
            return plain(g, *ctx.saved_tensors)

    assert split_like_torch(lambda seed: two_layers(Staging.apply, seed)) == (2 * PRODUCT, ())


def test_the_weight_gradient_may_come_in_a_buffer():
    buffer = torch.empty(32, dtype=torch.float64)
    layer = linear(lambda g, x, w: (g @ w, torch.mm(g.t(), x, out=buffer.view_as(w))))
    y, g, x, weights = two_layers(linear())
    wanted = torch.autograd.grad(y, weights, g)
    y, g, x, weights = two_layers(layer)
    _, rest = split_backward(y, x, g)
    assert ["into an existing tensor" in each.reason for each in rest.plan.obstacles] == [True]
    buffer.data.zero_()
    rest.finish()
    assert_identical([weight.grad for weight in weights], wanted)


def test_a_bias_gradient_may_come_in_a_buffer():
    buffer = torch.empty(3, dtype=torch.float64)

    @stagegrad.defer_matmuls
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, b):
            ctx.save_for_backward(x, w)
            return x @ w.t() + b

        @staticmethod
        def backward(ctx, g):
            return *plain(g, *ctx.saved_tensors), torch.sum(g, 0, out=buffer)

    def build(seed):
        torch.manual_seed(seed)
        x, w, b = (torch.randn(s).double().requires_grad_() for s in ((3, 3), (3, 3), 3))
        return Affine.apply(x, w, b), torch.randn_like(x), x, [w, b]

    assert split_like_torch(build) == (54, ())


# ---- Results


def through_pointer(t):
    return list((ctypes.c_double * t.numel()).from_address(t.data_ptr()))


def assigned(t):
    holder = torch.empty(0, dtype=t.dtype)
    holder.data = t
    return through_pointer(holder)


def in_a_thread(t):
    found = []
    on_a_thread(lambda: found.append(t.tolist()))
    return found


class Tagged(torch.Tensor):
    pass


READS = {
    "sum": lambda t: t.sum().item(),
    "bool": lambda t: bool(t.isfinite().all()),
    "element": lambda t: float(t[1, 2]),
    "repr": repr,
    "tolist": lambda t: t.t().tolist(),
    "numpy": lambda t: t.numpy().tolist(),
    "array": lambda t: np.asarray(t).tolist(),
    "pointer": through_pointer,
    "pointer of data": lambda t: through_pointer(t.data),
    "pointer of a cast": lambda t: through_pointer(t.float().double()),
    "assigned to data": assigned,
    "storage": lambda t: t.untyped_storage().tolist(),
    "dlpack": lambda t: torch.from_dlpack(t).tolist(),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)).tolist(),
    "deepcopy": lambda t: copy.deepcopy(t).tolist(),
    "parameter": lambda t: torch.nn.Parameter(t).tolist(),
    "subclass": lambda t: t.as_subclass(Tagged).tolist(),
    "vmap": lambda t: torch.vmap(torch.sum)(t).tolist(),
    "sparse": lambda t: t.to_sparse().values().tolist(),
    "thread": in_a_thread,
}


@each("how", READS)
def test_a_result_that_is_read_has_its_values(how):
    seen = []

    def rule(g, x, w):
        dx, dw = plain(g, x, w)
        seen.append(READS[how](dw))
        return dx, dw

    assert_runs_early(rule, "a matmul's result")
    assert seen[:4] == seen[4:]


def test_a_result_may_be_looked_at_without_its_values():
    seen = []

    def rule(g, x, w):
        dx, dw = plain(g, x, w)
        for t in dw, dw.t(), dw[1:].float(), dw.t().contiguous(), dw.t().half():
            looks = t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, t.is_contiguous()
            seen.append((type(t), t.requires_grad, *looks))
        return dx, dw

    assert_waits(rule)
    assert seen[:20] == seen[20:]


@each(
    "change",
    [
        lambda dw: dw.mul_(2),
        lambda dw: (dw.t()[0].zero_(), dw)[1],
        lambda dw: (dw.numpy().fill(1), dw)[1],
        lambda dw: (dw.clone(), dw.zero_())[0],
        lambda dw: torch.stack(dw.unbind()),
        lambda dw: dw * 0.5,
    ],
)
def test_a_result_may_be_changed(change):
    assert_runs_early(lambda g, x, w: (g @ w, change(g.t() @ x)), "a matmul's")


@each("keep", [lambda t: t, torch.t, torch.Tensor.float, lambda t: t.data])
def test_a_result_that_is_kept_is_computed(keep):
    kept = []

    def rule(g, x, w):
        dx, dw = plain(g, x, w)
        kept.append(keep(dw))
        return dx, dw

    assert_runs_early(rule, "keeps a reference")
    assert_identical(kept[4:], kept[:4])


def test_a_weak_reference_does_not_reach_a_result_that_waits():
    references = []

    def rule(g, x, w):
        dx, dw = plain(g, x, w)
        references.append(weakref.ref(dw))
        return dx, dw

    y, g, x, _ = two_layers(linear(rule))
    _, rest = split_backward(y, x, g)
    assert [reference() for reference in references] == [None, None]
    rest.close()


@each("add", [torch.Tensor.addmm_, lambda to, a, b: to.add_(a @ b)])
def test_a_backward_may_accumulate_by_itself(add):
    totals = {}

    def rule(g, x, w):
        add(totals.setdefault(w.shape, torch.zeros_like(w)), g.t(), x)
        return g @ w, torch.zeros_like(w)

    y, g, x, _ = two_layers(linear(rule))
    y.backward(g)
    wanted, totals = totals, {}
    y, g, x, _ = two_layers(linear(rule))
    _, rest = split_backward(y, x, g)
    assert_identical(totals.values(), wanted.values())
    assert ["aten::add" in obstacle.reason for obstacle in rest.plan.obstacles] == [True]
    rest.finish()


def test_a_kernel_of_its_own_is_named():
    def rule(g, x, w):
        return g @ w, torch.from_numpy(g.numpy().T @ x.detach().numpy())

    assert_runs_early(rule, "a kernel of its own")


def test_a_matmul_that_both_gradients_need_is_no_obstacle():
    def rule(g, x, w):
        shared = g @ torch.eye(g.shape[1], dtype=g.dtype)
        return plain(shared, x, w)

    assert_waits(rule)


# ---- Surroundings


@each("context", [Ops, torch.enable_grad, torch.inference_mode])
def test_a_matmul_in_a_context_of_its_own_runs_there(context):
    def rule(g, x, w):
        with context():
            dw = g.t() @ x
        return g @ w, dw.detach().clone()

    assert_runs_early(rule, "changes the stream, the grad mode")


def test_a_matmul_keeps_the_precision_that_its_backward_set():
    def rule(g, x, w):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("medium")
        dw = g.t() @ x
        torch.set_float32_matmul_precision(before)
        return g @ w, dw

    assert_runs_early(rule, "precision")


@each("engine", [torch.autograd.grad, stagegrad.grad])
def test_a_backward_may_differentiate_by_itself(engine):
    def rule(g, x, w):
        with torch.enable_grad():
            x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
            y = x @ w.t()
        return engine(y, [x, w], g)

    run(rule)


def test_a_backward_may_split_another_that_writes_to_its_operand():
    inner = linear(writing(torch.Tensor.zero_, "saved"))

    def rule(g, x, w):
        dw = g.t() @ x
        with torch.enable_grad():
            x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
            y = inner(x, w)
        (dx,), rest = split_backward(y, x, g)
        rest.finish()
        return dx, dw

    run(rule)


@pytest.mark.compiler
def test_a_backward_may_call_compiled_code():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def scaled(t):
        return 2 * t

    assert_waits(lambda g, x, w: (scaled(g @ w), g.t() @ scaled(x)))


@pytest.mark.compiler
def test_or_a_higher_order_operator():
    def rule(g, x, w):
        return torch.cond(g.sum() > 0, torch.sin, torch.cos, (g @ w,)), g.t() @ x

    assert_waits(rule)


@on_ranks(2)
def test_collectives_and_dtensors():
    def reduced(tensor):
        dist.all_reduce(tensor, async_op=True).wait()
        return tensor

    def sharded(g, x, w):
        mesh = grid(1)["dp"]
        rows = (DTensor.from_local(t, mesh, [Shard(0)]) for t in (g, x))
        return g @ w, (next(rows).t() @ next(rows)).full_tensor()

    assert_waits(lambda g, x, w: (reduced(g @ w), g.t() @ x))
    assert_runs_early(lambda g, x, w: (g @ w, reduced(g.t() @ x)), "result to c10d::allreduce_")
    assert_runs_early(writing(reduced, "gradient"), "lets c10d::allreduce_ write")
    assert_runs_early(sharded, "tensor subclass")


# ---- Errors


def test_an_error_leaves_results_with_values_and_no_trace():
    kept = []

    def rule(g, x, w):
        kept.append((g.t() @ x, g, x))
        raise ZeroDivisionError

    y, g, x, _ = two_layers(linear(rule))
    keys = str(torch._C._dispatch_tls_local_include_set())
    with pytest.raises(ZeroDivisionError):
        split_backward(y, x, g)
    [(dw, g, x)] = kept
    assert_identical([dw], [g.t() @ x.detach()])
    assert str(torch._C._dispatch_tls_local_include_set()) == keys
    assert_waits(plain)


@each("wrong", [lambda g, x: g @ x, lambda g, x: g.t() @ x.float(), lambda g, x: x.addmm(g.t(), x)])
def test_wrong_operands_raise_where_the_backward_expects_it(wrong):
    def rule(g, x, w):
        with pytest.raises(RuntimeError):
            wrong(g, x)
        return plain(g, x, w)

    assert_waits(rule)


def test_a_gradient_of_the_wrong_shape_is_refused():
    y, g, x, _ = two_layers(linear(lambda g, x, w: (g @ w, x.t() @ g)))
    with pytest.raises(RuntimeError, match="invalid gradient"):
        split_backward(y, x, g)[1].finish()


def test_an_operand_that_changes_before_w_is_refused():
    x, w = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    _, rest = split_backward(linear()(activation := x * 2, w), x)
    with torch.no_grad():
        activation.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rest.finish()
