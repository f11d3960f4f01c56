"""Small language models in pipelines, for the tests of loading and saving."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from stagegrad.pipelining import Pipeline
from support.language_models import BLOCKS, language_model, tokens
from support.orders import one_layer_each
from support.ranks import grid, whole
from support.twins import cross_entropy

LAYERS = BLOCKS + 2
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
