"""measure counts the right bytes, gives each pass its own work, and leaves no trace."""

import copy
import random
import threading
import time

import numpy as np
import pytest
import torch
from support import each
from support.ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagegrad._plan.meter import Meter
from stagegrad._torch import allocations, dispatch
from stagegrad.schedules import fit, measure

ROWS, WIDTH = 16, 32
UNIT = 4 * ROWS * WIDTH  # the bytes of one activation


def rows(requires_grad=True):
    return torch.randn(ROWS, WIDTH, requires_grad=requires_grad)


def linear():
    return nn.Linear(WIDTH, WIDTH, bias=False)


class Block(nn.Module):
    def __init__(self, layer_idx=0, reentrant=None, repeats=1):
        super().__init__()
        self.layer_idx, self.reentrant, self.repeats = layer_idx, reentrant, repeats
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def inner(self, x):
        for _ in range(self.repeats):
            x = self.down(nn.functional.gelu(self.up(x)))
        return x

    def forward(self, x):
        if self.reentrant is None:
            return self.inner(x)
        return checkpoint(self.inner, x, use_reentrant=self.reentrant, preserve_rng_state=False)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(linear() for _ in range(3))
        self.tokens, self.history, self.calls = torch.zeros(3), [], 0

    def forward(self, x):
        share, choice = self.router(x).softmax(-1).max(-1)
        self.tokens += choice.bincount(minlength=3)
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        self.balance = share.mean()
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            output[choice == index] = expert(x[choice == index])
        return output * share[:, None]


def held(cost):
    return cost.held_after_forward / UNIT, cost.held_after_input / UNIT


@each(
    "make,want",
    [
        (linear, (1, 2)),  # its output; then its input and its output's gradient
        (Block, (9, 10)),
        (lambda: Block(reentrant=False), (1, 10)),
        (lambda: Block(reentrant=True), (1, 0)),
        (lambda: Block().requires_grad_(False), (5, 0)),
        (lambda: nn.ReLU(inplace=True), (0, 0)),
        (nn.Identity, (0, 0)),
    ],
)
def test_bytes_held(make, want):
    (cost,) = measure([layer := make()], rows())
    assert held(cost) == want
    assert cost.sent == UNIT
    assert cost.parameters == 4 * sum(weight.numel() for weight in layer.parameters())


def test_the_transient_covers_a_recompute():
    plain, checkpointed = measure([Block(), Block(reentrant=False)], rows())
    assert checkpointed.transient - plain.transient == 8 * UNIT


def test_each_pass_is_charged_its_own_work(monkeypatch):
    """The clock counts FLOPs here, so the times are exact."""
    frozen = Block().requires_grad_(False)
    layers = [frozen, linear(), Block(), Block(reentrant=False), copy.deepcopy(frozen)]
    with Meter() as counter, monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: counter.flops / (2 * ROWS * WIDTH**2))
        costs = measure(layers, rows(requires_grad=False))
    times = [(cost.forward, cost.input_pass, cost.weight_pass) for cost in costs]
    assert times == [(8, 0, 0), (1, 0, 1), (8, 8, 8), (8, 12, 8), (8, 8, 0)]


@pytest.mark.compiler
def test_compiled_layers_stay_compiled():
    compiled = torch.compile(Block(), backend="stagegrad", options={"inner": "aot_eager"})
    in_place = Block()
    in_place.compile(backend="aot_eager")
    split, whole, eager = measure([compiled, in_place, Block()], rows())
    assert held(split) == pytest.approx(held(eager), abs=0.01)
    assert whole.held_after_input == whole.parameters  # it ran whole, so its gradients wait
    assert all(weight.grad is None for weight in [*compiled.parameters(), *in_place.parameters()])


def test_layers_that_are_alike_cost_the_same():
    layers = [Block(0), Experts(), Block(2), Experts(), Block(4, repeats=2)]
    costs = measure(layers, rows())
    assert costs[0] == costs[2] and costs[1] == costs[3]
    assert costs[4].held_after_forward > costs[0].held_after_forward
    assert len(fit(costs, 2, 2).actions) == 2


