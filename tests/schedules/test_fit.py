"""fit gives valid schedules that keep to the memory, and fast ones."""

import contextlib
import hashlib
import itertools
import math
import random
import threading

import numpy as np
import pytest
from schedule_judge import cuts, optimum, parsed, placements, random_problem, replay, total
from support import each
from support.orders import least_memory

from stagegrad.schedules import Cost, fit, simulate
from stagegrad.schedules._search.cuts import Cutter
from stagegrad.schedules.planner import Budget, Layout, shortfall
from stagegrad.schedules.problem import Problem

NAMES = [
    "GPipe",
    "1F1B",
    "LoopedBFS",
    "Interleaved1F1B",
    "InterleavedZeroBubble",
    "ZBVZeroBubble",
    "DualPipeV",
]
LAYER = Cost(1.0, 1.0, 1.0, 10, 5)


def named_schedules(layers, ranks, microbatches, **settings):
    for name in NAMES:
        for stages in range(ranks, min(len(layers), 8 * ranks) + 1, ranks):
            edges = [index * len(layers) // stages for index in range(stages + 1)]
            for cut in stages, [range(*pair) for pair in itertools.pairwise(edges)]:
                with contextlib.suppress(ValueError):
                    yield simulate(layers, ranks, microbatches, name, stages=cut, **settings)


@each("seed", range(120))
def test_random_problem_replays_as_stated_and_beats_torch(seed):
    *problem, settings = random_problem(seed)
    layers, ranks, _ = problem
    least, draw = least_memory(*problem, **settings), random.Random(seed)
    limits = [least + draw.randint(0, 2 * least) for _ in range(ranks)]
    limits = [[math.inf] * ranks, [least] * ranks, limits[:1] * ranks, limits][seed // 2 % 4]
    schedule = fit(*problem, memory=limits, **settings)

    time, peaks = replay(layers, schedule, **settings)
    assert schedule.time == pytest.approx(time, rel=1e-12)
    assert schedule.memory == peaks
    assert all(peak <= limit for peak, limit in zip(peaks, limits, strict=True))
    assert schedule.bound <= schedule.time
    assert list(schedule.placement) in list(placements(ranks, len(layers)))
    for named in named_schedules(*problem, **settings):
        if all(peak <= limit for peak, limit in zip(named.memory, limits, strict=True)):
            assert schedule.time <= named.time * (1 + 1e-12)


@each("seed", range(16))
def test_tiny_problem_gets_the_optimum(seed):
    draw = random.Random(seed)
    ranks, count, microbatches = draw.choice([(2, 2, 4), (2, 3, 3), (2, 4, 2), (3, 4, 3)])
    layers = [Cost(*(draw.randint(1, 6) for _ in range(5))) for _ in range(count)]
    memory = least_memory(layers, ranks, microbatches) + draw.randint(0, 14)
    settings = {"latency": draw.randint(0, 2), "overhead": draw.randint(0, 1)}
    times = [
        optimum(layers, stages, owners, microbatches, memory=memory, **settings)
        for owners in placements(ranks, count)
        for stages in cuts(count, len(owners))
    ]
    schedule = fit(layers, ranks, microbatches, memory=memory, **settings)
    assert schedule.time == min(time for time in times if time is not None)
    unlimited = optimum(layers, schedule.stages, schedule.placement, microbatches, **settings)
    assert schedule.bound <= unlimited


@each("seed", range(0, 60, 2))
def test_least_memory_is_the_least_of_any_cut(seed):
    layers, ranks, _, _ = random_problem(seed)
    layers = layers[:9]

    def need(stages, owners):
        held = [total(layers, stage, "held_after_forward") for stage in stages]
        return max(np.bincount(owners, held))

    least = min(
        need(stages, owners)
        for owners in placements(ranks, len(layers))
        for stages in cuts(len(layers), len(owners))
    )
    assert least_memory(layers, ranks, 2) == least


@each("seed", range(1, 60, 2))
def test_least_memory_of_a_line_is_the_least_of_any_cut(seed):
    layers, ranks, _, _ = random_problem(seed)
    problem = Problem.parse(layers[:8], ranks, 2, 0, 0, None, 1)
    budget, line = Budget([0] * ranks), tuple(range(ranks))
    given = [Layout(line, tuple(map(len, cut))) for cut in cuts(len(problem.layers), ranks)]
    assert shortfall(problem, budget, [Layout(line)]) == shortfall(problem, budget, given)


def test_memory_takes_a_size_with_a_unit():
    layers = [Cost(1, 1, 1, 512, 0)] * 4
    assert fit(layers, 2, 3, memory=["2KiB", "1.5 kB"]) == fit(layers, 2, 3, memory=[2048, 1500])


def test_a_slow_closing_hop_rules_the_loop_out():
    schedule = fit([LAYER] * 12, 3, 6, latency=[0, 0, 50])
    assert all(abs(a - b) <= 1 for a, b in itertools.pairwise(schedule.placement))


def test_limits_for_each_rank_report_what_would_do():
    with pytest.raises(ValueError, match=r"4 B more on each rank, memory=\[30, 10\]"):
        fit([LAYER] * 4, 2, 4, memory=[26, 6])
    assert fit([LAYER] * 4, 2, 4, memory=[30, 10]).stages == ((0, 1, 2), (3,))


def test_stages_take_their_microbatches_in_order():
    """torch's runtime finds a loss by its position, and gradients are summed in this order."""
    schedule = fit([Cost(1, 2, 1, 1, 6)] * 9, 3, 6, 0.2, 0.1, memory=22)
    passes = [action for row in parsed(schedule.actions) for action in row]
    assert {kind for stage, kind, _ in passes if stage} == set("FIWB")
    for stage in range(len(schedule.stages)):
        for kinds in ("F", "IB", "WB"):
            assert [m for s, kind, m in passes if s == stage and kind in kinds] == list(range(6))


def test_a_heavy_head_gets_fewer_layers_beside_it():
    layers = [LAYER] * 11 + [Cost(5, 5, 5, 10, 5)]
    assert fit(layers, 2, 12, placement="line").stages[1] == (8, 9, 10, 11)


def test_light_layers_after_coarse_ones_get_a_lap_of_their_own():
    embedding, light = Cost(0, 0, 0, 1, 1), Cost(0.3, 0.3, 0.3, 1, 1)
    problem = Problem.parse([embedding, *[LAYER] * 16, *[light] * 4], 4, 8, 0, 0, None)
    cut = Cutter(problem, Budget(), None).by_laps(Layout(tuple(range(4)) * 3))
    assert cut == (3, *[2] * 7, *[1] * 4)


def test_the_cut_avoids_a_large_message():
    layers = [Cost(1, 1, 1, 1, 1, sent=size) for size in (1, 1, 1000, 1, 1, 1)]
    assert len(fit(layers, 2, 4, bandwidth=10).stages[0]) != 3


@each(
    "placement,laps,want",
    [("line", None, (0, 1)), ("v", 2, (0, 1, 1, 0)), ("loop", 3, (0, 1) * 3), (None, 1, (0, 1))],
)
def test_the_placement_can_be_fixed(placement, laps, want):
    assert fit([LAYER] * 8, 2, 4, placement=placement, stages_per_rank=laps).placement == want


@each("seed", range(4))
def test_asking_for_a_number_of_stages_is_never_faster(seed):
    draw = random.Random(seed)
    layers = [Cost(*(draw.randint(5, 20) for _ in range(5)), sent=seed) for _ in range(12)]
    settings = {"latency": 1, "overhead": 0.1, "memory": 110}
    free = fit(layers, 3, 5, **settings).time
    for laps in range(1, 5):
        assert free <= fit(layers, 3, 5, stages_per_rank=laps, **settings).time * (1 + 1e-12)


def test_the_papers_setting_with_half_the_memory_is_faster_than_1f1b():
    layers = [Cost(29.718 / 4, 29.444 / 4, 19.927 / 4, 10_000, 4324)] * 32
    usual = simulate(layers, 8, 24, "1F1B", latency=0.527)
    schedule = fit(layers, 8, 24, 0.527, memory=max(usual.memory) / 2)
    assert schedule.time < 2399.7 < usual.time


def test_every_machine_and_thread_finds_the_same_schedule():
    layers = [Cost(1 + i / 7, 1.3, 0.9 - i / 30, 10 + i, 7) for i in range(13)]
    found = []

    def plan():
        schedule = fit(layers, 3, 7, 0.11, 0.02, memory=200)
        found.append(hashlib.sha256(repr((schedule.stages, schedule.actions)).encode()).hexdigest())

    threads = [threading.Thread(target=plan) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    # A change to the search changes this digest. A change of machine must not.
    assert [digest[:12] for digest in found] == ["cbd4569cd801"] * 2


@each("scale", [0.0, 5e-324, 1e-9, 1e14])
def test_extreme_costs(scale):
    layers = [Cost(scale, scale, scale, 2**50, 2**51)] * 5
    schedule = fit(layers, 2, 3, scale, scale, memory=2**53)
    assert (schedule.time, schedule.memory) == replay(layers, schedule, scale, scale)
    assert "Simulated" in str(schedule)


def test_numpy_numbers_and_generators_are_taken():
    layers = (Cost(*np.array([1, 1, 1, 10, 5], dtype=np.float32)) for _ in range(4))
    got = fit(layers, np.int64(2), np.int32(3), memory=np.array([40.0, 40.5]))
    assert got == fit([LAYER] * 4, 2, 3, memory=40)


@each(
    "changes,error,message",
    [
        ({"ranks": 5}, ValueError, r"fewer layers \(4\) than ranks \(5\)"),
        ({"layers": []}, ValueError, r"fewer layers \(0\)"),
        ({"layers": LAYER}, TypeError, "layers must be a sequence of Cost"),
        ({"layers": [LAYER, (1, 1, 1, 1, 1)]}, TypeError, r"layers\[1\] must be a Cost"),
        ({"layers": iter(lambda: LAYER, None)}, ValueError, "more than 1,024 layers"),
        ({"layers": [Cost(1, 1, 1, 2**59, 0)] * 4}, ValueError, r"more than 2\*\*60 bytes"),
        ({"ranks": 0}, ValueError, "ranks must be from 1 to 256"),
        ({"ranks": 257}, ValueError, "ranks must be from 1 to 256"),
        ({"ranks": 2.0}, TypeError, "ranks must be an integer"),
        ({"microbatches": 0}, ValueError, "microbatches must be from 1"),
        ({"microbatches": True}, TypeError, "microbatches must be an integer"),
        ({"microbatches": 10**5}, ValueError, "more than 131,072"),
        ({"latency": -1}, ValueError, "latency must be a number from 0"),
        ({"overhead": math.nan}, ValueError, "overhead .* not nan"),
        ({"bandwidth": 0}, ValueError, "bandwidth must be at least 1"),
        ({"memory": -1}, ValueError, "memory must be a number from 0"),
        ({"memory": "80"}, ValueError, "memory must have a unit, as in 80GiB"),
        ({"latency": [1, 2, 3]}, ValueError, "latency has 3 entries"),
        ({"memory": [1, math.nan]}, ValueError, r"memory\[1\] .* not nan"),
        ({"memory": [100] * 3}, ValueError, "memory has 3 entries"),
        ({"memory": 19.9}, ValueError, "least that would do is memory=20 "),
        ({"placement": "ring"}, ValueError, "placement must be"),
        ({"placement": "line", "stages_per_rank": 2}, ValueError, "A line has one stage"),
        ({"stages_per_rank": 3}, ValueError, "every stage needs a layer"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        fit(**{"layers": [LAYER] * 4, "ranks": 2, "microbatches": 4} | changes)


@each("position", range(5))
@each("value", [-1, math.nan, math.inf, 10**400, "1", None])
def test_bad_cost(position, value):
    with pytest.raises((TypeError, ValueError), match=f"Cost.{Cost.__match_args__[position]} must"):
        Cost(*(value if index == position else 1 for index in range(5)))
