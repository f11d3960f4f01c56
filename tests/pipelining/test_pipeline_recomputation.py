"""Layers recompute where the plan says so, bit for bit, and only where that is safe."""

import contextvars
import copy
import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from support import Ops, each
from support.language_models import BLOCKS, language_model, tokens
from support.orders import with_grades
from support.peaks import Peak
from support.ranks import WIDTH, batch, grid, mlp, mse, on_ranks, whole
from support.replicas import Checkpointed, ddp, sharded
from torch import nn

from stagegrad._partition.recomputation import recomputing
from stagegrad.pipelining import FittedSchedule, Pipeline, PipelineStage
from stagegrad.schedules import measure

GRADES = ["cheap", "matmuls", "all"]


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), mlp()
        self.dropout = dropout

    def forward(self, x):
        attended = F.scaled_dot_product_attention(*self.qkv(self.norm(x))[:, None].chunk(3, -1))
        x = x + F.dropout(attended[:, 0], self.dropout)
        return x + self.mlp(x)


def blocks(count, layer=Block):
    torch.manual_seed(0)
    return nn.Sequential(*(layer() for _ in range(count)))


def gradients(model, grades, *example, **options):
    pipeline = Pipeline(copy.deepcopy(model), *example[:1], schedule=with_grades(grades), **options)
    torch.manual_seed(1)
    with Ops() as ops:
        pipeline.step(*example)
    assert not any("forward" in vars(module) for module in pipeline.modules())
    return [weight.grad for weight in pipeline.parameters()], ops.seen


def offered(layer, **options):
    x = batch(0, lengths=(256,))[0].requires_grad_()
    (cost,) = measure([layer], x, progress=False, **options)
    return cost.by_grade


@each("grade, matmuls, attentions", [("cheap", 0, 0), ("matmuls", 2, 0), ("all", 2, 1)])
def test_a_grade_repeats_only_its_work_and_changes_no_bit(grade, matmuls, attentions):
    model, (x, y) = blocks(2, functools.partial(Block, 0.5)), batch(0, lengths=(256,))
    want, plain = gradients(model, ["none"] * 2, x, y, target=y, loss_fn=mse)
    got, seen = gradients(model, [grade] * 2, x, y, target=y, loss_fn=mse)
    assert all(map(torch.equal, got, want))
    calls = 2 * 2  # of a block
    assert seen.count("addmm") - plain.count("addmm") == matmuls * calls
    kernel = "_scaled_dot_product_flash_attention_for_cpu"
    assert seen.count(kernel) - plain.count(kernel) == attentions * calls


@each(
    "kind, casts, settings",
    [
        ("llama", True, {}),
        ("gpt2", False, {"resid_pdrop": 0.3}),
        ("mixtral", False, {"output_router_logits": True, "num_local_experts": 2}),  # by hooks
    ],
)
def test_a_language_model_recomputes_bit_for_bit(kind, casts, settings):
    model = language_model(kind, **settings)
    x, _, mask = tokens(0, length=32, rows=16)
    inputs = {"input_ids": x, "attention_mask": mask, "labels": x.masked_fill(mask == 0, -100)}
    with torch.autocast("cpu", enabled=casts):
        want, plain = gradients(model, ["none"] * (BLOCKS + 2), inputs)
        got, seen = gradients(model, ["none", *GRADES, "none"], inputs)
    assert all(map(torch.equal, got, want))
    assert len(seen) > len(plain)


def test_each_grade_holds_less_and_is_no_faster():
    costs = offered(Block())
    assert list(costs) == ["none", *GRADES]
    held = [cost.held_after_forward for cost in costs.values()]
    assert held == sorted(set(held), reverse=True)
    assert all(cost.input_pass >= costs["none"].input_pass for cost in costs.values())
    # The results of the first two matmuls, but not of the last, which no gradient needs.
    activation = batch(0, lengths=(256,))[0].nbytes
    assert held[1] - held[2] == (3 + 2) * activation
    assert list(offered(Block(), recompute=False)) == ["none"]
    assert list(offered(mlp())) == ["none", "cheap", "all"]


