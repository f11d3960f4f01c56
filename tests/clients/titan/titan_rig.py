"""Runs torchtitan's own trainer on small models, and records what it computes."""

import collections
import contextlib
import dataclasses
import functools
import tempfile
import zlib
from unittest import mock

import titan_on_cpu

# isort: split
import torch
import torch.distributed as dist
from support.ranks import whole
from torch.distributed import config as dist_config
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.utils._python_dispatch import TorchDispatchMode
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.components.validator import Validator
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import ParallelismContext, activation_remat
from torchtitan.models.common.activation import Sigmoid
from torchtitan.models.common.linear import Linear
from torchtitan.models.deepseek_v3 import flavors
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from stagegrad.schedules import Cost, fit

titan_on_cpu.run_attention_without_kernels()
dist_config.pipeline_per_edge_p2p = True  # as torchtitan sets it when it starts the group


_contexts, _from_config = {}, ParallelismContext.from_config


def shared_context(*args, **kwargs):
    """Let jobs of one layout share their process groups, each of which keeps threads busy."""
    context = _from_config(*args, **kwargs)
    return _contexts.setdefault(repr(context), context)


ParallelismContext.from_config = shared_context


def small_deepseek(length, *, parallelism, attn_backend):
    """One dense block, then blocks with a shared expert and two of four routed ones."""
    config = deepseek_v3_debugmodel(length, parallelism=parallelism, attn_backend=attn_backend)
    model = config.model
    attention = {"n_heads": 4, "q_lora_rank": 0, "kv_lora_rank": 32, "v_head_dim": 32}
    experts = {"num_experts": 4, "num_shared_experts": 1, "router_top_k": 2, "moe_hidden_dim": 64}
    model.layers = flavors._build_dsv3_layers(
        **attention,
        **experts,
        n_layers=len(model.layers),
        n_dense_layers=1,
        dim=model.dim,
        dense_hidden_dim=128,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        rope=dataclasses.replace(model.layers[0].attention.rope, dim=16),
        mscale=1.0,
        router_score_func=Sigmoid.Config(),
        aux_loss_coeff=1e-3,
        attn_backend=attn_backend,
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    return config


MODELS = {"llama": llama3_debugmodel, "moe": small_deepseek}
REMAT = {
    "none": lambda: None,
    "default": activation_remat.DefaultActivationRematConfig,
    "full": activation_remat.FullActivationRematConfig,
}
MICROBATCHES, TOKENS, VOCABULARY = 4, 16, 2048


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, **_):
        super().__init__()


class RandomTokens(BaseDataLoader):
    """Each microbatch packs two documents, of lengths that vary."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        repeat: bool = True

    state_dict = load_state_dict = None

    def __init__(self, config, *, dp_rank, **_):
        self.seed = dp_rank

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.seed)
        while True:
            text = torch.randint(VOCABULARY, (TOKENS + 1,), generator=generator)
            first = int(torch.randint(1, TOKENS, (), generator=generator))
            yield TokenizedTrainingMicrobatch(
                input=text[:-1].clone(),
                labels=text[1:].clone(),
                positions=torch.cat([torch.arange(first), torch.arange(TOKENS - first)]),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )


def job(
    model="llama",
    *,
    name="ZBVZeroBubble",
    remat="default",
    chunked=True,
    attention="varlen",
    compiled=False,
    in_place=True,
    steps=2,
    tokens_per_step=-1,
    validate=False,
    dtype="bfloat16",
    **parallelism,
):
    """Return one of torchtitan's debug configs, with four blocks and two pipeline ranks."""
    parallelism = ParallelismConfig(
        pipeline_parallel_degree=2,
        pipeline_parallel_schedule=name,
        pipeline_parallel_last_stage_less_layers=0,  # so that each of four stages has a block
        num_pp_microbatches=MICROBATCHES,
        **parallelism,
    )
    config = MODELS[model](TOKENS, parallelism=parallelism, attn_backend=attention)
    del config.model.layers[4:]
    if not compiled:
        config.model.local_compile_regions = []
    for _, linear, *_ in () if in_place else config.model.traverse(Linear.Config):
        linear.inplace_wgrad_accum = False
    config.tokenizer, config.dataloader = NoTokenizer.Config(), RandomTokens.Config()
    config.hf_assets_path = "."
    config.activation_remat = REMAT[remat]()
    config.loss.num_chunks = 2
    config.loss = config.loss if chunked else config.loss.loss_fn
    config.optim.max_norm = 1e9  # a norm is summed in an order that depends on the cut
    config.debug.seed = 0
    if validate:
        config.validator = Validator.Config(freq=1, steps=1, dataloader=RandomTokens.Config())
    config.training = dataclasses.replace(
        config.training,
        num_tokens_per_microbatch_per_dp_rank=TOKENS,
        num_tokens_per_train_step=tokens_per_step,
        steps=steps,
        mixed_precision_param=dtype,
    )
    return config


