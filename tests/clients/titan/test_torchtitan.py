"""torchtitan's trainer with stagegrad, against the same trainer without it."""

import contextlib
import sys
from unittest import mock

import pytest
import torch
from support import each
from support.ranks import on_ranks
from titan_rig import (
    MICROBATCHES,
    TOKENS,
    NoTokenizer,
    assert_same_training,
    from_all_ranks,
    job,
    planned,
    train,
    unsplit,
)
from torch.distributed import pipelining
from torchtitan.config import ConfigLoader
from torchtitan.models.common.aux_loss import AuxLoss
from torchtitan.models.llama3.model import Llama3Model
from torchtitan.trainer import Trainer

from stagegrad.integrations.torchtitan import measure_layers, use_stagegrad
from stagegrad.pipelining import PipelineStage
from stagegrad.schedules import fit

LIMIT = 100_000  # bytes: less than one block leaves for W


def assert_splits(run):
    assert all(isinstance(stage, PipelineStage) for stage in run.stages)
    for summary in (stage.summary() for stage in run.stages):
        assert all("HiMidLoLinear" in str(one) for one in summary.obstacles), summary  # a router
        assert summary.deferrable_share is None or summary.deferrable_share > 0.99, summary


@each(
    ("model", "remat"),
    [("llama", "none"), ("llama", "default"), ("llama", "full"), ("moe", "default")],
)
@on_ranks(2)
def test_training_is_the_same_bit_for_bit(model, remat):
    run = train(use_stagegrad(job(model, remat=remat)))
    assert_same_training(run, unsplit(model, remat=remat))
    assert_splits(run)


@each("name", ["InterleavedZeroBubble", "DualPipeV"])
@on_ranks(2)
def test_other_schedules_and_validation(name):
    run = train(use_stagegrad(job(name=name, validate=True)))
    assert_same_training(run, unsplit(validate=True))
    assert len(run.losses) == 4


@on_ranks(2)
def test_without_a_split_linears_still_add_into_their_gradients():
    settings = {"in_place": True, "dtype": "float32"}  # a CPU cannot add in another dtype
    assert_same_training(train(use_stagegrad(job(name="1F1B", **settings))), unsplit(**settings))


@on_ranks(2)
def test_after_warming_up_a_step_reads_no_tensor_s_value():
    """A CUDA graph could not capture that."""
    readers, step = [], Trainer.train_step

    def noting(read):
        def run(*args, **kwargs):
            readers.append(sys._getframe(1).f_globals["__name__"].partition(".")[0])
            return read(*args, **kwargs)

        return run

    def watched_step(trainer, batches):
        readers.clear()
        names = ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__")
        with mock.patch.multiple(
            torch.Tensor, **{n: noting(getattr(torch.Tensor, n)) for n in names}
        ):
            step(trainer, batches)

    with mock.patch.object(Trainer, "train_step", watched_step):
        train(use_stagegrad(job(steps=3), hold_limit=LIMIT))
        assert "torchtitan" in readers  # outside of what it captures
        assert "stagegrad" not in readers
        train(use_stagegrad(job(steps=1), schedule=planned("line", 1)))
        assert "stagegrad" in readers  # which is why that is refused


@each(("dtype", "fuses"), [("float32", True), ("bfloat16", False)])
@on_ranks(2)
def test_fuse_needs_weights_and_gradients_of_one_dtype(dtype, fuses):
    run = train(use_stagegrad(job(dtype=dtype, steps=1), fuse=True))
    assert_same_training(run, unsplit(dtype=dtype, steps=1), rtol=1e-4, atol=1e-6)
    assert any(stage.summary().fused_matmuls for stage in run.stages) == fuses


@on_ranks(2)
def test_hold_limit_bounds_what_waits_and_changes_no_bit():
    def held(run):
        return max(from_all_ranks(max(stage.summary().held_bytes for stage in run.stages)))

    free = train(use_stagegrad(job(remat="full")))
    limited = train(use_stagegrad(job(remat="full"), hold_limit=LIMIT))
    assert 0 < held(limited) <= LIMIT < held(free)
    assert_same_training(limited, unsplit("llama", remat="full"))