def test_work_that_depends_on_the_index_is_told_apart():
    class Growing(Block):
        def forward(self, x):
            return self.inner(self.inner(x) if self.layer_idx else x)

    first, second = measure([Growing(0), Growing(1)], rows())
    assert (held(first)[0], held(second)[0]) == (9, 18)


def test_no_trace_is_left():
    outside, fired = torch.randn(WIDTH, requires_grad=True), []

    class Borrowing(nn.Module):
        def forward(self, x):
            return x * outside

    experts, loss_fn = Experts(), nn.MSELoss()
    model = nn.Sequential(nn.ReLU(True), linear(), nn.BatchNorm1d(WIDTH), nn.Dropout(), experts)
    model.append(Borrowing())
    weight = model[1].weight
    weight.grad = grad = torch.ones_like(weight)
    weight.register_post_accumulate_grad_hook(fired.append)
    x, y = rows(), rows()
    tensors = [x, grad, experts.tokens, *model.parameters(), *model.buffers()]
    values, versions = copy.deepcopy(tensors), [tensor._version for tensor in tensors]

    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), str(np.random.get_state())

    before = generators()
    measure(model, x, target=y, loss_fn=loss_fn)
    assert generators() == before
    torch.testing.assert_close(tensors, values, rtol=0, atol=0)
    assert [tensor._version for tensor in tensors] == versions
    assert model[1].weight is weight and weight.grad is grad and fired == []
    assert all(leaf.grad is None for leaf in [x, y, outside, *model[2:].parameters()])
    assert (experts.calls, experts.history, hasattr(experts, "balance")) == (0, [], False)


def test_an_error_names_the_layer_and_leaves_no_trace():
    model = nn.Sequential(linear(), nn.Linear(3, 3))
    weight = model[1].weight
    with pytest.raises(RuntimeError, match=r"(?s)cannot be multiplied.*modules\[1\]"):
        measure(model, rows())
    assert model[1].weight is weight and not allocations.is_profiling()


def test_a_model_on_the_meta_device_is_made_real_one_layer_at_a_time():
    with torch.device("meta"):
        layers = [Block(), Block(repeats=2)]
    real = []
    for layer in layers:
        layer.register_forward_hook(
            lambda *_: real.append([not b.up.weight.is_meta for b in layers])
        )
    assert held(measure(layers, rows())[0]) == (9, 10)
    assert set(map(tuple, real)) == {(True, False), (False, True)}
    assert all(layer.up.weight.is_meta for layer in layers)


@each("compiles", [False, pytest.param(True, marks=pytest.mark.compiler)])
def test_several_inputs_and_outputs(compiles):
    class Spread(nn.Linear):
        def forward(self, x, mask, *, scale):
            return super().forward(x) * scale, x, mask

    class Packed(nn.Module):
        def forward(self, given):
            x, skip, mask = given
            return {"hidden": (x + skip) * mask}

    layers, mask = [Spread(WIDTH, WIDTH), Packed()], torch.ones(ROWS, WIDTH, dtype=torch.bool)
    if compiles:
        layers = [torch.compile(layer, backend="eager") for layer in layers]
    first, last = measure(
        layers, (rows(), mask), kwargs={"scale": 2}, loss_fn=lambda out, _: out["hidden"].sum()
    )
    assert (first.sent, last.sent) == (2.25 * UNIT, 0)
    assert first.weight_pass > 0 == last.weight_pass


def test_the_loss_belongs_to_the_last_layer():
    target = torch.randint(WIDTH, (ROWS,))
    plain, last = measure([Block(), Block()], rows(), target=target, loss_fn=nn.CrossEntropyLoss())
    assert last.held_after_forward == plain.held_after_forward + 8  # the loss and its weight


