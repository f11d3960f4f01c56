"""`spread_output=True` trains as the uncut model does."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import each
from support.language_models import BLOCKS, VOCABULARY, language_model, tokens
from support.orders import one_layer_each
from support.ranks import grid, on_ranks
from support.replicas import ddp
from support.spread import assert_like_uncut, assert_step, collated, spread
from support.training import adam
from support.twins import SharedFolder, cross_entropy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stagegrad.pipelining import Pipeline
from stagegrad.schedules import Schedule

MODELS = {
    "llama": {"vocab_size": VOCABULARY + 5},
    "gpt2": {},  # tied
    "gemma2": {"final_logit_softcapping": 0.1},
    "phi": {},  # a bias
}


def assert_trains(kind):
    pipeline, uncut = spread(language_model(kind, **MODELS[kind]), collated(0))
    optimizers = adam(pipeline), adam(uncut)
    for step in range(3):
        batch = collated(step)
        assert_step(pipeline, uncut, pipeline.step(batch), uncut(**batch).loss)
        want = nn.utils.clip_grad_norm_(uncut.parameters(), 0.5)
        torch.testing.assert_close(pipeline.clip_grad_norm_(0.5), want)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_like_uncut(pipeline, uncut, torch.detach)
    output = uncut(**batch)
    torch.testing.assert_close(pipeline.evaluate(batch), output.loss.detach())
    torch.testing.assert_close(pipeline.predict(batch), output.logits.detach())


def test_training_on_one_rank():
    assert_trains("gemma2")


@each("kind", ["llama", "gemma2", "phi"])
@on_ranks(2)
def test_training_on_two_ranks(kind):
    assert_trains(kind)


@on_ranks(3)
def test_training_on_three_ranks():
    assert_trains("gpt2")


@on_ranks(2)
def test_an_auxiliary_loss_passes_the_slices():
    x = tokens(0)[0]
    model = language_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    pipeline, uncut = spread(model, batch := {"input_ids": x, "labels": x})
    want = sum(uncut(input_ids=half, labels=half).loss for half in x.chunk(2)) / 2
    assert_step(pipeline, uncut, pipeline.step(batch), want)


@on_ranks(2)
def test_tied_gradients_add_up_over_steps_and_copies_stay_equal():
    pipeline, uncut = spread(language_model("gpt2"), collated(0))
    for step in range(2):
        batch = collated(step) | {"num_items_in_batch": 50}
        assert_step(pipeline, uncut, pipeline.step(batch), uncut(**batch).loss)
    with torch.no_grad():
        for name, weight in pipeline.named_parameters():
            weight.mul_(0.5 if "slice_" in name else 1)
    torch.testing.assert_close(pipeline.evaluate(batch), uncut(**batch).loss.detach())


def chain():
    torch.manual_seed(0)
    layers = nn.Embedding(VOCABULARY, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, VOCABULARY + 1)
    return nn.Sequential(*layers)


def soft_capped(logits, y):
    logits = logits.double() * 3
    logits /= 0.7
    return cross_entropy(2 * torch.tanh(logits), y).float()


def with_metrics(logits, y):
    loss = cross_entropy(logits, y)
    return loss, {"twice": 2 * loss}


WEIGHTS = torch.linspace(0.1, 2, VOCABULARY + 1)
LOSSES = {
    "shifted": lambda z, y: F.cross_entropy(z[:, :-1].transpose(1, 2), y[:, 1:]),
    "picked": lambda z, y: F.cross_entropy(z[y > 9], y[y > 9]),
    "ignoring": lambda z, y: F.cross_entropy(z.permute(0, 2, 1), y.clamp(0, 9), ignore_index=0),
    "smoothed": lambda z, y: F.cross_entropy(z.mT, y, label_smoothing=0.2),
    "weighted": lambda z, y: nn.CrossEntropyLoss(WEIGHTS)(z.view(-1, z.size(-1)), y.view(-1)),
    "two steps": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "by token": lambda z, y: F.cross_entropy(z.mT, y, reduction="none").square().mean(),
    "soft-capped": soft_capped,
}


def labelled(seed):
    x, y, _ = tokens(seed)
    y[0, 1:] = -100
    return x, y


@on_ranks(2)
def test_the_forms_of_a_cross_entropy():
    x, y = labelled(0)
    for loss_fn in LOSSES.values():
        pipeline, uncut = spread(chain(), x, 4, target=y, loss_fn=loss_fn)
        assert_step(pipeline, uncut, pipeline.step(x, y), loss_fn(uncut(x), y))
    torch.testing.assert_close(pipeline.predict(x), uncut(x).detach())


@on_ranks(2)
def test_a_sum_metrics_and_a_microbatch_without_labels():
    x, y = labelled(0)

    def summed(logits, y):
        return F.cross_entropy(logits.mT, y, reduction="sum")

    pipeline, uncut = spread(chain(), x, 4, target=y, loss_fn=summed)
    assert_step(pipeline, uncut, pipeline.step(x, y), summed(uncut(x), y) / 2)
    pipeline, uncut = spread(chain(), x, 4, target=y, loss_fn=with_metrics)
    y[:2] = -100
    assert_step(pipeline, uncut, loss := pipeline.step(x, y), cross_entropy(uncut(x), y))
    torch.testing.assert_close(pipeline.metrics["twice"], 2 * loss)


class TwoHeads(nn.Module):
    """Takes another cross-entropy, of other labels, before that of its output layer."""

    def __init__(self):
        super().__init__()
        self.head, self.table = nn.Linear(8, VOCABULARY), nn.Embedding(VOCABULARY, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.other = nn.Linear(8, 3)
        with torch.no_grad():
            self.head.bias[VOCABULARY // 2 :] = -torch.inf

    def forward(self, x, y):
        hidden = self.table(x)
        for block in self.blocks:
            hidden = block(hidden)
        other = cross_entropy(self.other(hidden), x % 3)
        return other + cross_entropy(self.head(hidden), torch.where(y < 0, y, y // 2))


@on_ranks(2)
def test_a_model_of_one_s_own_in_float64():
    x, y = labelled(0)
    pipeline, uncut = spread(TwoHeads(), (x, y), 4)
    assert_step(pipeline, uncut, pipeline.step((x, y)), uncut(x, y))
    loss_fn = LOSSES["shifted"]
    pipeline, uncut = spread(chain().double(), x, 4, target=y, loss_fn=loss_fn)
    assert_step(pipeline, uncut, pipeline.step(x, y), loss_fn(uncut(x), y), rtol=0, atol=1e-14)


@on_ranks(2)
def test_autocast_a_scaler_and_a_head_that_is_frozen_later():
    model, (x, y) = chain(), labelled(0)
    with torch.autocast("cpu", torch.bfloat16):
        pipeline, uncut = spread(model, x, 4, target=y, loss_fn=cross_entropy)
        loss, want = pipeline.step(x, y), cross_entropy(uncut(x), y)
    torch.testing.assert_close(loss, want.detach())
    assert_step(pipeline, uncut, loss, want, rtol=0.02, atol=1e-3)  # bfloat16's rounding
    for one in model, uncut:
        one[-1].requires_grad_(False)
    for one in pipeline, uncut:
        one.zero_grad()
    assert_step(pipeline, uncut, pipeline.step(x, y), cross_entropy(uncut(x), y))

    scaler = torch.amp.GradScaler("cpu", 2.0**127)

    def scaled(logits, y):
        return scaler.scale(1e6 * cross_entropy(logits, y))

    pipeline, uncut = spread(chain(), x, 4, target=y, loss_fn=scaled)
    optimizer = adam(pipeline)
    pipeline.step(x, y)
    scaler.step(optimizer)
    assert_like_uncut(pipeline, uncut, torch.detach, rtol=0, atol=0)


class Guessing(TwoHeads):
    """Its labels and its mask come of its weights, so they are sent and not made again."""

    def forward(self, x):
        hidden = self.blocks[1](self.blocks[0](first := self.table(x)))
        is_kept, labels = first[..., 0] > 0, first.argmax(-1)
        return F.cross_entropy(self.head(hidden)[is_kept], labels[is_kept], reduction="sum")


def test_labels_that_the_model_makes():
    x = tokens(0)[0]
    pipeline, uncut = spread(Guessing(), x, 4)
    assert_step(pipeline, uncut, pipeline.step(x), uncut(x) / 2)


def test_members_after_the_output_layer_and_the_same_dropout():
    x, y = labelled(0)
    model, options = chain().append(nn.Tanh()), {"target": y, "loss_fn": cross_entropy}
    pipeline, uncut = spread(model, x, 4, **options)
    assert_step(pipeline, uncut, pipeline.step(x, y), cross_entropy(uncut(x), y))
    torch.testing.assert_close(pipeline.predict(x), uncut(x).detach())

    pipeline, uncut = spread(chain().insert(1, nn.Dropout()), x, 5, **options)
    losses = []
    for one in pipeline, Pipeline(uncut, x, schedule=one_layer_each(5, 1), **options):
        torch.manual_seed(0)
        losses.append(one.step(x, y))
    torch.testing.assert_close(*losses)


class Largest(TorchDispatchMode):
    """The bytes of the largest tensor that an operator has returned."""

    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = (one for one in tree_leaves(result) if type(one) is torch.Tensor)
        self.bytes = max([self.bytes, *(one.untyped_storage().nbytes() for one in made)])
        return result


def test_nothing_is_as_large_as_the_logits():
    x = torch.randint(2048, (2, 128))
    model = nn.Sequential(nn.Embedding(2048, 8), nn.Linear(8, 2048)).bfloat16()
    with Largest() as largest:
        pipeline, _ = spread(model, x, 2, target=x, loss_fn=cross_entropy)
        pipeline.step(x, x)
    assert largest.bytes <= 128 * 2048 * 2  # a slice of twice the rows, which building tries
    with Largest() as largest:
        pipeline.step(x, x)
    assert largest.bytes == 128 * 1024 * 2


@on_ranks(2)
def test_a_fitted_schedule_is_saved_and_runs_again():
    x, y = labelled(0)
    options = {"target": y, "loss_fn": cross_entropy}
    pipeline, uncut = spread(chain(), x, schedule=None, microbatches=2, **options)
    assert_step(pipeline, uncut, pipeline.step(x, y), cross_entropy(uncut(x), y))
    assert all(cost.weight_pass > 0 for cost in pipeline.schedule.problem.layers[-2:])
    with SharedFolder() as folder:
        pipeline.schedule.save(path := f"{folder}/{dist.get_rank()}.json")
        schedule = Schedule.load(path)
    pipeline, uncut = spread(chain(), x, schedule=schedule, **options)
    assert_step(pipeline, uncut, pipeline.step(x, y), cross_entropy(uncut(x), y))
    with pytest.raises(ValueError, match="spread_output=True adds 1"):
        Pipeline(chain(), x, schedule=schedule, **options)


def fsdp(module, **options):
    return fully_shard(module, mesh=grid(2)["dp"], **options)


@each("wrap, tied", [(ddp, True), (fsdp, True), (fsdp, False)])
@on_ranks(4)
def test_replicas_train_and_resume(wrap, tied):
    model = nn.Sequential(nn.Embedding(VOCABULARY + 1, 8), nn.Linear(8, VOCABULARY + 1))
    if tied:
        model[1].weight = model[0].weight
    x, y = labelled(0)
    options = {"target": y, "loss_fn": cross_entropy, "group": grid(2).get_group("pp")}
    pipeline, uncut = spread(model, x, 2, ranks=2, wrap=wrap, **options)
    optimizers = adam(pipeline), adam(uncut)
    for step in range(2):
        batches = labelled(2 * step), labelled(2 * step + 1)
        pipeline.step(*batches[grid(2)["dp"].get_local_rank()])
        sum(cross_entropy(uncut(x), y) / 2 for x, y in batches).backward()
        assert_like_uncut(pipeline, uncut)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step == 0:
            with SharedFolder() as folder:
                pipeline.save_checkpoint(folder, optimizers[0])
                for weight in pipeline.parameters():
                    weight.detach().zero_()
                pipeline.load_checkpoint(folder, optimizers[0])
    assert_like_uncut(pipeline, uncut, torch.detach)
    if state := pipeline.full_state_dict():
        torch.testing.assert_close(state, uncut.state_dict())


@on_ranks(2)
def test_mixed_precision_does_not_round_what_the_slices_pass_on():
    x, y = labelled(0)
    policy = MixedPrecisionPolicy(torch.bfloat16)
    schedule, group = one_layer_each(5, 1), grid(1).get_group("pp")
    options = {"target": y, "loss_fn": cross_entropy, "schedule": schedule, "group": group}
    pipeline, uncut = spread(
        chain(), x, wrap=lambda one: fully_shard(one, mp_policy=policy), **options
    )
    torch.testing.assert_close(pipeline.step(x, y), cross_entropy(uncut.bfloat16()(x), y).detach())


def test_a_compiled_stage():
    def compiled(module):
        return torch.compile(module, backend="eager")

    model, batch = language_model("llama", num_hidden_layers=1), collated(0)
    pipeline, uncut = spread(model, batch, BLOCKS, wrap=compiled)
    assert_step(pipeline, uncut, pipeline.step(batch), uncut(**batch).loss)
