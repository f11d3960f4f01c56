"""Pipeline cuts unedited `transformers` models exactly."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from support import each
from support.language_models import BLOCKS, language_model, tokens
from support.orders import one_layer_each, random_schedule
from support.ranks import on_ranks
from support.twins import Twins, assert_trains_alike, cross_entropy

from stagegrad.pipelining import Microbatches, Pipeline
from stagegrad.schedules import Cost, simulate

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


@on_ranks(2)
def test_a_balance_loss_is_trained_and_never_dropped():
    model, (x, y, mask) = language_model("mixtral", router_aux_loss_coef=1.0), tokens(0, rows=2)
    uncut, batch = copy.deepcopy(model), {"input_ids": x, "attention_mask": mask, "labels": y}
    plan = one_layer_each(LAYERS, 2, 1)
    pipeline = Pipeline(model, batch, schedule=plan)
    batch["output_router_logits"] = True  # which the example did not ask for
    assert_trains_alike(pipeline, uncut, pipeline.step(batch), uncut(**batch).loss)
    assert len(model(**batch).router_logits) == BLOCKS

    pipeline = Pipeline(model, x, target=y, loss_fn=cross_entropy, schedule=plan)
    with pytest.raises(ValueError, match="aux_loss, an auxiliary loss"):
        pipeline.step(x, target=y, output_router_logits=True)


@on_ranks(2)
def test_adapters_are_switched_off_on_every_stage():
    base, (x, y, _) = language_model("llama"), tokens(0)
    wanted = cross_entropy(base(x).logits, y).detach()
    saved = ["embed_tokens", "lm_head"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=saved)
    model, plan = peft.get_peft_model(base, config), one_layer_each(LAYERS, 2)
    pipeline = Pipeline(model, x, target=y, loss_fn=cross_entropy, schedule=plan)
    pipeline.step(x, target=y)
    torch.optim.SGD(pipeline.parameters(), lr=1.0).step()
    assert not pipeline.evaluate(x, target=y).isclose(wanted)
    with model.disable_adapter():
        torch.testing.assert_close(pipeline.evaluate(x, target=y), wanted)


@on_ranks(2)
def test_a_tied_weight_has_all_its_names_and_types_on_each_rank():
    model, (x, y, _) = language_model("llama", tie_word_embeddings=True), tokens(0)
    plan = simulate([Cost(1, 1, 1, 0, 0)] * LAYERS, 2, 2, "1F1B")
    pipeline = Pipeline(model, x, target=y, loss_fn=cross_entropy, schedule=plan)
    table, head = pipeline.model.embed_tokens, pipeline.lm_head
    assert isinstance(table, torch.nn.Embedding)
    assert isinstance(head, torch.nn.Linear)
    assert table.weight is head.weight
    assert "bias=False" in repr(head)


def qwen3_vl():
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = {"vocab_size": 48, "num_hidden_layers": 2, "head_dim": 8, "rope_parameters": rope}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 2, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    vision |= {
        "out_hidden_size": 16,
        "num_position_embeddings": 16,
        "deepstack_visual_indexes": [0],
    }
    config = transformers.Qwen3VLConfig(
        text_config=sizes | text, vision_config=sizes | vision, image_token_id=2
    )
    torch.manual_seed(0)
    return transformers.Qwen3VLForConditionalGeneration(config)


@on_ranks(2)
def test_a_vision_tower_is_cut_too_and_may_be_skipped():
    model, (x, _, _) = qwen3_vl(), tokens(0, rows=2)
    uncut, text = copy.deepcopy(model), {"input_ids": x.clone(), "labels": x.clone()}
    x[0, :4] = x[1, :2] = 2
    patches, grids = [torch.randn(16, 12), torch.randn(8, 12)], torch.tensor([[1, 4, 4], [1, 2, 4]])
    batch = {
        "input_ids": x,
        "labels": x,
        "image_grid_thw": grids,
        "mm_token_type_ids": (x == 2) * 1,
    }
    divided = batch | {"pixel_values": Microbatches(patches)}
    # The image's merger is a block too. With four layers, only the text's blocks are cut.
    for count in (7, 4):
        pipeline = Pipeline(copy.deepcopy(model), divided, schedule=one_layer_each(count, 2))
        uncut.zero_grad()
        want = uncut(**batch, pixel_values=torch.cat(patches)).loss
        assert_trains_alike(pipeline, uncut, pipeline.step(divided), want)
        assert_trains_alike(pipeline, uncut, pipeline.step(text), uncut(**text).loss)
