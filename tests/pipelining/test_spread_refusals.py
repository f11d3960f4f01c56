"""What `spread_output=True` cannot do exactly, it refuses by name."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import each
from support.language_models import VOCABULARY, language_model, tokens
from support.ranks import on_ranks
from support.spread import assert_step, collated, spread
from support.twins import SharedFolder, cross_entropy
from torch import nn

from stagegrad.pipelining import Pipeline

X, Y, _ = tokens(0)


def chain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))


def build(model, loss_fn=cross_entropy):
    return spread(model, X, 2, target=Y, loss_fn=loss_fn)[0]


def scaled_through_a_view(logits, y):
    logits[:, 1:].mul_(2)
    return cross_entropy(logits, y)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


READERS = {
    "Function Reversed": lambda z, y: cross_entropy(Reversed.apply(z), y),
    "square": lambda z, y: cross_entropy(z, y) + (z.square().mean() if torch.is_tensor(z) else 0),
    "argmax": lambda z, y: (cross_entropy(z, y), {"hits": (z.detach().argmax(-1) == y).sum()}),
    "logsumexp": lambda z, y: cross_entropy(z, y) + torch.logsumexp(z, -1).mean(),
    "cat": lambda z, y: cross_entropy(torch.cat([z, z]), y.repeat(2, 1)),
    "add": lambda z, y: cross_entropy(torch.ones(VOCABULARY) + z, y),
    "getitem": lambda z, y: cross_entropy(z[..., :-1], y // 2),
    "view": lambda z, y: F.cross_entropy(z.view(-1, VOCABULARY // 2)[::2], y.flatten() // 2),
    "half": lambda z, y: cross_entropy(z.half(), y),
    "mul": scaled_through_a_view,
    "nll_loss": lambda z, y: F.nll_loss(z.mT, y),
    "cross_entropy": lambda z, y: F.cross_entropy(z, y[:, :1].expand(-1, VOCABULARY) % 6),
    "a second cross-entropy": lambda z, y: cross_entropy(z, y) + cross_entropy(z, y // 2),
    "not int64 labels,": lambda z, y: F.cross_entropy(z.mT, torch.rand(z.mT.shape)),
    "weights and label smoothing": lambda z, y: F.cross_entropy(
        z.mT, y, torch.ones(VOCABULARY), label_smoothing=0.1
    ),
}


@each("reader", READERS)
def test_another_reader_of_the_logits(reader):
    with pytest.raises(ValueError, match=f"{reader} reads the logits of 1.*leave spread_output"):
        build(chain(), READERS[reader])


def test_an_output_layer_that_is_more_than_a_linear_one():
    nn.utils.parametrizations.weight_norm((model := chain())[1])
    with pytest.raises(ValueError, match=r"ParametrizedLinear, and not a plain nn\.Linear"):
        build(model)
    with pytest.raises(ValueError, match=r"has no nn\.Linear"):
        build(chain()[:1])
    with pytest.raises(ValueError, match=r"1\.weight is read outside its layer"):
        model = chain()
        build(model, lambda z, y: cross_entropy(z, y) + model[1].weight.square().sum())


def test_hooks_on_the_output_layer():
    pipeline = build(model := chain())
    for register in model[1].register_forward_hook, model[1].weight.register_hook:
        with register(lambda *_: None):
            for call in lambda: build(model), lambda: pipeline.step(X, Y):
                with pytest.raises(ValueError, match="has a hook"):
                    call()

    def hooked(stage):
        for module in stage.children():
            module.register_forward_hook(lambda *_: None)
        return stage

    with pytest.raises(ValueError, match=r"wrap has put hooks on 1.*Wrap each slice"):
        spread(chain(), X, 2, target=Y, loss_fn=cross_entropy, wrap=hooked)


def test_lora_is_taken_beside_the_output_layer_and_refused_on_it():
    peft = pytest.importorskip("peft")

    def adapted(*names):
        config = peft.LoraConfig(target_modules=names, init_lora_weights=False)
        return peft.get_peft_model(language_model("llama"), config)

    pipeline, uncut = spread(adapted("q_proj"), batch := collated(0))
    assert_step(pipeline, uncut, pipeline.step(batch), uncut(**batch).loss)
    with pytest.raises(ValueError, match=r"lm_head is a peft.*Keep adapters"):
        spread(adapted("q_proj", "lm_head"), batch)


@each("label", [VOCABULARY, -1])
def test_a_label_out_of_range(label):
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        build(chain()).step(X, Y.masked_fill(Y[0, 0] == Y, label))


def test_an_optimizer_of_the_uncut_model():
    pipeline = build(model := chain())
    pipeline.step(X, Y)
    torch.optim.SGD(model.parameters()).zero_grad()
    with pytest.raises(RuntimeError, match=r"give the optimizer pipeline\.parameters"):
        pipeline.step(X, Y)


@on_ranks(2)
def test_refusals_on_two_ranks():
    with pytest.raises(ValueError, match="disagree on the spread_output"):
        options = {"microbatches": 2, "spread_output": dist.get_rank() == 0}
        Pipeline(chain(), X, target=Y, loss_fn=cross_entropy, **options)
    pipeline = build(model := chain())
    pipeline.step(X, Y)
    optimizer = torch.optim.SGD(pipeline.parameters())
    for weight in pipeline.parameters():  # as a factored optimizer of another name keeps
        optimizer.state[weight]["columns"] = torch.ones(weight.shape[1:])
    with SharedFolder() as folder, pytest.raises(ValueError, match="an elementwise optimizer"):
        pipeline.save_checkpoint(folder, optimizer)
    nn.init.zeros_(model[1].weight)
    with pytest.raises(RuntimeError, match=r"1\.weight has been changed.*load_state_dict"):
        pipeline.step(X, Y)
