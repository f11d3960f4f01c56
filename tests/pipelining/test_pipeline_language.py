"""Pipeline cuts unedited `transformers` models exactly, or refuses them by name."""

import gc
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
from support import each
from support.language_models import BLOCKS, language_model, tokens
from support.orders import one_layer_each, random_schedule
from support.ranks import on_ranks
from support.twins import Twins, cross_entropy

from stagegrad.pipelining import Pipeline

LAYERS = BLOCKS + 2


def train(model, **options):
    x, y, mask = tokens(0)
    twins = Twins(model, x, y, cross_entropy, kwargs={"attention_mask": mask}, **options)
    twins.step(x, y, attention_mask=mask)
    x, y, mask = tokens(1, length=5)
    twins.step(x, y)
    twins.evaluate(x, y, attention_mask=mask, position_ids=torch.arange(5)[None] + 2)
    return twins


@each("kind", ["llama", "gpt2", "opt", "gemma2", "gpt_neox", "bloom", "mixtral", "qwen3_moe"])
@on_ranks(2)
def test_a_cut_after_every_layer(kind):
    train(language_model(kind), schedule=one_layer_each(LAYERS, 2))


@on_ranks(4)
def test_a_tied_model_on_four_ranks():
    for seed in range(3):
        model = language_model("llama", tie_word_embeddings=True)
        train(model, schedule=random_schedule(seed, 4, LAYERS, 2))


def with_lora(model):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def checkpointing(model, use_reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return model


VARIANTS = {
    "tied": lambda: language_model("gpt2"),
    "bf16": lambda: language_model("llama", torch.bfloat16),
    "checkpointing": lambda: checkpointing(language_model("mixtral")),
    "lora": lambda: with_lora(language_model("llama")),
    "lora, reentrant": lambda: with_lora(checkpointing(language_model("llama"), True)),
}


@each("variant", VARIANTS)
@on_ranks(2)
def test_measured_and_fitted(variant):
    twins = train(VARIANTS[variant](), microbatches=2)
    costs = twins.pipeline.schedule.problem.layers
    assert costs[2] == costs[3]
    train(VARIANTS[variant](), schedule=one_layer_each(LAYERS, 2))


@on_ranks(2)
def test_only_this_rank_s_weights_are_kept_and_the_model_is_not_edited():
    model, (x, y, _) = language_model("llama"), tokens(0)
    before = repr(model), model(x).logits.detach()
    weights = {name: weakref.ref(weight) for name, weight in model.named_parameters()}
    pipeline = Pipeline(model, x, target=y, loss_fn=cross_entropy, microbatches=2)
    assert repr(model) == before[0]
    assert torch.equal(model(x).logits, before[1])
    del model
    gc.collect()
    own = {name for name, _ in pipeline.named_parameters()}
    assert {name for name, weight in weights.items() if weight() is not None} == own
    everyone = [None, None]
    dist.all_gather_object(everyone, own)
    assert sorted([*everyone[0], *everyone[1]]) == sorted(weights)


def test_eval_mode_is_followed_from_the_model_and_from_the_pipeline():
    model, (x, y, _) = language_model("gpt2", embd_pdrop=0.5, resid_pdrop=0.5), tokens(0)
    twins = Twins(model, x, y, cross_entropy, schedule=one_layer_each(LAYERS, 1))
    twins.uncut.eval()
    for switched in (model, twins.pipeline):
        switched.eval()
        twins.evaluate(x, y)
        switched.train()
        assert twins.pipeline.evaluate(x, y) != twins.pipeline.evaluate(x, y)
        assert all(part.training for part in twins.pipeline._local.modules[0].modules())


def with_a_skip_connection():
    model, seen = language_model("llama"), []
    model.model.embed_tokens.register_forward_hook(lambda *call: seen.append(call[2]))
    model.model.norm.register_forward_pre_hook(lambda _, args: args[0] + seen.pop())
    return model


def with_notes_between_blocks():
    def give_notes(_, args, kwargs):
        return args, kwargs | {"notes": {}}

    def take_note(_, args, kwargs, output):
        kwargs["notes"]["top"] = output.argmax(-1)

    model = language_model("llama")
    model.model.register_forward_pre_hook(give_notes, with_kwargs=True)
    model.model.layers[0].register_forward_hook(take_note, with_kwargs=True)
    return model


@each(
    "build, message",
    [
        (lambda: language_model("mixtral", output_router_logits=True), "Mixtral.*auxiliary loss"),
        (lambda: language_model("opt", layerdrop=0.1), "OPTForCausalLM.*layerdrop"),
        (with_a_skip_connection, "Llama.*reads more than the last block's hidden state"),
        (lambda: language_model("roformer", is_decoder=True), "RoFormer.*depends on weights"),
        (with_notes_between_blocks, r"Llama.*block 1 takes notes\['top'\]"),
    ],
)
def test_what_cannot_be_cut_is_refused_by_name(build, message):
    x, y, _ = tokens(0)
    with pytest.raises(ValueError, match=message):
        Pipeline(build(), x, target=y, loss_fn=cross_entropy, microbatches=2)


def test_keywords_that_would_add_a_loss_are_refused():
    x, y, _ = tokens(0)
    twins = Twins(
        language_model("mixtral"), x, y, cross_entropy, schedule=one_layer_each(LAYERS, 1)
    )
    with pytest.raises(ValueError, match="auxiliary loss"):
        twins.pipeline.step(x, target=y, output_router_logits=True)
    with pytest.raises(ValueError, match="labels as target="):
        twins.pipeline.step(x, target=y, labels=y)