def planned(placement, stages_per_rank, blocks=4):
    block = Cost(1, 1, 1, 8, 4)
    layers = [Cost(0.1, 0, 0.1, 1, 1), *[block] * blocks, Cost(2, 2, 2, 16, 8)]
    return fit(layers, 2, MICROBATCHES, placement=placement, stages_per_rank=stages_per_rank)


def named_parameters(trainer):
    for part in trainer.engine.model_parts:
        yield from part.named_parameters()


@torch.no_grad()
def seed_weights_by_name(trainer):
    """torchtitan seeds by rank, so its weights depend on the cut."""
    for name, parameter in named_parameters(trainer):
        if parameter.dim() > 1:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            values = torch.randn(parameter.shape, generator=generator) * 0.05
            where = parameter.device_mesh, parameter.placements
            parameter.copy_(distribute_tensor(values, *where, src_data_rank=None))


def forget_the_probe(stage):
    """torch's stage infers shapes on made-up values, which the experts' load balancing counts."""
    forward = stage.forward_one_chunk

    def run(microbatch, *args, **kwargs):
        for name, buffer in stage.submod.named_buffers():
            if microbatch == 0 and "tokens_per_expert" in name:
                buffer.zero_()
        return forward(microbatch, *args, **kwargs)

    stage.forward_one_chunk = run


def from_all_ranks(local):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, local)
    return gathered


@dataclasses.dataclass
class Run:
    """What a job computed on all ranks, and this rank's stages."""

    gradients: dict  # by step and parameter
    losses: list  # of each step and validation
    flops: collections.Counter  # in "B" and in "W", if they were counted
    stages: list


class MatmulCounter(TorchDispatchMode):
    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if getattr(func, "overloadpacket", None) in (aten.mm, aten.bmm, aten._grouped_mm):
            self.flops += 2 * args[0].numel() * args[1].shape[-1]
        return func(*args, **kwargs or {})


def count_passes(stage, flops):
    running = stage.core.running

    @contextlib.contextmanager
    def counting(kind, microbatch):
        with MatmulCounter() as counter, running(kind, microbatch):
            yield
        flops[kind] += counter.flops * (kind != "F")

    stage.core.running = counting


def train(config, *, count=lambda stage: False):
    """Run the job to its end. `count` chooses the stages whose FLOPs are counted."""
    gradients, losses, flops = {}, [], collections.Counter()
    _clear_sharding_prop_cache()  # it would hand this trainer an earlier one's meshes
    with contextlib.ExitStack() as stack:
        config.dump_folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch("torchtitan.trainer.time.sleep"))
        trainer = stack.enter_context(contextlib.closing(config.build()))
        seed_weights_by_name(trainer)
        engine = trainer.engine
        schedule, optimize = engine.pp_schedule, engine.optim_step
        stages = getattr(schedule, "_stages", None) or [schedule._stage]
        if not type(stages[0]).__module__.startswith("stagegrad"):
            for stage in stages:
                forget_the_probe(stage)
        for stage in filter(count, stages):
            count_passes(stage, flops)

        def record_and_optimize():
            step = engine.num_completed_steps
            for name, parameter in named_parameters(trainer):
                missing = parameter.grad is None
                gradients[step, name] = None if missing else whole(parameter.grad).clone()
            return optimize()

        engine.optim_step = record_and_optimize
        metrics = trainer.metrics_processor
        metrics.log = lambda step, loss, *_, **__: losses.append(loss)
        metrics.log_validation = lambda loss, step: losses.append(loss)
        trainer.train()

    everyone = from_all_ranks((gradients, losses if engine.pp_has_last_stage else [], flops))
    return Run(
        {key: value for found, *_ in everyone for key, value in found.items()},
        next(found for _, found, _ in everyone if found),
        sum((found for *_, found in everyone), collections.Counter()),
        stages,
    )


@functools.cache
def unsplit(model="llama", **settings):
    """The oracle: torchtitan under 1F1B, with the rounding that its own split schedules have."""
    return train(job(model, name="1F1B", **{"in_place": False} | settings))


def assert_same_training(run, oracle, **tolerances):
    tolerances = tolerances or {"rtol": 0, "atol": 0}
    assert all(gradient is not None for gradient in oracle.gradients.values())
    torch.testing.assert_close(run.gradients, oracle.gradients, **tolerances)
    torch.testing.assert_close(run.losses, oracle.losses, **tolerances)
