"""The schedules that Pipeline chooses for given costs, and the bound on their memory."""

import dataclasses
import random
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import each
from support.orders import one_layer_each, random_schedule
from support.peaks import Peak
from support.ranks import batch, mlp, on_ranks
from support.replicas import Checkpointed
from torch import nn

from stagegrad.pipelining import Pipeline
from stagegrad.pipelining._planning import planner
from stagegrad.pipelining._planning.fitting import Limits, checked, fit_within, refit
from stagegrad.pipelining._planning.link import Link
from stagegrad.schedules import Cost, fit, measure, simulate

COSTS = [Cost(1, 1, 1, 100, 80, sent=10, transient=30)] * 8
LINK = Link(0.01, 0.01, 1000.0)


def random_costs(seed, times=0):
    """Return layers whose sizes go by `seed`, and whose times by `times` too."""
    draw, clock = random.Random(seed), random.Random(seed + 1000 * times)
    names = "held_after_forward", "held_after_input", "sent", "transient"
    return [
        Cost(*(clock.random() for _ in "FBW"), **{name: draw.randint(1, 99) for name in names})
        for _ in range(7)
    ]


def named_in(refusal, limits):
    """Return the limits with those that a refusal names."""
    assert "does not fit" in str(refusal.value)
    named = re.findall(r"(\w+)=(\d+)", str(refusal.value))
    return limits._replace(**{name: [int(size)] * 2 for name, size in named})


def assert_within(schedule, limits):
    for rank, peak in enumerate(schedule.memory):
        own = [s for s, on in zip(schedule.stages, schedule.placement, strict=True) if on == rank]
        resident = sum(limits.resident[layer] for stage in own for layer in stage)
        assert not limits.memory or peak + limits.reserved <= limits.memory[rank]
        total = peak + limits.reserved + resident
        assert not limits.device_memory or total <= limits.device_memory[rank]


def test_without_a_limit_the_memory_does_not_grow_with_the_microbatches():
    few, many = (fit_within(COSTS, 2, count, LINK, Limits(), 0) for count in (8, 32))
    assert max(many.memory) < 1.3 * max(few.memory)


@each("device_memory", [None, [10**9] * 2])
def test_checkpointed_layers_do_not_hoard(device_memory):
    costs = [Cost(7, 14, 6, 32, 544)] * 8
    schedule = fit_within(costs, 2, 24, Link(0.5), Limits(None, device_memory, 0, [1] * 8), 0)
    assert max(schedule.memory) <= 2 * max(simulate(costs, 2, 24, "1F1B").memory)


def test_more_memory_is_taken_where_it_pays():
    schedule = fit_within(COSTS[:2], 2, 8, Link(latency=20.0), Limits(), 0)
    assert schedule.time <= 1.02 * fit(COSTS[:2], 2, 8, 20.0).time


def test_the_messages_and_the_batch_count_against_each_rank_s_limit():
    first, second = fit_within(COSTS, 2, 8, LINK, Limits([700, 1100], reserved=100), 0).memory
    assert first <= 600 < second <= 1000


def test_the_cut_counts_the_weights():
    costs, resident = [Cost(1, 1, 1, 1, 1)] * 3 + [Cost(3, 3, 3, 1, 1)], [100, 100, 100, 0]
    limits = Limits(None, [250, 250], 0, resident)
    assert_within(fit_within(costs, 2, 4, LINK, limits, 0), limits)


@each("seed", range(12))
def test_the_limits_that_a_refusal_names_fit_at_any_times(seed):
    given = [([1, 1], None), (None, [1, 9]), ([1, 1], [1, 1]), ([10**6] * 2, [1, 1])][seed % 4]
    limits = Limits(*given, 17, random.Random(seed).choices(range(300), k=7))
    with pytest.raises(ValueError) as refusal:
        fit_within(random_costs(seed), 2, 3, LINK, limits, 0)
    limits = named_in(refusal, limits)
    assert_within(fit_within(random_costs(seed, times=1), 2, 3, LINK, limits, 0), limits)


@each("seed", range(12))
def test_refitting_keeps_any_cut_and_placement(seed):
    given, costs = random_schedule(seed, 2, 7, 4), random_costs(seed)
    same = refit(given, costs, LINK, Limits())
    assert (same.actions, same.problem.layers) == (given.actions, tuple(costs))
    limits = Limits([1, 1], None, 5, [0] * 7)
    with pytest.raises(ValueError) as refusal:
        refit(given, costs, LINK, limits)
    limits = named_in(refusal, limits)
    other = refit(given, random_costs(seed, times=1), LINK, limits)
    assert (other.stages, other.placement) == (given.stages, given.placement)
    assert_within(other, limits)


def test_a_given_schedule_is_checked_on_the_new_costs():
    limits = Limits([900, 900], [2000, 2000], 0, [200] * 8)
    given = fit(COSTS, 2, 4, memory=900)
    assert checked(given, COSTS, limits) is given
    larger = [dataclasses.replace(cost, held_after_forward=400) for cost in COSTS]
    with pytest.raises(ValueError, match=r" memory=.* and device_memory=") as refusal:
        checked(given, larger, limits)
    assert checked(given, larger, named_in(refusal, limits)) is given


def test_a_large_tied_weight_brings_the_two_ends_to_one_rank():
    slow = LINK._replace(latency=3.0)
    ends = [fit_within(COSTS, 2, 2, slow, Limits(), tied).placement for tied in (0, 10**5)]
    assert [placement[0] == placement[-1] for placement in ends] == [False, True]


@on_ranks(2)
def test_no_order_allocates_more_than_it_is_priced_at():
    kinds = [mlp, Checkpointed, lambda: nn.ReLU(inplace=True), nn.Identity, nn.GELU]
    model = nn.Sequential(mlp(), *(random.Random(i).choice(kinds)() for i in range(6)), mlp())
    x, y = batch(0, rows=4, lengths=(512,))
    costs = [measure(model, x[:1], target=y[:1], loss_fn=F.mse_loss, progress=False)]
    dist.broadcast_object_list(costs)
    orders = [random_schedule(seed, 2, len(model), 4) for seed in range(5)]
    for seed, order in enumerate([*orders, one_layer_each(len(model), 2, 4)]):
        plan = simulate(costs[0], 2, 4, order.actions, stages=order.stages)
        pipeline = Pipeline(model, x, target=y, loss_fn=F.mse_loss, schedule=plan)
        pipeline.step(x, target=y)
        with Peak() as peak:
            pipeline.step(x, target=y)
        assert peak.bytes <= plan.memory[dist.get_rank()], seed


@on_ranks(2)
def test_a_plan_that_would_gain_from_spreading_says_so():
    def printed(head, loss_fn):
        costs = [Cost(1, 1, 1, 0, 0)] * 3 + [Cost(head, head, head, 0, 0)]
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in costs))
        with mock.patch.object(planner, "measure_everywhere", return_value=costs):
            return str(Pipeline(model, x, target=y, loss_fn=loss_fn, microbatches=8).schedule)

    x, y = torch.ones(8, 4), torch.arange(8) % 4
    assert "spread_output=True" in printed(9, nn.CrossEntropyLoss())
    assert "spread_output" not in printed(9, lambda output, _: output.mean())
    assert "spread_output" not in printed(0, nn.CrossEntropyLoss())