@each(
    ("model", "parallelism", "hold_limit"),
    [
        ("llama", {"fsdp_reshard_after_forward": "always"}, LIMIT),
        ("llama", {"tensor_parallel_degree": 2}, LIMIT),
        ("moe", {"expert_parallel_degree": 2}, None),
        ("moe", {"expert_parallel_degree": 2}, LIMIT),
        ("moe", {"expert_parallel_degree": 2, "tensor_parallel_degree": 2}, LIMIT),
    ],
    ids=["fsdp", "tensor", "expert", "expert-limited", "expert-and-tensor"],
)
@on_ranks(4)
def test_with_a_second_kind_of_parallelism(model, parallelism, hold_limit):
    run = train(use_stagegrad(job(model, **parallelism), hold_limit=hold_limit))
    assert_same_training(run, unsplit(model, **parallelism))
    assert_splits(run)


# ---- Compiling


@on_ranks(2)
def test_flex_attention():
    settings = {"attention": "flex", "remat": "full", "steps": 1}
    run = train(use_stagegrad(job(**settings)))
    assert_same_training(run, unsplit(**settings))
    assert_splits(run)


@on_ranks(2)
def test_the_regions_that_torchtitan_compiles():
    run = train(use_stagegrad(job(compiled=True)))
    assert_same_training(run, unsplit(compiled=True))
    assert_splits(run)


# ---- Fitted schedules


def assert_runs_the_schedule(run, schedule):
    for stage in run.stages:
        blocks = [str(layer - 1) for layer in schedule.stages[stage.stage_index] if 0 < layer < 5]
        assert list(stage.submod.layers) == blocks
    letters = {"F": "F", "B": "I", "W": "W", "B+W": "B"}
    passes = sorted((p for s in run.stages for p in s.summary().passes), key=lambda p: p.start)
    ran = tuple(f"{p.stage}{letters[p.kind]}{p.microbatch}" for p in passes)
    assert ran == schedule.actions[run.stages[0].group_rank]


@each(("placement", "stages_per_rank"), [("line", 1), ("loop", 2), ("v", 2), ("v", 3)])
@on_ranks(2)
def test_a_fitted_schedule_gives_the_cut_and_the_order(placement, stages_per_rank):
    schedule = planned(placement, stages_per_rank)
    run = train(use_stagegrad(job(validate=True), schedule=schedule))
    assert_runs_the_schedule(run, schedule)
    assert_same_training(run, unsplit(validate=True))
    assert_splits(run)


@each(
    "parallelism",
    [{"fsdp_defer_gradient_reduction": True}, {"data_parallel_replicate_degree": 2}],
    ids=["reduced-once", "replicated"],
)
@on_ranks(4)
def test_gradient_accumulation(parallelism):
    settings = {"tokens_per_step": 4 * MICROBATCHES * TOKENS, "steps": 1, **parallelism}
    for schedule in (None, planned("v", 2)):
        run = train(use_stagegrad(job(**settings), schedule=schedule))
        assert_same_training(run, unsplit(**settings))


@on_ranks(4)
def test_a_fitted_schedule_with_resharding_and_experts():
    settings = {"expert_parallel_degree": 2, "fsdp_reshard_after_forward": "always"}
    schedule = planned("v", 2)
    run = train(use_stagegrad(job("moe", **settings), schedule=schedule, hold_limit=LIMIT))
    assert_runs_the_schedule(run, schedule)
    assert_same_training(run, unsplit("moe", **settings))


@each(
    "settings",
    [
        {"remat": "full"},
        {"remat": "none", "chunked": False},
        {"model": "moe", "expert_parallel_degree": 2},
        {"attention": "flex", "compiled": True},
    ],
    ids=["full", "unchunked", "moe", "compiled"],
)
@on_ranks(1)
def test_measured_layers(settings):
    config = job(**settings)
    before = config.to_dict(), dict(AuxLoss._group_counts)
    embedding, *blocks, head = layers = measure_layers(config, progress=False)
    assert (config.to_dict(), AuxLoss._group_counts) == before
    assert len(blocks) == 4
    assert blocks[2] == blocks[3]  # timed once
    assert all(block.input_pass > 0 and block.weight_pass > 0 for block in blocks)
    activation = TOKENS * 256 * 2  # in bfloat16
    assert {layer.sent for layer in (embedding, *blocks)} == {activation}
    assert head.parameters == (2048 + 1) * 256 * 2
    if settings.get("remat") == "full":
        assert blocks[0].held_after_forward < 3 * activation < blocks[0].held_after_input
    # Only a loss that is not chunked keeps the logits for the backward pass.
    assert (head.held_after_forward > TOKENS * 2048 * 2) == (not settings.get("chunked", True))
    assert sum(map(len, fit(layers, 2, MICROBATCHES).stages)) == 6


