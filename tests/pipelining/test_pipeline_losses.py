"""A step's loss is the whole batch's, however its labels fall among the microbatches."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import each
from support.language_models import BLOCKS, language_model, tokens
from support.orders import one_layer_each
from support.ranks import grid, on_ranks
from support.twins import assert_trains_alike, cross_entropy
from torch import nn
from torch.distributed.fsdp import fully_shard

from stagegrad.pipelining import Microbatches, Pipeline

WORDS, PLAN = 7, one_layer_each(2, 1, 4)
CLASS_WEIGHTS = torch.arange(1.0, WORDS + 1)


def chain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(WORDS, 5), nn.Linear(5, WORDS))


def masked(seed, rows=8, length=6):
    """Answers of unequal length, and a microbatch without any."""
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randint(WORDS, (2, rows, length), generator=generator)
    y[torch.arange(length) < torch.randint(length - 1, (rows, 1), generator=generator)] = -100
    y[:2] = -100
    return x, y


def with_sizes_from_the_logits(logits, y):
    rows, length, words = logits.shape
    y = torch.where(torch.arange(length) < length - 1, y, -100)
    shifted = torch.cat([y[:, 1:], y.new_full((rows, 1), -100)], 1)
    return F.cross_entropy(logits.view(rows * length, words), shifted.view(rows * length))


def with_a_write_through_a_view(logits, y):
    y = y.clone()
    y[:, -2:].fill_(-100)
    y[y == 3] = -100
    return cross_entropy(logits, y)


def past_the_end(logits, y):
    """As in question answering, where the classes are the positions."""
    length = logits.size(1)
    return F.cross_entropy(
        logits[..., 0], (2 * y[:, -1].abs()).clamp(0, length), ignore_index=length
    )


LOSSES = {
    "plain": cross_entropy,
    "shifted": lambda z, y: cross_entropy(z[:, :-1], y[:, 1:]),
    "class weights": lambda z, y: nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1)(z.mT, y),
    "other index": lambda z, y: F.nll_loss(z.log_softmax(-1).mT, y.clamp(min=0), ignore_index=0),
    "selected": lambda z, y: F.cross_entropy(z[y > 1], y[y > 1]),
    "scaled": lambda z, y: cross_entropy(z, y) * torch.tensor(8.0),
    "sizes": with_sizes_from_the_logits,
    "written": with_a_write_through_a_view,
    "a label like a size": lambda z, y: cross_entropy(z[: len(z)], y.masked_fill(y == 2, -100)),
    "a float mask": lambda z, y: cross_entropy(z, (y - 200.0 * (y == 1)).clamp(min=-100).long()),
    "ignored past the end": past_the_end,
    "soft labels too": lambda z, y: cross_entropy(z, y) + F.cross_entropy(z.mT, z.mT.softmax(1)),
    "two means": lambda z, y: cross_entropy(z, y) + 0.3 * cross_entropy(z[:, :2], y[:, 2:4]),
}


@each("name", LOSSES)
def test_every_label_weighs_the_same(name):
    loss_fn, (x, y) = LOSSES[name], masked(0)
    pipeline = Pipeline(chain(), x, target=y, loss_fn=loss_fn, schedule=PLAN)
    for x, y in masked(0), masked(1, 7, 9), masked(2, 3, 5):
        uncut = chain()
        pipeline.zero_grad()
        assert_trains_alike(pipeline, uncut, pipeline.step(x, y), want := loss_fn(uncut(x), y))
        torch.testing.assert_close(pipeline.evaluate(x, y), want.detach())


class EarlyExits(nn.Module):
    """Each block has a loss, over labels of its own."""

    def __init__(self):
        super().__init__()
        self.table, self.head = chain()
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(3))

    def forward(self, x, y):
        hidden, loss = self.table(x), 0
        for word, block in enumerate(self.blocks):
            hidden = block(hidden).tanh()
            loss = loss + F.cross_entropy(self.head(hidden).mT, x, ignore_index=word)
        return loss + cross_entropy(self.head(hidden), y)


@on_ranks(2)
def test_means_on_earlier_stages_weigh_by_their_own_labels():
    pipeline = Pipeline(EarlyExits(), masked(0), schedule=one_layer_each(5, 2, 4))
    for batch in masked(0), masked(1, 7, 9):
        uncut = EarlyExits()
        pipeline.zero_grad()
        assert_trains_alike(pipeline, uncut, pipeline.step(batch), want := uncut(*batch))
        torch.testing.assert_close(pipeline.evaluate(batch), want.detach())


@each("kind", ["sum", "mean times count"])
def test_a_loss_that_weighs_itself_is_left_alone(kind):
    def weighed(logits, y):
        if kind == "sum":
            return 4 * F.cross_entropy(logits.mT, y, reduction="sum") / total
        count = int((y != -100).sum())
        return 4 * cross_entropy(logits, y) * count / total if count else logits.sum() * 0

    total, (x, y) = 1, masked(0)
    pipeline = Pipeline(chain(), x.flip(0), target=y.flip(0), loss_fn=weighed, schedule=PLAN)
    for x, y in masked(1), masked(2, rows=3):
        total, uncut = (y != -100).sum(), chain()
        pipeline.zero_grad()
        assert_trains_alike(pipeline, uncut, pipeline.step(x, y), cross_entropy(uncut(x), y))
    with pytest.raises(ValueError, match="divide it twice"):
        pipeline.step(x, y, num_items_in_batch=3)


def test_a_mean_of_each_row_s_mean_weighs_by_rows():
    def by_row(logits, y):
        return torch.stack(list(map(F.cross_entropy, logits, y))).mean()

    (x, y), uncut = (one[2:] for one in masked(0, 9)), chain()
    pipeline = Pipeline(chain(), x, target=y, loss_fn=by_row, schedule=PLAN)
    assert_trains_alike(pipeline, uncut, pipeline.step(x, y), by_row(uncut(x), y))


def test_count_gives_the_weight_of_a_mean_that_is_taken_by_hand():
    def by_hand(logits, y):
        return F.cross_entropy(logits.mT, y, reduction="none").sum() / (y >= 0).sum()

    (x, y), uncut = masked(0), chain()
    options = {"loss_fn": by_hand, "count": lambda _, y: (y >= 0).sum(), "schedule": PLAN}
    pipeline = Pipeline(chain(), x, target=y, **options)
    assert_trains_alike(pipeline, uncut, pipeline.step(x, y), cross_entropy(uncut(x), y))


def test_labels_that_depend_on_the_model_are_refused():
    def confident(logits, y):
        return cross_entropy(logits, torch.where(logits[..., 0] > 0, y, -100))

    x, y = masked(0)[0], masked(1)[0]
    pipeline = Pipeline(chain(), x, target=y, loss_fn=confident, schedule=PLAN)
    with pytest.raises(RuntimeError, match="count="):
        pipeline.step(x.flip(1), y)


def test_a_batch_without_labels_adds_nothing():
    x, y = masked(0)
    pipeline = Pipeline(chain(), x, target=y, loss_fn=cross_entropy, schedule=PLAN)
    assert pipeline.step(x, torch.full_like(y, -100)) == 0
    assert [weight.grad for weight in pipeline.parameters()] == [None] * 3


def collated(seed, rows=8):
    x, _, mask = tokens(seed, rows=rows)
    labels = x.masked_fill(mask == 0, -100)
    labels[:3, :-2] = labels[4:6] = -100
    return {"input_ids": x, "attention_mask": mask, "labels": labels}


@on_ranks(2)
def test_the_model_s_own_loss_in_one_step_in_two_and_on_unpadded_rows():
    model, batch = language_model("llama"), collated(0)
    uncut = copy.deepcopy(model)
    example = batch | {"num_items_in_batch": torch.tensor(9)}  # as a trainer would give it
    pipeline = Pipeline(model, example, schedule=one_layer_each(BLOCKS + 2, 2, 4))
    assert_trains_alike(pipeline, uncut, pipeline.step(batch), uncut(**batch).loss)

    count = (batch["labels"][:, 1:] != -100).sum()
    halves = [{name: value.chunk(2)[n] for name, value in batch.items()} for n in range(2)]
    loss = sum(pipeline.step(half, num_items_in_batch=count) for half in halves)
    assert_trains_alike(pipeline, uncut, loss, uncut(**batch).loss)

    rows = [batch["input_ids"][n : n + 1, :length] for n, length in enumerate((6, 3, 5))]
    loss = pipeline.step(Microbatches({"input_ids": row, "labels": row} for row in rows))
    total = sum(uncut(row, labels=row).loss * (row.numel() - 1) for row in rows)
    assert_trains_alike(pipeline, uncut, loss, total / 11)
    with pytest.raises((ValueError, RuntimeError), match="Give the model its labels"):
        pipeline.evaluate(batch["input_ids"])


@on_ranks(4)
def test_sharded_replicas_with_other_numbers_of_rows_and_labels_make_one_batch():
    mesh, batches, uncut = grid(2), [masked(0), masked(1, rows=3)], chain()
    options = {
        "group": mesh.get_group("pp"),
        "wrap": lambda part: fully_shard(part, mesh=mesh["dp"]),
    }
    (x, y), plan = batches[0], one_layer_each(2, 2, 4)
    pipeline = Pipeline(chain(), x, target=y, loss_fn=cross_entropy, schedule=plan, **options)
    x, y = map(torch.cat, zip(*batches, strict=True))
    own = batches[mesh.get_local_rank("dp")]
    loss = pipeline.step(*own, num_items_in_batch=(y != -100).sum() / 2)
    torch.distributed.all_reduce(loss, group=mesh.get_group("dp"))
    assert_trains_alike(pipeline, uncut, loss / 2, cross_entropy(uncut(x), y))


@on_ranks(2)
def test_metrics_and_predictions_reach_every_rank():
    def scored(logits, y):
        hits = (logits.argmax(-1) == y).sum() / (y != -100).sum()
        return cross_entropy(logits, y), {"hits": hits} | ({"one": 1} if y.shape[1] > 6 else {})

    (x, y), uncut = masked(0), chain()
    pipeline = Pipeline(chain(), x, target=y, loss_fn=scored, schedule=one_layer_each(2, 2, 4))
    for x, y in masked(0), masked(1), masked(2, 7, 9):
        pipeline.step(x, y)
        want = {name: float(value) for name, value in scored(uncut(x), y)[1].items()}
        assert {name: float(value) for name, value in pipeline.metrics.items()} == pytest.approx(
            want
        )

    def both(logits, y):
        return {"first": logits[:, 0], "labels": (y.to(torch.int16), None)}

    logits = uncut(x).detach()
    torch.testing.assert_close(pipeline.predict(x), logits)
    torch.testing.assert_close(pipeline.predict(x, y, fn=both), both(logits, y))
    parts = pipeline.predict(Microbatches([x[:2], x[2:3, :4]]))
    assert isinstance(parts, Microbatches)
    torch.testing.assert_close(list(parts), [logits[:2], logits[2:3, :4]])


class Potential(nn.Linear):
    def energy(self, x):
        return super().forward(x).tanh().sum()

    def forward(self, x):
        return x - torch.autograd.grad(self.energy(x), x, create_graph=True)[0]


class FunctionalPotential(Potential):
    def forward(self, x):
        return x - torch.func.grad(self.energy)(x)


class Halving(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        output.retain_grad()
        output.register_hook(lambda gradient: gradient / 2)
        return output


@each("kind", [Potential, FunctionalPotential, Halving])
def test_a_layer_may_use_autograd_itself(kind):
    def model():
        return chain().insert(1, kind(5, 5))

    (x, y), uncut = masked(0), model()
    pipeline = Pipeline(model(), x, target=y, loss_fn=cross_entropy, schedule=one_layer_each(3, 1))
    assert_trains_alike(pipeline, uncut, pipeline.step(x, y), cross_entropy(uncut(x), y))