@each("context", [torch.no_grad, torch.inference_mode])
def test_gradients_are_on_while_measuring(context):
    layer, x = Block(), rows()
    with context():
        assert held(measure([layer], x)[0]) == (9, 10)


def test_autocast_holds_the_cast_weight():
    with torch.autocast("cpu"):
        (cost,) = measure([linear()], rows())
    assert cost.held_after_forward == UNIT + 2 * WIDTH**2


def test_under_autocast_a_checkpoint_holds_no_cast_weight_until_b():
    with torch.autocast("cpu"):
        plain, checkpointed = measure([Block(), Block(reentrant=False)], rows().bfloat16())
    assert plain.held_after_forward == 4.5 * UNIT + 16 * WIDTH**2
    assert held(checkpointed) == (0.5, 5)


def test_a_layers_own_backward_pass_stays_on_the_measuring_thread(monkeypatch):
    class ChunkedLoss(nn.Linear):
        def forward(self, hidden):
            leaf = hidden.detach().requires_grad_()
            for chunk in leaf.chunk(4):
                super().forward(chunk).log_softmax(-1).sum().backward()
            return (hidden * leaf.grad).sum()

    def as_on_a_gpu(*args, backward=torch.autograd.backward, **kwargs):
        if not torch._C._is_multithreading_enabled():
            return backward(*args, **kwargs)
        (thread := threading.Thread(target=backward, args=args, kwargs=kwargs)).start()
        return thread.join()

    monkeypatch.setattr(torch.autograd, "backward", as_on_a_gpu)
    (cost,) = measure([ChunkedLoss(WIDTH, 512)], rows())
    assert cost.held_after_forward <= 2 * UNIT + 4  # the leaf and its gradient, and no logits


def test_progress(capfd):
    measure([linear(), nn.Tanh()], rows())
    assert capfd.readouterr() == (
        "",
        "Measuring layer 1 of 2: Linear\nMeasuring layer 2 of 2: Tanh\n",
    )
    measure([linear()], rows(), progress=False)
    assert capfd.readouterr() == ("", "")


@each(
    "changes,error,message",
    [
        ({"modules": []}, ValueError, "modules is empty"),
        ({"modules": nn.Tanh()}, TypeError, "nn.Sequential or a list of layers, not Tanh"),
        ({"modules": [nn.Tanh(), torch.tanh]}, TypeError, r"modules\[1\] must be an nn.Module"),
        ({"modules": [nn.LazyLinear(2)]}, ValueError, "Run it once"),
        ({"x": None}, ValueError, "x must hold a tensor"),
        ({"x": torch.empty(2, device="meta")}, ValueError, "real values"),
        ({"target": torch.ones(1)}, TypeError, "no loss_fn"),
        ({"loss_fn": "mse"}, TypeError, "loss_fn must be callable"),
        ({"kwargs": {"mask": 1}}, TypeError, "'mask', which no layer takes"),
        ({"device": "meta"}, ValueError, "neither the CPU nor an accelerator"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        measure(**{"modules": [linear()], "x": rows()} | changes)


@on_ranks(2)
def test_a_layer_that_would_start_collectives_is_refused():
    with pytest.raises(ValueError, match=r"modules\[1\] is wrapped for data parallelism"):
        measure([linear(), nn.parallel.DistributedDataParallel(linear())], rows())


def test_a_running_profiler_is_refused():
    with torch.autograd.profiler.profile(), pytest.raises(RuntimeError, match="outside yours"):
        measure([linear()], rows())


def test_the_allocators_reports_still_arrive():
    with allocations.recorded_changes() as changes:
        tensor = torch.empty(100)
        allocations.mark()
        del tensor
    assert changes == [400, None, -400]


def test_torch_still_has_the_modes():
    assert dispatch.packet_of(torch.ops.aten.mm.default) is torch.ops.aten.mm
    with dispatch.FakeTensorMode():
        assert torch.empty(2**40).untyped_storage().nbytes() == 2**42
