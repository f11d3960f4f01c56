"""A spread output layer is one weight in state dicts, in checkpoints and in pretrained files."""

import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from support import each
from support.language_models import BLOCKS, language_model, tokens
from support.orders import one_layer_each
from support.ranks import grid, on_ranks
from support.spread import assert_like_uncut, assert_step, collated, spread
from support.training import adam, train
from support.twins import SharedFolder, cross_entropy
from torch import nn

from stagegrad.pipelining import Pipeline

X, Y, _ = tokens(0)
LOSS = {"target": Y, "loss_fn": cross_entropy}


def phi(tied):
    """Its output layer has a bias too."""
    return language_model("phi", tie_word_embeddings=tied, num_hidden_layers=1)


@each("tied", [False, True])
@on_ranks(3)
def test_a_checkpoint_resumes_with_the_option_or_without_it(tied):
    pipeline, uncut = spread(phi(tied), X, 3, **LOSS)
    alone = {"group": grid(1).get_group("pp"), "schedule": one_layer_each(3, 1)}
    plain = Pipeline(phi(tied), X, **alone, **LOSS)
    with SharedFolder() as folder:
        train(pipeline, optimizer := adam(pipeline), range(2))
        pipeline.save_checkpoint(folder, optimizer)
        plain.load_checkpoint(folder, optimizer := adam(plain))
        train(plain, optimizer, [2])
        plain.save_checkpoint(f"{folder}/{dist.get_rank()}", optimizer)
        dist.barrier()
        pipeline.load_checkpoint(f"{folder}/0", optimizer := adam(pipeline))
        train(pipeline, optimizer, [3])
    train(uncut, adam(uncut), range(4))
    assert_like_uncut(pipeline, uncut, torch.detach)
    if state := pipeline.full_state_dict():
        torch.testing.assert_close(state, uncut.state_dict())


@each("tied", [False, True])
@on_ranks(2)
def test_from_the_meta_device_to_pretrained_files(tied):
    source, batch = phi(tied), collated(0)
    nn.init.normal_(source.lm_head.bias)
    with torch.device("meta"):
        model = phi(tied)
    pipeline, _ = spread(model, batch, 3)
    assert model.lm_head.bias.is_meta
    with SharedFolder() as folder:
        source.save_pretrained(folder)
        dist.barrier()
        assert pipeline.load_pretrained(folder) == ([], [])
        assert_step(pipeline, source, pipeline.step(batch), source(**batch).loss)
        for one in pipeline, source:
            adam(one).step()
        pipeline.save_pretrained(f"{folder}/tuned")
        tuned = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/tuned")
    torch.testing.assert_close(tuned.state_dict(), source.state_dict())


@each("tied", [False, True])
@on_ranks(2)
def test_a_rank_s_state_dict(tied):
    pipeline, uncut = spread(phi(tied), X, 3, **LOSS)
    state, wanted = pipeline.state_dict(), uncut.state_dict()
    assert {name: one.shape for name, one in state.items()}.items() <= {
        (name, one.shape) for name, one in wanted.items()
    }
    with pytest.raises(RuntimeError, match=r"needs it whole.*full_state_dict"):
        state["lm_head.bias"].sum()
    torch.save(state, file := io.BytesIO())
    with SharedFolder() as folder:
        dcp.save(state, checkpoint_id=folder)
        for load in (
            lambda: pipeline.load_state_dict(torch.load(io.BytesIO(file.getvalue()))),
            lambda: pipeline.load_state_dict(wanted),
            lambda: dcp.load(pipeline.state_dict(), checkpoint_id=folder),
        ):
            for weight in pipeline.parameters():
                weight.detach().fill_(7)
            load()
            assert_like_uncut(pipeline, uncut, torch.detach)


def test_one_rank_shares_the_whole_weight_with_the_model():
    model = phi(tied=False)
    pipeline, uncut = spread(model, X, 3, **LOSS)
    for one in pipeline, uncut:
        train(one, adam(one), range(2))
    torch.testing.assert_close(pipeline.state_dict(), uncut.state_dict())
    torch.testing.assert_close(model(X).logits, uncut(X).logits)
    slices = {k: one for k, one in pipeline.named_modules() if k.startswith("lm_head.")}
    assert len(slices) == 2 and all(isinstance(one, nn.Linear) for one in slices.values())
    assert pipeline.get_parameter("lm_head.slice_1.bias").dim() == 1


@on_ranks(2)
def test_the_uncut_model_is_neither_changed_nor_kept():
    model = language_model("llama")
    pipeline, uncut = spread(model, X, BLOCKS + 2, **LOSS)
    torch.testing.assert_close(model.state_dict(), uncut.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model(X).logits, uncut(X).logits, rtol=0, atol=0)
    pipeline.step(X, Y)
    with pytest.raises(RuntimeError, match="save_pretrained"):
        model.state_dict()
    storage = weakref.ref(model.lm_head.weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None
    torch.testing.assert_close(pipeline.predict(X), uncut(X).logits.detach())
