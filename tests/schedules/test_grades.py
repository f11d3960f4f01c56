"""fit chooses what each layer recomputes, and a schedule carries the choice."""

import itertools
import json
import random
from dataclasses import replace

import pytest
from schedule_judge import (
    at_grades,
    cuts,
    optimum,
    placements,
    random_problem,
    replay,
    with_alternatives,
)
from support import each
from support.orders import least_memory

from stagegrad.pipelining._planning.fitting import Limits, checked, fit_within, refit
from stagegrad.pipelining._planning.link import Link
from stagegrad.schedules import Cost, Schedule, fit, simulate
from stagegrad.schedules.planner import Budget, spreading_gain

PLAIN = Cost(1, 1, 1, 100, 20)
CHEAP = Cost(1, 1.1, 1, 40, 20, recompute="cheap")
ALL = Cost(1, 2, 1, 5, 20, recompute="all")
LAYER = replace(PLAIN, alternatives=[ALL, CHEAP])


@each("seed", range(32))
def test_random_problem_replays_as_stated_and_is_no_slower_for_the_choice(seed):
    plain, *job, settings = random_problem(seed)
    layers = with_alternatives(plain, seed)
    least, least_plain = (least_memory(one, *job, **settings) for one in (layers, plain))
    assert least <= least_plain
    memory = [least, least_plain, least_plain + random.Random(seed).randint(0, least)][
        seed // 2 % 3
    ]
    schedule = fit(layers, *job, memory=memory, **settings)

    time, peaks = replay(at_grades(layers, schedule.recompute), schedule, **settings)
    assert schedule.time == pytest.approx(time, rel=1e-12)
    assert schedule.memory == peaks and max(peaks) <= memory
    if memory >= least_plain:
        assert schedule.time <= fit(plain, *job, memory=memory, **settings).time * (1 + 1e-12)


@each("seed", range(4))
def test_tiny_problem_gets_the_optimum_of_all_grades(seed):
    draw = random.Random(seed)

    def layer():
        f, i, w, held = (draw.randint(1, 4) for _ in range(4))
        lean = Cost(f, i + draw.randint(1, 2), w, held, 2, recompute="all")
        return Cost(f, i, w, held + draw.randint(2, 6), 2, alternatives=[lean])

    layers = [layer() for _ in range(3)]
    memory = least_memory(layers, 2, 2) + draw.randint(2, 8)
    times = [
        optimum(at_grades(layers, grades), stages, owners, 2, memory=memory)
        for grades in itertools.product(["none", "all"], repeat=3)
        for owners in placements(2, 3)
        for stages in cuts(3, len(owners))
    ]
    assert fit(layers, 2, 2, memory=memory).time == min(filter(None, times))


@each("memory", [None, 3200, 10**6])
@each("other", [CHEAP, replace(CHEAP, input_pass=1), replace(CHEAP, input_pass=0.9)])
def test_ample_memory_recomputes_nothing_even_if_that_looks_faster(memory, other):
    schedule = fit([replace(PLAIN, alternatives=[other])] * 8, 2, 4, memory=memory)
    assert schedule.recompute == ("none",) * 8
    assert "recompute" not in str(schedule)


def test_only_the_rank_that_is_short_recomputes_and_no_more_than_it_must():
    schedule = fit([LAYER] * 4, 2, 1, memory=[140, 1000], placement="line")
    assert set(schedule.recompute) == {"none"}
    schedule = fit([LAYER] * 2, 2, 4, memory=[160, 1000])
    assert schedule.recompute == ("cheap", "none")
    assert str(schedule).endswith("\nLayers that recompute norms and activations: 0")


def test_asking_for_a_number_of_stages_is_never_faster():
    layers = with_alternatives([Cost(1 + i / 9, 1, 0.8, 30 + i, 9, sent=2) for i in range(9)], 1)
    settings = {"latency": 0.1, "overhead": 0.01, "memory": 170}
    free = fit(layers, 3, 5, **settings)
    assert set(free.recompute) != {"none"}
    for laps in 1, 2, 3:
        assert free.time <= fit(layers, 3, 5, stages_per_rank=laps, **settings).time * (1 + 1e-12)


def test_without_the_choice_the_layers_are_as_given():
    assert fit([LAYER] * 4, 2, 4, memory=300, recompute=False) == fit([PLAIN] * 4, 2, 4, memory=300)
    assert simulate([LAYER] * 4, 2, 4, "1F1B") == simulate([PLAIN] * 4, 2, 4, "1F1B")
    given = [replace(ALL, alternatives=[PLAIN])] * 4
    assert simulate(given, 2, 4, "1F1B").recompute == ("all",) * 4
    assert fit(given, 2, 4).recompute == ("none",) * 4
    with pytest.raises(ValueError, match=r"memory=200 .* Or use recompute=True"):
        fit([LAYER] * 4, 2, 4, memory=100, recompute=False)