@on_ranks(2)
def test_a_fitted_schedule_enters_a_stage_s_forward_context():
    entered, build = [], PipelineStage.__init__

    def build_with_context(stage, *args, **kwargs):
        build(stage, *args, **kwargs)
        stage.register_forward_context(lambda info: contextlib.nullcontext(entered.append(info)))

    with mock.patch.object(PipelineStage, "__init__", build_with_context):
        (stage,) = train(use_stagegrad(job(steps=1), schedule=planned("line", 1))).stages
    want = [(stage.stage_index, number) for number in range(MICROBATCHES)]
    assert [(info.stage_index, info.microbatch_index) for info in entered] == want


# ---- The config


def fitted_job():
    """A config function, as torchtitan's command line finds them."""
    return use_stagegrad(job(steps=3), schedule=planned("loop", 2), hold_limit=2**20)


@on_ranks(2)
def test_from_the_command_line_it_trains_and_logs_each_stages_summary():
    arguments = ["--module", __name__, "--config", "fitted_job"]
    config = ConfigLoader().load(arguments)
    with mock.patch("stagegrad.integrations.torchtitan._logger.info") as log:
        run = train(config)
    assert len(run.losses) == 3
    assert_runs_the_schedule(run, planned("loop", 2))
    logged = [call.args[1].stage for call in log.call_args_list]
    assert logged == [stage.stage_index for stage in run.stages]


@on_ranks(1)
def test_the_given_config_is_left_as_it_was():
    config = job(name="GPipe")
    before = config.to_dict()
    changed = use_stagegrad(config, schedule=planned("v", 2))
    assert config.to_dict() == before
    before["parallelism"]["pipeline_parallel_schedule"] = "ZBVZeroBubble"
    assert changed.to_dict() == before


@on_ranks(1)
def test_bad_arguments():
    with pytest.raises(TypeError, match=r"Trainer\.Config"):
        use_stagegrad(job().model)
    with pytest.raises(TypeError, match=r"Schedule\.load"):
        use_stagegrad(job(), schedule="ZBVZeroBubble")
    with pytest.raises(ValueError, match="hold_limit"):
        use_stagegrad(job(), hold_limit=-1)
    with pytest.raises(ValueError, match="all options at once"):
        use_stagegrad(use_stagegrad(job()))
    older = mock.patch("importlib.metadata.version", return_value="0.3.0")
    with older, pytest.raises(RuntimeError, match=r"torch 2\.15 and torchtitan==0\.4\.0"):
        use_stagegrad(job())


@on_ranks(2)
def test_a_job_that_does_not_match_its_schedule_is_refused():
    for section, name, value, message in [
        ("parallelism", "num_pp_microbatches", 8, "fitted for 4 microbatches, and this job has 8"),
        ("parallelism", "pipeline_parallel_schedule", "ZBVZeroBubble", "which rank logs"),
        ("parallelism", "pipeline_parallel_module_fqns_per_model_part", [["norm"]], "contradicts"),
        ("parallelism", "pp_max_unsharded_active_stages", 1, "contradicts"),
    ]:
        config = fitted_job()
        setattr(getattr(config, section), name, value)
        with pytest.raises(ValueError, match=message):
            train(config)
    with pytest.raises(ValueError, match="fitted for 7 layers"):
        train(use_stagegrad(job(), schedule=planned("line", 1, blocks=5)))


@on_ranks(2)
def test_a_fitted_schedule_is_refused_under_cuda_graphs_and_dist_moe():
    config = fitted_job()
    config.dataloader.max_num_documents = 2  # torchtitan asks this of any capture
    capturing = mock.patch("torchtitan.distributed.cuda_graph.cuda_graphs_supported")
    with capturing, pytest.raises(ValueError, match=r"Set training\.disable_cuda_graphs = True"):
        train(config)
    config.training.disable_cuda_graphs, config.dist_moe_runtime = True, NoTokenizer.Config()
    with capturing, pytest.raises(ValueError, match="dist_moe_runtime"):
        train(config)


@on_ranks(2)
def test_a_model_that_builds_other_stages_is_refused():
    build = Llama3Model.pipeline

    def build_and_replace(model, **settings):  # as Kimi K3 does
        schedule, *rest = build(model, **settings)
        schedule._stages = [
            pipelining.PipelineStage(s.submod, s.stage_index, s.num_stages, s.device, group=s.group)
            for s in schedule._stages
        ]
        return schedule, *rest

    replacing = mock.patch.object(Llama3Model, "pipeline", build_and_replace)
    with replacing, pytest.raises(RuntimeError, match="Llama3Model builds pipeline stages"):
        train(use_stagegrad(job()))
