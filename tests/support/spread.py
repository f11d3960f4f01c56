"""A `Pipeline` whose output layer is spread, beside the uncut model."""

import copy
import re

import torch
import torch.distributed as dist

from stagegrad.pipelining import Pipeline
from support.language_models import BLOCKS, tokens
from support.orders import one_layer_each
from support.ranks import whole


def collated(seed):
    """Return a batch whose microbatches have different numbers of labels."""
    x, _, mask = tokens(seed)
    return {"input_ids": x, "attention_mask": mask, "labels": x.masked_fill(mask == 0, -100)}


def spread(model, x, layers=BLOCKS + 2, ranks=None, **options):
    """Return a pipeline with a cut after every layer, and the uncut model, which has `layers`."""
    ranks = ranks or (dist.get_world_size() if dist.is_initialized() else 1)
    options.setdefault("schedule", one_layer_each(layers + max(2, ranks) - 1, ranks))
    uncut = copy.deepcopy(model)
    return Pipeline(model, x, spread_output=True, **options), uncut


def assert_like_uncut(pipeline, uncut, read=lambda weight: weight.grad, **limits):
    """Compare something of each parameter, and of each slice with its rows of the whole."""
    for name, weight in pipeline.named_parameters():
        wanted = read(uncut.get_parameter(re.sub(r"slice_\d+\.", "", name)))
        if "slice_" in name and wanted is not None:
            wanted = wanted[pipeline.get_submodule(name.rpartition(".")[0]).rows]
        torch.testing.assert_close(
            whole(read(weight)),
            wanted,
            check_device=False,
            msg=lambda text, name=name: f"{name}: {text}",
            **limits,
        )


def assert_step(pipeline, uncut, loss, want, **limits):
    want.backward()
    torch.testing.assert_close(loss.cpu(), want.detach(), **limits)
    assert_like_uncut(pipeline, uncut, **limits)
