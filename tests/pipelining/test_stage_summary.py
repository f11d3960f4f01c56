"""A stage shows whether it splits, and warns once where it does not pay."""

import functools
import warnings
from unittest import mock

import pytest
import torch
from support import Product, each
from support.backwards import linear, plain
from support.ranks import (
    MICROBATCHES,
    ROWS,
    WIDTH,
    Pipeline,
    batch,
    compile_in_place,
    mlp,
    on_ranks,
    stage_with,
)
from support.replicas import Checkpointed, layers, sharded
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stagegrad.pipelining._stage import monitor


class Opaque(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return Product.apply(x, self.weight.T)


def train(pipeline, steps=2):
    """Return the stages' warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pipeline.assert_like_one_process(steps=steps)
    return [text for text in (str(w.message) for w in caught) if "stage.summary()" in text]


@each("wrap", [None, functools.partial(sharded, depth=1)], ids=["plain", "fsdp"])
@on_ranks(2)
def test_summary_of_a_healthy_step(wrap):
    pipeline, seen = Pipeline("zbv", layers, wrap=wrap, stage=stage_with(fuse=True), depth=1), []
    stage = pipeline.stages[1]
    assert stage.summary() is None
    pipeline.step(*batch(0))
    pipeline.zero_grad()
    stage.register_pass_hook(seen.append)
    pipeline.step(*batch(1))
    summary = stage.summary()
    assert summary.passes == tuple(seen)
    seconds = {k: sum(t.end - t.start for t in seen if t.kind == k) for k in "BW"}
    assert summary.weight_share == pytest.approx(seconds["W"] / (seconds["B"] + seconds["W"]))
    assert (summary.stage, summary.deferrable_share) == (stage.stage_index, 1)
    assert (summary.obstacles, summary.finished_early) == ((), 0)
    assert summary.held_bytes >= 14 * ROWS * WIDTH * 4  # what five linear layers read
    assert summary.fused_matmuls >= 5 * (MICROBATCHES - 1)  # the first makes each `.grad`
    assert "100% of the weights' matmuls can wait" in str(summary)

    pipeline.assert_evaluates(*batch(2))
    assert stage.summary() == summary


@on_ranks(1)
def test_summary_of_a_step_that_is_not_split():
    pipeline = Pipeline("gpipe", lambda *_: Opaque(), depth=1)
    assert train(pipeline) == []
    summary = pipeline.stages[0].summary()
    assert [timed.kind for timed in summary.passes] == ["F"] * 4 + ["B+W"] * 4
    assert (summary.weight_share, summary.deferrable_share) == (None, None)
    assert (summary.held_bytes, summary.fused_matmuls) == (0, 0)


@each(("opaque", "warnings_wanted"), [(1, 0), (12, 1)])
@on_ranks(2)
def test_one_warning_when_most_matmuls_cannot_wait(opaque, warnings_wanted):
    pipeline = Pipeline("zbv", lambda *_: nn.Sequential(mlp(), *(Opaque() for _ in range(opaque))))
    messages = train(pipeline)
    assert ["defer_matmuls" in message for message in messages] == [True] * warnings_wanted
    summary = pipeline.stages[1].summary()
    assert summary.deferrable_share == pytest.approx(4 / (4 + opaque))
    assert [(o.node, o.count) for o in summary.obstacles] == [("ProductBackward", opaque)]
    assert "ProductBackward" in str(summary)


@on_ranks(2)
def test_obstacles_are_found_under_fsdp():
    def build(*_):
        return nn.Sequential(Opaque(), Opaque(), Opaque(), nn.Linear(WIDTH, WIDTH))

    pipeline = Pipeline("zbv", build, wrap=functools.partial(sharded, depth=1), depth=1)
    assert ["75% of the weights' matmuls cannot wait" in text for text in train(pipeline)] == [True]


class Declared(nn.Linear):
    def __init__(self, rule):
        super().__init__(WIDTH, WIDTH, bias=False)
        self.rule = rule

    def forward(self, x):
        return linear(self.rule)(x, self.weight)


@each("wrap", [None, functools.partial(sharded, depth=1)], ids=["plain", "fsdp"])
@on_ranks(2)
def test_matmuls_that_could_not_be_deferred_are_found_as_they_run(wrap):
    def scaling(g, x, w):
        return g @ w, g.t() @ x * 1

    def build(*_):
        return nn.Sequential(*map(Declared, (plain, scaling, scaling, scaling)))

    pipeline = Pipeline("zbv", build, wrap=wrap, depth=1 if wrap else 2)
    assert ["aten::mul" in text for text in train(pipeline)] == [True]
    assert pipeline.stages[1].summary().deferrable_share == 0.25


@on_ranks(1)
def test_a_reentrant_checkpoint_is_an_obstacle():
    pipeline = Pipeline("zbv", functools.partial(Checkpointed, reentrant=True), depth=1)
    assert ["use_reentrant=False" in message for message in train(pipeline)] == [True]
    assert pipeline.stages[1].summary().deferrable_share == 0


@pytest.mark.compiler
@on_ranks(1)
def test_another_backend_is_noticed_unless_its_region_has_no_parameters():
    pipeline = Pipeline("zbv", depth=1)
    module = pipeline.modules[1]
    module[2] = compile_in_place(module[2], {"backend": "aot_eager"})
    assert train(pipeline) == []
    pipeline.stages[1].submod = compile_in_place(module, {"backend": "aot_eager"})
    assert ['backend="stagegrad"' in message for message in train(pipeline)] == [True]


class Selective(Checkpointed):
    def forward(self, x):
        kept = [torch.ops.aten.addmm.default, torch.ops.aten.gelu.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, kept)
        return checkpoint(self.block, x, use_reentrant=False, context_fn=contexts)


@each(
    ("layer", "limit", "count"),
    [(Checkpointed, None, 1), (Checkpointed, 2**20, 0), (Selective, None, 0), (mlp, None, 0)],
)
@on_ranks(2)
def test_one_warning_when_checkpointing_multiplies_what_is_held(layer, limit, count):
    def build(*_):
        return nn.Sequential(*(layer() for _ in range(4)))

    messages = train(Pipeline("zbv", build, stage=stage_with(hold_limit=limit)))
    assert ["Give the stage a hold_limit" in message for message in messages] == [True] * count


@on_ranks(1)
def test_an_unchanged_graph_is_studied_once():
    with mock.patch.object(monitor, "measure_kept", wraps=monitor.measure_kept) as measure:
        train(Pipeline("zbv", layers, depth=1, stage=stage_with(hold_limit=2**10)), steps=3)
    assert measure.call_count == 2
