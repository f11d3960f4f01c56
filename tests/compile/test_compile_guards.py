"""A compiled region's W sees changes to what it reads, and finds the right weights."""

import contextlib
import copy

import pytest
import torch
from support import assert_same, count_flops, each
from support.ranks import on_ranks
from torch import nn
from torch._prims.rng_prims import graphsafe_run_with_rng_state
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.fx import Graph, GraphModule

from stagegrad import split_backward
from stagegrad._compile.cut import cut
from stagegrad._compile.weights import Weights

pytestmark = pytest.mark.compiler


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x, side):
        hidden = self.a(x + 1).tanh()
        return self.a(x) + self.b(side) + self.b(hidden), hidden


@each("inner", ["aot_eager", "inductor"])
def test_changing_an_input_or_an_output_between_b_and_w(inner):
    torch.compiler.reset()
    plain = Layers()
    model = copy.deepcopy(plain)
    model.compile(backend="stagegrad", options={"inner": inner})
    for changed in ("x", "side", "hidden"):
        for in_place in (True, False):
            x, side = torch.randn(2, 3, 8, requires_grad=True), torch.randn(2, 3, 8)
            want = torch.autograd.grad(plain(x, side)[0].sum(), list(plain.parameters()))
            y, hidden = model(x, side)
            model.zero_grad()
            _, rest = split_backward(y, x)
            tensor = {"x": x, "side": side, "hidden": hidden}[changed]
            if in_place:
                tensor.detach().normal_()
            else:
                tensor.data = torch.randn_like(tensor)
            refusal = pytest.raises(RuntimeError, match="modified by an inplace")
            with refusal if in_place and changed != "x" else contextlib.nullcontext():
                rest.finish()
                assert_same([p.grad for p in model.parameters()], want)


@each("constants", [1, 2])
@on_ranks(2)
def test_every_weight_waits_beside_constant_dtensors(constants):
    # DTensor's caches hand back an earlier test's equal mesh, which torch 2.16 cannot trace.
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(f"with {constants} constants",))

    def rand(*shape):
        return DTensor.from_local(torch.randn(*shape), mesh, [Replicate()])

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Parameter(rand(8, 8)) for _ in range(3))

        def forward(self, x, tables):
            x = x @ self.a
            for table in tables:
                x = x * table
            return (x.tanh() @ self.b).tanh() @ self.c

    block, x, dy = Block(), rand(4, 8).requires_grad_(), rand(4, 8)
    tables = [rand(8) for _ in range(constants)]
    want = torch.autograd.grad(block(x, tables), list(block.parameters()), dy)
    block.compile(backend="stagegrad", options={"inner": "aot_eager"}, fullgraph=True)
    _, rest = split_backward(block(x, tables), x, dy)
    assert count_flops(rest.finish) == 3 * 2 * 4 * 8 * 8
    assert_same([p.grad.to_local() for p in block.parameters()], [g.to_local() for g in want])


def test_replayed_randomness_stays_in_the_first_part():
    """On CUDA a checkpoint's dropout becomes this operator, with one generator for all passes."""
    aten, graph = torch.ops.aten, Graph()
    context, state, gradient = (graph.placeholder(name) for name in ("context", "state", "g"))
    noise = graph.call_function(
        graphsafe_run_with_rng_state, (aten.rand_like.default, context), {"rng_state": state}
    )
    dropped = graph.call_function(aten.mul.Tensor, (context, noise))
    graph.output([graph.call_function(aten.mm.default, (dropped, gradient))])
    for node in graph.nodes:
        node.meta["val"] = torch.Generator() if node is state else torch.empty(4, 4)
    parts = cut(GraphModule(nn.Module(), graph), Weights(set(), {0}))
    targets = [[node.target for node in part.graph.nodes] for part in (parts.first, parts.second)]
    assert [graphsafe_run_with_rng_state in part for part in targets] == [True, False]
