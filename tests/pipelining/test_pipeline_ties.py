"""The ranks' copies of a tied weight stay one weight, and their gradients overflow together."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import each
from support.language_models import BLOCKS, language_model, tokens
from support.orders import one_layer_each
from support.ranks import grid, on_ranks
from support.twins import Twins, cross_entropy
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from stagegrad.pipelining import Pipeline

NAME = "model.embed_tokens.weight"


def tied(**options):
    model = language_model("llama", tie_word_embeddings=True, num_hidden_layers=BLOCKS - 1)
    return Twins(model, *tokens(0)[:2], cross_entropy, schedule=one_layer_each(4, 2), **options)


@on_ranks(2)
def test_copies_follow_the_first_rank_whatever_the_optimizers_do():
    twins, (x, y, _) = tied(), tokens(0)
    for _ in range(2):
        twins.zero_grad()
        twins.step(x, y)
        for model, rate in (twins.pipeline, 1 + dist.get_rank()), (twins.uncut, 1):
            torch.optim.SGD([model.get_parameter(NAME)], rate).step()
    twins.evaluate(x, y)
    twins.assert_same(lambda weight: weight)


@on_ranks(2)
def test_freezing_on_one_rank_is_an_error_on_both():
    twins, (x, y, _) = tied(), tokens(0)
    twins.pipeline.get_parameter(NAME).requires_grad_(dist.get_rank() == 0)
    with pytest.raises(ValueError, match=f"{NAME} is one weight"):
        twins.pipeline.step(x, y)


@each("by_word", [True, False])
@on_ranks(4)
def test_copies_may_be_sharded_in_different_ways(by_word):
    def wrap(stage):
        styles = (
            RowwiseParallel(input_layouts=Replicate()),
            ColwiseParallel(output_layouts=Replicate()),
        )
        for name, part in list(stage.named_modules()):
            if name.endswith(("embed_tokens", "lm_head")) and list(part.parameters()):
                parallelize_module(part, mesh["dp"], styles[not by_word or "lm_head" in name])
        return stage

    mesh = grid(2)
    twins = tied(group=mesh.get_group("pp"), wrap=wrap)
    for step in range(2):
        twins.step(*tokens(step)[:2])
    twins.assert_same(lambda weight: weight)
    want = twins.uncut_loss(*tokens(2)[:2])
    with torch.inference_mode():
        torch.testing.assert_close(twins.pipeline.evaluate(*tokens(2)[:2]), want)


@on_ranks(2)
def test_torch_s_scaler_skips_an_overflow_on_every_rank():
    model, scaler = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.amp.GradScaler("cpu")
    x = torch.randn(4, 4)
    options = {"loss_fn": lambda output, _: scaler.scale(output.mean()), "target": x}
    pipeline = Pipeline(model, x, schedule=one_layer_each(2, 2), **options)
    optimizer = torch.optim.SGD(pipeline.parameters(), 0.1)
    before = copy.deepcopy(pipeline.state_dict())
    model[0].bias.register_hook(lambda gradient: gradient * torch.inf)
    pipeline.step(x, x)
    scaler.unscale_(optimizer)
    pipeline.clip_grad_norm_(1.0)
    scaler.step(optimizer)
    scaler.update()
    torch.testing.assert_close(pipeline.state_dict(), before, rtol=0, atol=0)
    assert scaler.get_scale() == 2.0**15
