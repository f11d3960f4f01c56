"""A Pipeline reads and writes `transformers` checkpoints."""

import copy
import errno
import gc
import io
import weakref
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from support import each
from support.language_models import VOCABULARY, language_model
from support.orders import one_layer_each
from support.peaks import Peak
from support.ranks import on_ranks
from support.training import adam, train
from support.twins import SharedFolder
from support.weights import (
    X,
    Y,
    assert_holds,
    assert_same_loss,
    cut,
    on_meta,
    once,
    replicated,
    tied,
)
from transformers import AutoModelForCausalLM

from stagegrad.pipelining import Pipeline


@each("kind", ["gpt2", "gpt_neox", "mixtral", "qwen3_moe"])
@on_ranks(2)
def test_from_pretrained_to_pretrained(kind):
    """GPT-2's files lack a prefix, NeoX's head has another name, and experts are fused."""
    settings = {"num_local_experts": 12} if kind == "mixtral" else {}
    source = language_model(kind, num_hidden_layers=2, **settings)
    with SharedFolder() as folder:
        saved = source.transformer if kind == "gpt2" else source
        once(saved.save_pretrained, folder, max_shard_size="8KB")
        pipeline = cut(on_meta(AutoModelForCausalLM.from_config, source.config))
        gc.collect()  # the model is gone
        assert pipeline.load_pretrained(folder) == ([], [])
        assert_holds(pipeline, source)
        assert_same_loss(pipeline, source)
        train(pipeline, adam(pipeline), [0])
        pipeline.save_pretrained(folder)
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        assert_holds(pipeline, loaded)
        got = [name for path in Path(folder).glob("*.safetensors") for name in load_file(path)]
        once(source.save_pretrained, f"{folder}/uncut")
        assert sorted(got) == sorted(load_file(f"{folder}/uncut/model.safetensors"))
        state = pipeline.full_state_dict()
        torch.testing.assert_close(state, {} if dist.get_rank() else dict(loaded.state_dict()))


@on_ranks(2)
def test_a_classifier_with_a_new_head():
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.BertConfig(vocab_size=VOCABULARY, num_labels=3, **sizes)
    source, rows = transformers.BertForMaskedLM(config), {"input_ids": X, "labels": Y[:, 0] % 3}
    model = on_meta(transformers.BertForSequenceClassification, config).eval()
    pipeline = Pipeline(model, rows, schedule=one_layer_each(4, 2))
    with SharedFolder() as folder:
        once(source.save_pretrained, folder)
        assert "classifier.weight" in pipeline.load_pretrained(folder).missing_keys
        with pytest.raises(RuntimeError, match=r"No load has reached .*classifier\.weight"):
            pipeline.step(rows)
        pipeline.mark_new("classifier", "bert.pooler")
        loss = pipeline.step(rows)
        pipeline.save_pretrained(folder)
        loaded = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    torch.testing.assert_close(loaded(**rows).loss.detach(), loss)
    torch.testing.assert_close(loaded.bert.encoder.state_dict(), source.bert.encoder.state_dict())


def test_a_bin_file_of_another_dtype_with_a_generation_config(tmp_path):
    source, model = tied().bfloat16(), on_meta(tied)
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    transformers.GenerationConfig(eos_token_id=[2, 5], max_length=9).save_pretrained(tmp_path)
    model.generation_config.max_length = 7
    pipeline = cut(model)
    pipeline.load_pretrained(tmp_path)
    pipeline.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_holds(pipeline, loaded)
    assert_holds(pipeline, source.float())
    assert (loaded.generation_config.eos_token_id, loaded.generation_config.max_length) == (
        [2, 5],
        7,
    )
    assert (tmp_path / "model.safetensors").exists()


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    pipeline, state = cut(on_meta(tied)), tied().state_dict()
    head, norm = "lm_head.weight", "model.norm.weight"
    for change, message in (
        (state | {head: state[head] + 1}, "are tied in the model, and differ"),
        (state | {head: state[head].to(torch.float8_e4m3fn)}, "quantized"),
        (state | {norm: torch.ones(3)}, r"norm.weight has the shape \(16,\).*mark_new"),
        ({"stranger": X}, "not a checkpoint of a LlamaForCausalLM"),
    ):
        torch.save(change, tmp_path / "pytorch_model.bin")
        with pytest.raises(ValueError, match=message):
            pipeline.load_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(OSError, match=r"model\.safetensors cannot be read"):
        pipeline.load_pretrained(tmp_path)


def test_new_tokens_keep_their_initial_values(tmp_path):
    (source := tied()).save_pretrained(tmp_path)
    pipeline = cut(on_meta(language_model, "llama", vocab_size=50, tie_word_embeddings=True))
    weight = pipeline.get_parameter("model.embed_tokens.weight")
    want = torch.cat([source.lm_head.weight, weight[VOCABULARY:]])
    pipeline.mark_new("model.embed_tokens")
    pipeline.load_pretrained(tmp_path)
    assert torch.equal(weight, want)


