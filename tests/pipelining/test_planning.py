"""The schedules that Pipeline chooses for given costs, and the bound on their memory."""

import random

import torch.distributed as dist
import torch.nn.functional as F
from support.orders import random_schedule
from support.peaks import Peak
from support.ranks import batch, mlp, on_ranks
from support.replicas import Checkpointed
from torch import nn

from stagegrad.pipelining import Pipeline
from stagegrad.pipelining._planning.fitting import Room, fit_within
from stagegrad.pipelining._planning.footprint import footprints
from stagegrad.pipelining._planning.link import Link
from stagegrad.schedules import Cost, measure, simulate

COSTS = [Cost(1, 1, 1, 100, 80, sent=10, transient=30)] * 8
LINK = Link(0.01, 0.01, 1000.0)


def test_without_a_limit_the_memory_does_not_grow_with_the_microbatches():
    few, many = (fit_within(COSTS, 2, count, LINK, Room(None), 0) for count in (8, 64))
    assert max(many.memory) < 1.2 * max(few.memory)


def test_the_messages_and_the_batch_count_against_each_rank_s_limit():
    room = Room([700, 1100], reserved=100)
    first, second = footprints(fit_within(COSTS, 2, 8, LINK, room, 0))
    assert first <= 600 < second <= 1000


def test_a_large_tied_weight_brings_the_two_ends_to_one_rank():
    slow = LINK._replace(latency=3.0)
    ends = [fit_within(COSTS, 2, 2, slow, Room(None), tied).placement for tied in (0, 10**5)]
    assert [placement[0] == placement[-1] for placement in ends] == [False, True]


@on_ranks(2)
def test_no_order_allocates_more_than_its_footprint():
    kinds = [mlp, Checkpointed, lambda: nn.ReLU(inplace=True), nn.Identity]
    model = nn.Sequential(mlp(), *(random.Random(i).choice(kinds)() for i in range(6)), mlp())
    x, y = batch(0, rows=4, lengths=(512,))
    costs = [measure(model, x[:1], target=y[:1], loss_fn=F.mse_loss, progress=False)]
    dist.broadcast_object_list(costs)
    for seed in range(8):
        order = random_schedule(seed, 2, len(model), 4)
        plan = simulate(costs[0], 2, 4, order.actions, stages=order.stages)
        pipeline = Pipeline(model, x, target=y, loss_fn=F.mse_loss, schedule=plan)
        pipeline.step(x, target=y)
        with Peak() as peak:
            pipeline.step(x, target=y)
        assert peak.bytes <= footprints(plan)[dist.get_rank()], seed