class Habit(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.mlp, self.habit = mlp(), habit
        self.calls, self.seen, self.generator = 0, [], torch.Generator()
        self.norm = nn.InstanceNorm1d(256, track_running_stats=True)

    def forward(self, x):
        match self.habit:
            case "count":
                self.calls += 1
            case "list":
                self.seen.append(0)
            case "random":
                x = x * (1 + (random.random() < 1e-9))
            case "generator":
                x = x * torch.rand((), generator=self.generator)
            case "statistics":
                x = self.norm(x)
            case "backward":
                self.mlp(x.detach()).sum().backward()
            case "in place":
                x = x.mul_(2)
        return self.mlp(x)


@each("habit", ["count", "list", "random", "generator", "statistics", "backward", "in place"])
def test_a_layer_that_changes_state_is_left_alone(habit):
    assert list(offered(Habit(habit))) == ["none"]


def test_a_layer_with_hooks_or_a_checkpoint_is_left_alone():
    hooked = mlp()
    hooked[1].register_forward_hook(lambda *_: None)
    for layer in hooked, *(nn.Sequential(mlp(), Checkpointed(reentrant=one)) for one in (0, 1)):
        assert list(offered(layer)) == ["none"]


class Adding(nn.Linear):
    """Adds to its result in place, as an adapter that starts at zero may."""

    def forward(self, x):
        return super().forward(x).add_(0 * x)


@each("bias", [True, False])
def test_a_result_that_is_written_to_is_not_kept(bias):
    assert list(offered(nn.Sequential(Adding(WIDTH, WIDTH, bias), mlp()))) == ["none", "all"]
    assert "cheap" in offered(nn.Sequential(mlp(), Adding(WIDTH, WIDTH, bias)))


def test_recomputing_beside_offloading():
    model, (x, y) = blocks(2), batch(0, lengths=(256,))
    want, _ = gradients(model, ["none"] * 2, x, y, target=y, loss_fn=mse)
    pipeline = Pipeline(model, x, target=y, loss_fn=mse, schedule=with_grades(GRADES[:2]))
    with torch.autograd.graph.save_on_cpu():
        pipeline.step(x, y)
    torch.testing.assert_close([weight.grad for weight in pipeline.parameters()], want)


class Second(Habit):
    def __init__(self, index):
        super().__init__(None)
        self.index = index

    def forward(self, x):
        return self.mlp(self.norm(x) if self.index else x)


def test_a_layer_is_not_trusted_for_its_likeness_to_another():
    x = batch(0, lengths=(256,))[0].requires_grad_()
    first, second = measure([Second(0), Second(1)], x, progress=False)
    assert first.alternatives
    assert not second.alternatives


class Noise(torch.autograd.Function):
    """Its second gradient is zero, but for the order of a kernel's additions."""

    source = random.Random(0)

    @staticmethod
    def forward(ctx, x, bias):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.tensor([Noise.source.gauss(0, 1e-9) for _ in range(WIDTH)])


def test_a_gradient_that_is_noise_or_overflows_rules_out_no_grade():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp, self.bias = mlp(), nn.Parameter(torch.zeros(WIDTH))
            self.root = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return self.mlp(Noise.apply(x, self.bias)) + self.root.sqrt()

    assert list(offered(Noisy())) == ["none", "cheap", "all"]


class Cached(nn.Module):
    """Its first call makes a table with a matmul, as a rotary embedding does."""

    def __init__(self):
        super().__init__()
        self.weight, self.tables = nn.Parameter(torch.randn(WIDTH, WIDTH)), {}
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if not self.tables:
            self.tables[0] = torch.ones(len(x), 1) @ torch.ones(1, WIDTH)
        self.calls = self.calls + 1
        return ((x + self.tables[0]) @ self.weight * self.calls).sin()


@each("grade", GRADES)
def test_a_recomputation_is_not_misled_by_a_cache_or_by_a_later_call(grade):
    plain, x = Cached(), torch.randn(4, WIDTH)
    layer = copy.deepcopy(plain)
    with recomputing(layer, grade):
        for one in plain, layer:
            (one(x) + one(x)).sum().backward()
    assert torch.equal(layer.weight.grad, plain.weight.grad)
    assert layer.calls == plain.calls


def test_a_kernel_that_writes_to_an_argument_runs_again():
    class Writes(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                torch.mm(x, self.weight, out=(gate := torch.zeros_like(x)))
            return super().forward(x * gate).sin()

    layer, x = Writes(WIDTH, WIDTH), torch.randn(4, WIDTH, requires_grad=True)
    want = torch.autograd.grad(layer(x).sum(), x)
    with recomputing(layer, "cheap"):
        assert torch.equal(*torch.autograd.grad(layer(x).sum(), x), *want)


SCALE = contextvars.ContextVar("scale", default=1.0)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.scale = mlp(), 1.0

    def forward(self, x, shared):
        return self.mlp(x * self.scale * SCALE.get() * shared["scale"])


class SetsUp(nn.Module):
    """Tells its blocks something that is gone by the backward pass."""

    def __init__(self, way):
        super().__init__()
        self.blocks, self.way = nn.ModuleList(Scaled() for _ in range(2)), way

    def forward(self, x):
        shared, mean = {}, x.mean()
        token = SCALE.set(2.0 if self.way == "context" else 1.0)
        try:
            for number, block in enumerate(self.blocks):
                shared["scale"] = 1.0 + number * (self.way == "argument")
                if self.way == "attribute":
                    block.scale = mean
                x = block(x, shared)
        finally:
            SCALE.reset(token)
        return x


@each("way", [None, "attribute", "context", "argument"])
def test_a_block_that_depends_on_the_code_around_it_is_left_alone(way):
    model, (x, y) = SetsUp(way), batch(0, lengths=(256,))
    run = functools.partial(gradients, model, target=y, loss_fn=mse)
    if way is None:
        got, want = (run(["none", grade, "none", "none"], x, y)[0] for grade in ("all", "none"))
        assert all(map(torch.equal, got, want))
    else:
        with pytest.raises(ValueError, match=r"[Ll]ayer 1\b"):
            run(["none", "all", "none", "none"], x, y)


def least(build):
    with pytest.raises(ValueError, match="does not fit") as caught:
        build(memory=100)
    return int(re.search(r"\bmemory=(\d+)", str(caught.value))[1])


@on_ranks(2)
def test_a_model_that_would_be_refused_runs_within_its_limit():
    model, (x, y) = blocks(8), batch(0, rows=4, lengths=(256,))
    plain = copy.deepcopy(model)
    build = functools.partial(Pipeline, model, x, target=y, loss_fn=mse, microbatches=4)
    memory = least(functools.partial(build, recompute=False)) * 3 // 4
    pipeline = build(memory=memory)
    assert "ecomput" in str(pipeline.schedule)
    for weight in pipeline.parameters():
        weight.grad = torch.zeros_like(weight)
    with Peak() as peak:
        pipeline.step(x, y)
    assert peak.bytes <= memory
    mse(plain(x), y).backward()
    for name, weight in pipeline.named_parameters():
        torch.testing.assert_close(weight.grad, plain.get_parameter(name).grad)
    with pytest.raises(ValueError, match="recompute is False"):
        build(schedule=pipeline.schedule, recompute=False)
    assert set(build(memory=100 * memory).schedule.recompute) == {"none"}


def test_recomputing_under_autocast_does_not_pile_up_cast_weights():
    model, x = blocks(8, lambda: nn.Linear(256, 256)), torch.randn(16, 256)
    with torch.autocast("cpu"):
        build = functools.partial(Pipeline, model, x, target=x, loss_fn=mse, microbatches=2)
        pipeline = build(memory=(memory := least(build)))
        pipeline.step(x, x)
        with Peak() as peak:
            pipeline.step(x, x)
        assert torch.is_autocast_enabled("cpu")
    assert pipeline.schedule.recomputes
    assert peak.bytes <= memory


def test_a_layer_stops_recomputing_when_it_gains_a_hook_or_state():
    def build():
        return Pipeline(model, x, target=y, loss_fn=mse, schedule=with_grades(["all"] * 2))

    model, (x, y) = blocks(2, lambda: Habit("statistics")).eval(), batch(0, lengths=(256,))
    pipeline = build().train()
    pipeline.step(x, y)
    assert pipeline.schedule.recompute == ("none", "none")

    model.eval()
    pipeline, calls = build(), []
    model[1].mlp.register_forward_hook(lambda *_: calls.append(0))
    pipeline.step(x, y)
    calls.clear()
    pipeline.step(x, y)
    assert len(calls) == 2


@each("wrapper", ["ddp", "fsdp"])
@on_ranks(2)
def test_replicas_recompute(wrapper):
    model, wrap = blocks(4), functools.partial(ddp if wrapper == "ddp" else sharded, depth=1)
    plain, mesh = copy.deepcopy(model), grid(1)
    x, y = batch(0, mesh.get_local_rank("dp"), lengths=(256,))
    options = {"group": mesh.get_group("pp"), "schedule": with_grades([*GRADES, "all"])}
    pipeline = Pipeline(model, x, target=y, loss_fn=mse, wrap=wrap, **options)
    pipeline.step(x, y)
    for replica in range(2):
        x, y = batch(0, replica, lengths=(256,))
        (mse(plain(x), y) / 2).backward()
    for name, weight in pipeline.named_parameters():
        torch.testing.assert_close(whole(weight.grad), plain.get_parameter(name).grad)


@pytest.mark.compiler
def test_a_compiled_stage_recomputes():
    model, (x, y) = blocks(2, mlp), batch(0, lengths=(256,))
    options = {"target": y, "loss_fn": mse}
    options["wrap"] = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    found = []
    for grades in ["none"] * 2, ["cheap", "all"]:
        pipeline = Pipeline(copy.deepcopy(model), x, schedule=with_grades(grades), **options)
        pipeline.step(x, y)
        found.append([weight.grad for weight in pipeline.parameters()])
    torch.testing.assert_close(*found)


@on_ranks(2)
def test_stages_built_by_hand_recompute_as_they_were_fitted():
    def run(schedule, module=nn.Sequential):
        own = [
            n for n, rank in enumerate(schedule.placement) if rank == torch.distributed.get_rank()
        ]
        modules = [module(*(model[layer] for layer in schedule.stages[n])) for n in own]
        count, cpu = len(schedule.stages), torch.device("cpu")
        stages = [PipelineStage(one, n, count, cpu) for n, one in zip(own, modules, strict=True)]
        model.zero_grad()
        with Ops() as ops:
            FittedSchedule(stages, schedule, mse).step(*[x] * (0 in own), target=y)
        return [w.grad for one in modules for w in one.parameters()], ops.seen.count("gelu")

    model, (x, y) = blocks(8, mlp), batch(0, lengths=(256,))
    (want, plain), (got, seen) = (run(with_grades([grade] * 8, 2)) for grade in ("none", "cheap"))
    assert all(map(torch.equal, got, want))
    assert seen == 2 * plain
    with pytest.raises(ValueError, match="recompute=False"):
        run(with_grades(["all"] * 8, 2), lambda *layers: nn.Sequential(*layers, nn.Identity()))
    model = blocks(4, lambda: nn.Sequential(mlp(), nn.BatchNorm1d(256)))
    with pytest.raises(RuntimeError, match="updated a buffer"):
        run(with_grades(["all"] * 4, 2))