@each(
    "settings",
    [
        {"target_modules": "all-linear", "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "use_dora": True, "init_lora_weights": "gaussian"},
    ],
)
@on_ranks(2)
def test_a_peft_model_loads_its_base_and_saves_its_adapter(settings):
    def adapted(**more):
        return cut(peft.get_peft_model(on_meta(tied), peft.LoraConfig(**settings, **more)))

    with SharedFolder() as folder:
        once(tied().save_pretrained, base := f"{folder}/base")
        (pipeline := adapted()).load_pretrained(base)
        assert_same_loss(pipeline, tied())
        train(pipeline, adam(pipeline), range(2))
        pipeline.save_pretrained(folder)
        assert_same_loss(pipeline, loaded := peft.PeftModel.from_pretrained(tied(), folder))
        (again := adapted()).load_pretrained(folder)
        with pytest.raises(RuntimeError, match="No load has reached"):
            again.evaluate(X, Y)
        again.load_pretrained(base)
        assert_holds(again, loaded)
        with pytest.raises(ValueError, match="has lora_alpha=8, and the model's 1"):
            adapted(lora_alpha=1).load_pretrained(folder)


@on_ranks(2)
def test_no_rank_holds_the_whole_model_while_loading_and_saving():
    source = language_model("mixtral")
    pipeline = cut(on_meta(language_model, "mixtral"))
    own, total = (sum(weight.nbytes for weight in one.parameters()) for one in (pipeline, source))
    with SharedFolder() as folder:
        once(source.save_pretrained, folder)
        for name in ("load_pretrained", "save_pretrained", "save_checkpoint", "load_checkpoint"):
            with Peak() as peak:
                getattr(pipeline, name)(folder)
            assert own + peak.bytes < 1.4 * own or own + peak.bytes < total, name


@on_ranks(2)
def test_the_uncut_model_cannot_be_saved_after_training():
    model = peft.get_peft_model(tied(), peft.LoraConfig(target_modules=["q_proj"]))
    pipeline, before = cut(model), copy.deepcopy(model)
    train(pipeline, adam(pipeline), [0])
    with SharedFolder() as folder:
        for save in (
            lambda: model.save_pretrained(f"{folder}/{dist.get_rank()}"),
            lambda: model.get_base_model().model.state_dict(),
            lambda: torch.save(model, io.BytesIO()),
            lambda: copy.deepcopy(model).merge_and_unload().state_dict(),
        ):
            with pytest.raises(RuntimeError, match=r"pipeline\.save_pretrained"):
                save()
    assert model(X).logits.isfinite().all()
    before.state_dict()
    if state := pipeline.full_state_dict():
        model.load_state_dict(state)
        torch.testing.assert_close(dict(model.state_dict()), state)


@on_ranks(2)
def test_a_trained_pipeline_keeps_no_other_rank_s_weight_alive():
    model = peft.get_peft_model(tied(), peft.LoraConfig(target_modules=["q_proj"]))
    train(pipeline := cut(model), adam(pipeline), [0])
    others = list(map(weakref.ref, set(model.parameters()) - set(pipeline.parameters())))
    del model
    gc.collect()
    assert others
    assert not any(weight() is not None for weight in others)


@each("method", ["save_pretrained", "save_checkpoint"])
@on_ranks(2)
def test_a_failure_reaches_every_rank_and_leaves_the_earlier_save(method):
    pipeline = cut(tied())
    save, load = getattr(pipeline, method), getattr(pipeline, method.replace("save", "load"))
    with SharedFolder() as folder:
        with pytest.raises(OSError, match="missing"):
            load(Path(folder, "missing") if dist.get_rank() else Path(folder, "missing too"))
        with pytest.raises(ValueError, match="not the folder that the first rank saves to"):
            save(f"{folder}/{dist.get_rank()}")
        once(Path(folder, "tokenizer.json").touch)
        save(folder)
        files = sorted(Path(folder).rglob("*"))
        train(pipeline, adam(pipeline), [0])
        full = OSError(errno.ENOSPC, "No space left on device")
        for rank in range(2):
            with (
                mock.patch("os.fsync", side_effect=full if dist.get_rank() == rank else None),
                pytest.raises(OSError, match="No space left"),
            ):
                save(folder)
        dist.barrier()
        assert sorted(Path(folder).rglob("*")) == files
        load(folder)
        assert_holds(pipeline, tied())
        save(folder)
        assert len(list(Path(folder).rglob("*"))) == len(files)


@each("kind", ["fsdp", "ddp", "unwrapped"])
@on_ranks(4)
def test_replicas_load_and_save(kind):
    source, pipeline = tied(), cut(on_meta(tied), **replicated(kind))
    with SharedFolder() as folder:
        once(source.save_pretrained, folder)
        pipeline.load_pretrained(folder)
        assert_holds(pipeline, source)
        for one in (pipeline, source):
            train(one, adam(one), [0])
        dist.barrier()
        pipeline.save_pretrained(folder)
        dist.barrier()
        assert_holds(pipeline, loaded := AutoModelForCausalLM.from_pretrained(folder))
    torch.testing.assert_close(loaded.state_dict(), source.state_dict())
    state = pipeline.full_state_dict()
    if dist.get_rank() == 0:
        torch.testing.assert_close(state, dict(loaded.state_dict()))
    elif kind != "unwrapped":
        assert state == {}
