"""An optimizer trains a pipeline as it does the uncut model, or its step is refused."""

import gc

import pytest
import torch
import transformers
from support import each
from support.language_models import VOCABULARY, tokens
from support.orders import one_layer_each
from support.ranks import on_ranks
from support.spread import assert_like_uncut, assert_step, spread
from support.twins import SharedFolder, Twins, cross_entropy
from torch import nn

from stagegrad.pipelining import Pipeline

X, Y, _ = tokens(0)


class OwnMuon(torch.optim.Muon):
    pass


def chain(tied=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return model


def spread_and_stepped(model):
    pipeline, uncut = spread(model, X, 2, target=Y, loss_fn=cross_entropy)
    assert_step(pipeline, uncut, pipeline.step(X, Y), cross_entropy(uncut(X), Y))
    return pipeline, uncut


@each("kind", [torch.optim.Adafactor, torch.optim.Muon, OwnMuon, transformers.Adafactor])
def test_an_optimizer_that_reads_a_whole_weight_is_refused_for_its_slices(kind):
    pipeline, uncut = spread_and_stepped(chain())
    with pytest.raises(RuntimeError, match=r"1\.weight is spread over slices, and (Muon|Adafac)"):
        kind(pipeline.parameters()).step()
    for model in (pipeline, uncut):
        model.get_parameter("0.weight").grad.copy_(uncut[0].weight.grad)  # Muon rounds coarsely
        kind(model.get_submodule("0").parameters()).step()
        torch.optim.SGD(model.get_submodule("1").parameters(), 0.1).step()
    assert_like_uncut(pipeline, uncut, lambda weight: weight)


@pytest.mark.compiler
def test_a_compiled_step_is_refused_or_run_as_an_eager_one_is():
    pipeline, uncut = spread_and_stepped(chain())
    with pytest.raises(RuntimeError, match="is spread over slices"):
        torch.compile(torch.optim.Adafactor(pipeline.parameters()).step, backend="eager")()
    torch.compile(torch.optim.SGD(pipeline.parameters(), 0.1).step, backend="eager")()
    torch.optim.SGD(uncut.parameters(), 0.1).step()
    assert_like_uncut(pipeline, uncut, lambda weight: weight)


@each("kind", [torch.optim.Adafactor, torch.optim.AdamW])
@on_ranks(2)
def test_a_tied_weight_that_is_spread_trains_and_resumes_with_any_optimizer(kind):
    pipeline, uncut = spread_and_stepped(chain(tied=True))
    ours, theirs = kind(pipeline.parameters()), kind(uncut.parameters())
    ours.step()
    theirs.step()
    with SharedFolder() as folder:
        pipeline.save_checkpoint(folder, ours)
        pipeline, _ = spread(chain(tied=True), X, 2, target=Y, loss_fn=cross_entropy)
        pipeline.load_checkpoint(folder, ours := kind(pipeline.parameters()))
    theirs.zero_grad()
    assert_step(pipeline, uncut, pipeline.step(X, Y), cross_entropy(uncut(X), Y))
    ours.step()
    theirs.step()
    torch.testing.assert_close(pipeline.evaluate(X, Y), cross_entropy(uncut(X), Y))
    assert_like_uncut(pipeline, uncut, lambda weight: weight)


def lbfgs_step(model, backward):
    def closure():
        model.zero_grad()
        return backward()

    torch.optim.LBFGS(model.parameters(), max_iter=3).step(closure)


def backward_of(model):
    (loss := cross_entropy(model(X), Y)).backward()
    return loss.detach()


def test_lbfgs_on_one_rank_is_the_uncut_models():
    twins = Twins(chain().double(), X, Y, cross_entropy, schedule=one_layer_each(2, 1))
    lbfgs_step(twins.pipeline, lambda: twins.pipeline.step(X, Y))
    lbfgs_step(twins.uncut, lambda: backward_of(twins.uncut))
    twins.assert_same(lambda weight: weight)


@on_ranks(2)
def test_lbfgs_is_refused_on_several_ranks_while_the_pipeline_lives():
    model = chain()
    pipeline = Pipeline(model, X, target=Y, loss_fn=cross_entropy, schedule=one_layer_each(2, 2))
    with pytest.raises(RuntimeError, match="each of the 2 ranks has only some"):
        torch.optim.LBFGS(pipeline.parameters()).step(float)
    del pipeline
    gc.collect()
    before = backward_of(model)
    lbfgs_step(model, lambda: backward_of(model))
    assert backward_of(model) < before
