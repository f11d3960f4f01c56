"""A Pipeline's checkpoints resume on any ranks."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support.orders import one_layer_each
from support.ranks import WIDTH, batch, grid, on_ranks
from support.training import adam, train
from support.twins import SharedFolder
from support.weights import (
    assert_holds,
    cut,
    on_meta,
    replicated,
    tied,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from stagegrad.pipelining import Pipeline

FLAT = StateDictOptions(flatten_optimizer_state_dict=True)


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
