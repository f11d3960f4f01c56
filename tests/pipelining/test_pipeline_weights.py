"""Loading and saving a Pipeline's weights: the meta device, `transformers` and checkpoints."""

import copy
import errno
import gc
import io
import random
import weakref
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from support import each
from support.language_models import BLOCKS, VOCABULARY, language_model, tokens
from support.orders import one_layer_each
from support.peaks import Peak
from support.ranks import WIDTH, batch, grid, on_ranks, whole
from support.training import adam, train
from support.twins import SharedFolder, Twins, cross_entropy
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from stagegrad.pipelining import Pipeline

LAYERS = BLOCKS + 2
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)
X, Y, _ = tokens(0)


def tied():
    return language_model("llama", tie_word_embeddings=True)


def on_meta(make, *args, **kwargs):
    with torch.device("meta"):
        return make(*args, **kwargs)


def cut(model, **options):
    """The blocks go round the ranks, so on two of them a tied weight is in two stages of one."""
    ranks = dist.get_world_size(options.get("group")) if dist.is_initialized() else 1
    layers = getattr(model.config, "num_hidden_layers", BLOCKS) + 2
    options.setdefault("schedule", one_layer_each(layers, ranks))
    return Pipeline(model, X, target=Y, loss_fn=cross_entropy, **options)


def replicated(kind):
    """Return the options for two replicas of a pipeline of two ranks."""
    mesh = grid(2)
    wraps = {
        "fsdp": lambda stage: fully_shard(stage, mesh=mesh["dp"]),
        "ddp": lambda stage: DistributedDataParallel(stage, process_group=mesh.get_group("dp")),
        "unwrapped": None,
    }
    return {"group": mesh.get_group("pp"), "wrap": wraps[kind]}


def once(function, *args, **kwargs):
    if dist.get_rank() == 0:
        function(*args, **kwargs)
    dist.barrier()


def assert_holds(pipeline, model):
    """Each of this rank's tensors is the model's, bit for bit."""
    want = model.state_dict()
    got = {name: whole(value) for name, value in pipeline.state_dict().items()}
    torch.testing.assert_close(got, {name: want[name] for name in got}, rtol=0, atol=0)


def assert_same_loss(pipeline, model):
    torch.testing.assert_close(pipeline.evaluate(X, Y), cross_entropy(model(X).logits, Y).detach())


# ---- The meta device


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


# ---- transformers' checkpoints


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


# ---- Checkpoints


@on_ranks(4)
def test_a_checkpoint_resumes_on_any_ranks_with_its_settings():
    def partly_frozen():
        model = tied()
        model.model.layers[1].self_attn.requires_grad_(False)
        return model

    def start(model):
        weights = list(model.named_parameters())
        groups = [  # some are empty on some ranks
            {"params": [w for name, w in weights if "embed" in name], "lr": 0.02},
            {"params": [w for name, w in weights if "norm" in name], "weight_decay": 0},
            {"params": [w for name, w in weights if "proj" in name]},
        ]
        optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-3)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    layouts = [{}, replicated("fsdp"), replicated("ddp"), {"group": grid(1).get_group("pp")}]
    want, wanted_scheduler = start(uncut := partly_frozen())
    with SharedFolder() as folder:
        for step, layout in enumerate(layouts):
            pipeline = cut(on_meta(partly_frozen) if step else partly_frozen(), **layout)
            optimizer, scheduler = start(pipeline)
            if step:
                scheduler.load_state_dict(pipeline.load_checkpoint(folder, optimizer)["scheduler"])
            dist.barrier()
            train(pipeline, optimizer, [step])
            train(uncut, want, [step])
            scheduler.step()
            wanted_scheduler.step()
            assert scheduler.get_last_lr() == wanted_scheduler.get_last_lr()
            pipeline.save_checkpoint(folder, optimizer, {"scheduler": scheduler.state_dict()})
        dist.barrier()
        dcp.load({"model": (result := tied()).state_dict()}, checkpoint_id=folder)
    torch.testing.assert_close(result.state_dict(), uncut.state_dict())


@on_ranks(4)
def test_each_replica_resumes_its_own_random_numbers_and_extra():
    pipeline = cut(tied(), **replicated("ddp"))
    torch.manual_seed(dist.get_rank())
    with SharedFolder() as folder:
        pipeline.save_checkpoint(folder, extra=dist.get_rank())
        want = torch.rand(()), random.random()
        assert pipeline.load_checkpoint(folder) == dist.get_rank()
    assert (torch.rand(()), random.random()) == want


class Counter(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_a_checkpoint_of_unused_weights_extra_state_and_two_optimizers(tmp_path):
    def start(layers=2):
        model = nn.Sequential(Counter(WIDTH, WIDTH), *[nn.BatchNorm1d(WIDTH)] * (layers - 1))
        model[0].spare = nn.Parameter(torch.randn(3))
        pipeline = Pipeline(
            model, x, target=y, loss_fn=F.mse_loss, schedule=one_layer_each(layers, 1)
        )
        first, *rest = pipeline.parameters()
        return model, pipeline, [torch.optim.SGD([first], 0.1, 0.9), torch.optim.Adam(rest)]

    def step(model, pipeline, optimizers):
        pipeline.step(x, target=y)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    x, y = batch(0)
    step(*(first := start()))
    first[0][0].count = 3
    first[1].save_checkpoint(tmp_path, first[2])
    _, pipeline, optimizers = second = start()
    with pytest.raises(ValueError, match="state of SGD, not of Adam"):
        pipeline.load_checkpoint(tmp_path, optimizers[::-1])
    with pytest.raises(ValueError, match=r"not this model's: it also has 1\.weight"):
        start(1)[1].load_checkpoint(tmp_path)
    assert pipeline.load_checkpoint(tmp_path, optimizers) is None
    step(*first)
    step(*second)
    assert_holds(pipeline, first[0])


def state_of(pipeline, optimizer):
    weights, moments = get_state_dict(pipeline, optimizer, options=FLAT)
    return {"model": weights, "optimizer": moments}


@on_ranks(4)
def test_torch_s_own_recipe_and_the_pipeline_read_each_other_s_checkpoints():
    layouts, uncut = [{}, replicated("fsdp"), {}, replicated("fsdp")], tied()
    with SharedFolder() as folder:
        for step, layout in enumerate(layouts):
            pipeline = cut(on_meta(tied) if step else tied(), **layout)
            optimizer = adam(pipeline)
            if step == 1:
                pipeline.load_checkpoint(f"{folder}/0", optimizer)
            elif step:
                dcp.load(
                    state := state_of(pipeline, optimizer), checkpoint_id=f"{folder}/{step - 1}"
                )
                loaded = {
                    "model_state_dict": state["model"],
                    "optim_state_dict": state["optimizer"],
                }
                set_state_dict(pipeline, optimizer, **loaded, options=FLAT)
            train(pipeline, optimizer, [step])
            if step == 1:
                pipeline.save_checkpoint(f"{folder}/1", optimizer)
            else:
                dcp.save(state_of(pipeline, optimizer), checkpoint_id=f"{folder}/{step}")
        dcp.load({"model": (result := tied()).state_dict()}, checkpoint_id=f"{folder}/3")
    train(uncut, adam(uncut), range(4))
    torch.testing.assert_close(result.state_dict(), uncut.state_dict())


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
