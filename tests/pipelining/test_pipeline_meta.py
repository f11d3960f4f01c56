"""A Pipeline of a model on the meta device: initialising it, and seeing every load."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support import each
from support.language_models import language_model
from support.orders import one_layer_each
from support.peaks import Peak
from support.ranks import WIDTH, batch, on_ranks
from support.training import adam, train
from support.twins import Twins, cross_entropy
from support.weights import (
    LAYERS,
    X,
    Y,
    cut,
    on_meta,
    tied,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from stagegrad.pipelining import Pipeline


@each("kind", ["llama", "gpt2", "gemma2"])
@on_ranks(2)
def test_a_model_on_the_meta_device_is_initialised_and_can_be_loaded(kind):
    x, y, model = X, Y, on_meta(language_model, kind)
    twins = Twins(model, x, y, cross_entropy, schedule=one_layer_each(LAYERS, 2))
    assert any(weight.is_meta for weight in model.parameters())
    twins.uncut = language_model(kind)
    assert abs(twins.pipeline.evaluate(x, y) - twins.uncut_loss(x, y)) < 0.2
    state = dict(twins.uncut.named_parameters())  # a tied weight has one name, as in safetensors
    assert tuple(twins.pipeline.load_state_dict(state)) == ([], [])
    twins.step(x, y)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*stranger"):
        twins.pipeline.load_state_dict(state | {"stranger": x})


@on_ranks(4)
def test_no_rank_ever_holds_a_meta_model_whole():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
    x, y = torch.randn(2, 4, 256)
    with Peak() as peak:
        pipeline = Pipeline(model, x, target=y, loss_fn=F.mse_loss, microbatches=4)
    assert peak.bytes < sum(weight.nbytes for weight in model.parameters()) / 2
    assert pipeline.step(x, target=y).isfinite()


class Scale(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("order", torch.arange(WIDTH).flip(0), persistent)

    def forward(self, x):
        return x[:, self.order] * self.scale


def test_what_nothing_initialises_must_be_loaded():
    real, (x, y) = nn.Sequential(Scale(), nn.BatchNorm1d(WIDTH)), batch(0)
    twins = Twins(copy.deepcopy(real).to("meta"), x, y, schedule=one_layer_each(2, 1))
    twins.pipeline.mark_new("1")
    for name in ("0.scale", "0.order"):
        with pytest.raises(RuntimeError, match=f"{name} was on the meta device"):
            twins.pipeline.step(x, target=y)
        twins.pipeline.load_state_dict({name: real.state_dict()[name]}, strict=False)
    twins.uncut = real
    twins.step(x, y)
    with pytest.raises(ValueError, match=r"buffer 0\.order is on the meta device"):
        Twins(nn.Sequential(Scale(False)).to("meta"), x, y, schedule=one_layer_each(1, 1))


def test_a_meta_weight_keeps_its_attributes_and_hooks():
    model, seen = on_meta(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH))).bfloat16(), []
    model[0].weight.grad_dtype, model[0].weight.decays = torch.float32, False
    model[0].bias.register_hook(torch.zeros_like)
    model[0].bias.register_post_accumulate_grad_hook(seen.append)
    x, y = (one.bfloat16() for one in batch(0))
    pipeline = Pipeline(model, x, target=y, loss_fn=F.mse_loss, schedule=one_layer_each(1, 1))
    pipeline.step(x, target=y)
    weight, bias = pipeline.parameters()
    assert (weight.grad.dtype, weight.decays) == (torch.float32, False)
    assert seen[-1] is bias
    assert not bias.grad.any()


@each("route", ["pipeline", "model", "part", "dcp", "set_state_dict", "no name fits"])
def test_a_weight_that_a_load_missed_stops_the_next_step(route, tmp_path):
    pipeline, state = cut(model := on_meta(tied)), tied().state_dict()
    pipeline.evaluate(X, Y)
    del state["model.norm.weight"]  # it has the values that it was initialised with
    if route in ("pipeline", "model"):
        locals()[route].load_state_dict(state, strict=False)
    elif route == "part":
        model.model.layers.load_state_dict(tied().model.layers.state_dict())
        model.lm_head.weight.data.normal_()
    elif route == "no name fits":
        pipeline.load_state_dict({f"old.{name}": X for name in state}, strict=False)
        pipeline.mark_new("*.layers", "lm_head.weight")
    else:
        dcp.save(state, checkpoint_id=tmp_path)
        own = pipeline.state_dict()
        if route == "set_state_dict":
            own, moments = get_state_dict(pipeline, optimizer := adam(pipeline))
        dcp.load(own, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(True, True, True))
        if route == "set_state_dict":
            set_state_dict(pipeline, optimizer, model_state_dict=own, optim_state_dict=moments)
    for call in (lambda: pipeline.step(X, Y), pipeline.full_state_dict):
        with pytest.raises(RuntimeError, match=r"reached model\.norm\.weight, which.*mark_new"):
            call()
    with pytest.raises(ValueError, match=r"no module or weight named 'model\.nor'"):
        pipeline.mark_new("model.nor")
    pipeline.mark_new("model.norm")
    assert pipeline.step(X, Y).isfinite()


def test_a_load_before_the_pipeline_is_built_counts_too():
    model, state = on_meta(language_model, "llama"), language_model("llama").state_dict()
    del state["lm_head.weight"]
    model.load_state_dict(state, strict=False, assign=True)
    with pytest.raises(RuntimeError, match=r"reached lm_head\.weight, which"):
        cut(model).step(X, Y)


def test_initialising_saving_and_copying_are_no_loads():
    pipeline = cut(model := on_meta(tied))
    nn.init.zeros_(model.model.layers[0].mlp.down_proj.weight)
    copy.deepcopy(model).load_state_dict({}, strict=False)
    train(pipeline, optimizer := adam(pipeline), [0])
    torch.save(get_state_dict(pipeline, optimizer), io.BytesIO())
    assert pipeline.step(X, Y).isfinite()


@on_ranks(2)
def test_a_load_that_has_nothing_for_one_rank_is_seen_there_too():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    x, options = torch.ones(2, 2), {"loss_fn": nn.MSELoss(), "schedule": one_layer_each(2, 2)}
    pipeline = Pipeline(model, x, target=x, **options)
    for name, tensor in pipeline.state_dict().items():
        if name.startswith("0."):  # as torch.distributed.checkpoint writes a partial load
            tensor.fill_(1.0)
    with pytest.raises(RuntimeError, match=r"No load has reached .*1\.weight"):
        pipeline.step(x, x)