def test_a_far_slower_alternative_does_not_overflow():
    layers = [Cost(1e-9, 1e-9, 1e-9, 9, 0, alternatives=[replace(ALL, input_pass=1e14)])] * 4
    schedule = fit(layers, 2, 3, memory=14)
    assert (schedule.time, schedule.memory) == replay(
        at_grades(layers, schedule.recompute), schedule
    )


def test_the_choice_is_saved_and_cannot_be_written_as_csv(tmp_path):
    schedule, path = fit([LAYER] * 4, 2, 4, memory=120), tmp_path / "plan.json"
    schedule.save(path)
    loaded = Schedule.load(path)
    assert (loaded, loaded.problem) == (schedule, schedule.problem)
    for grades, message in (["all"], "one grade for each"), (["matmuls"] * 4, "layer 0"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"recompute": grades}))
        with pytest.raises(ValueError, match=message):
            Schedule.load(path)
    with pytest.raises(ValueError, match=r"would not recompute.*recompute=False"):
        schedule.write_csv(tmp_path / "plan.csv")
    assert list(tmp_path.iterdir()) == [path]


@each(
    "changes,error,message",
    [
        ({"recompute": "some"}, ValueError, "recompute must be one of 'none', 'cheap'"),
        ({"recompute": True}, ValueError, "recompute must be one of"),
        ({"alternatives": ALL}, TypeError, "must be a sequence of Cost"),
        ({"alternatives": [ALL, "cheap"]}, TypeError, r"alternatives\[1\] must be a Cost"),
        ({"alternatives": [PLAIN]}, ValueError, "repeats recompute='none'"),
        ({"alternatives": iter(lambda: ALL, None)}, ValueError, "repeats recompute='all'"),
        ({"alternatives": [replace(ALL, alternatives=[CHEAP])]}, ValueError, "of its own"),
        ({"alternatives": [replace(ALL, sent=1)]}, ValueError, "sent=1, but the layer has 0"),
        ({"alternatives": [replace(ALL, parameters=1)]}, ValueError, "parameters=1"),
    ],
)
def test_bad_grades(changes, error, message):
    with pytest.raises(error, match=message):
        replace(PLAIN, **changes)


def test_a_layer_that_no_longer_offers_its_grade():
    limits = Limits(memory=[150, 150])
    schedule = fit_within([LAYER] * 4, 2, 4, Link(), limits, tied=0)
    lost = next(index for index, grade in enumerate(schedule.recompute) if grade != "none")
    costs = [PLAIN if index == lost else LAYER for index in range(4)]
    again = refit(schedule, costs, Link(), limits)
    assert (again.stages, again.recompute[lost]) == (schedule.stages, "none")
    assert max(again.memory) <= 150
    assert refit(schedule, [LAYER] * 4, Link(), limits) == schedule
    with pytest.raises(ValueError, match=f"for layer {lost}, which offers only 'none'"):
        checked(schedule, costs, limits)


@each("limits", [Limits(), Limits(device_memory=[10**6] * 2, resident=[1] * 4)])
def test_a_limit_that_nobody_asked_for_adds_no_recomputation(limits):
    layers = [replace(PLAIN, alternatives=[replace(CHEAP, input_pass=1.001)])] * 4
    schedule = fit_within(layers, 2, 12, Link(latency=9), limits, tied=0)
    assert schedule.recompute == ("none",) * 4


def test_a_pipelines_refusal_counts_recomputation():
    with pytest.raises(ValueError, match=r"Even with recomputation.* device_memory=16 "):
        fit_within([LAYER] * 4, 2, 4, Link(), Limits(None, [9, 9], 0, [3] * 4), tied=0)
    fit_within([LAYER] * 4, 2, 4, Link(), Limits(None, [16, 16], 0, [3] * 4), tied=0)


def test_the_gain_from_spreading_is_about_that_of_a_full_search():
    body, whole, third = [PLAIN] * 6, Cost(6, 6, 6, 90, 30), Cost(2, 2, 2, 30, 10)
    schedule, spread = (fit([*body, *head], 3, 9) for head in ([whole], [third] * 3))
    gain = spreading_gain(schedule, Budget(), slices=3)
    assert gain == pytest.approx(1 - spread.time / schedule.time, abs=0.02) and gain > 0.2
    assert spreading_gain(fit([*body, Cost(0, 0, 0, 1, 1)], 3, 9), Budget(), slices=3) < 0.03
