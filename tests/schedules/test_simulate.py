"""simulate, torch's named schedules, and what a Schedule writes."""

import copy
import csv
import json
import pickle
import re
import resource
import sys

import pytest
import torch
import torch.distributed as dist
from schedule_judge import random_problem, replay
from support import each
from support.ranks import WIDTH, mlp, mse, on_ranks
from torch.distributed.pipelining import schedules as torch_schedules

from stagegrad._torch import named_schedules
from stagegrad.pipelining import PipelineStage
from stagegrad.schedules import Cost, Schedule, fit, simulate

LAYERS = [Cost(2.0, 3.0, 1.0, 10, 4)] * 8
SEVERAL = ["LoopedBFS", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"]


@each("name,in_flight", [("1F1B", (4, 3, 2, 1)), ("GPipe", (6, 6, 6, 6))])
def test_single_stage_schedules_match_their_formula(name, in_flight):
    schedule = simulate(LAYERS, 4, 6, name)
    assert schedule.time == (6 + 4 - 1) * 12
    assert schedule.memory == tuple(20 * count for count in in_flight)
    assert schedule.bubble == pytest.approx(3 / 9)


def test_zbv_only_waits_for_its_first_input_when_the_passes_are_equal():
    schedule = simulate([Cost(1, 1, 1, 1, 1)] * 8, 4, 8, torch_schedules.ScheduleZBVZeroBubble)
    assert schedule.placement == (0, 1, 2, 3, 3, 2, 1, 0)
    assert schedule.time == schedule.bound == 3 + 8 * 6


@each("name", ["GPipe", "1F1B", *SEVERAL])
@each("seed", range(4))
def test_named_schedules_replay_as_stated(name, seed):
    layers, _, _, settings = random_problem(seed)
    layers = (layers * 7)[:7]
    schedule = simulate(layers, 3, 6, name, **settings)
    time, peaks = replay(layers, schedule, **settings)
    assert (schedule.time, schedule.memory) == (pytest.approx(time), peaks)


def test_a_given_cut_and_order():
    order = [["0F0", "0F1", "0B0", "0B1"], ["1F0", "1I0", "1F1", "1B1", "1W0"]]
    schedule = simulate(LAYERS[:3], 2, 2, order, stages=[[0], [1, 2]], latency=0.5)
    assert schedule.time == 2 + 0.5 + 4 + 6 + 4 + 8 + 0.5 + 4
    assert schedule.memory == (20, 28)
    assert schedule.actions == tuple(map(tuple, order))


@each(
    "order,options,message",
    [
        ("ZB-H9", {}, "no schedule called 'ZB-H9'. Choose from GPipe"),
        ("1F1B", {"stages": 4}, "needs one stage on each rank"),
        ("1F1B", {}, "at least as many microbatches as ranks"),
        ("DualPipeV", {}, "at least as many microbatches as stages"),
        ("LoopedBFS", {"stages": 3}, "cannot share 3 stages"),
        ("LoopedBFS", {"stages": 10}, r"fewer layers \(8\)"),
        ("GPipe", {"stages": [[0, 2], [1]]}, r"stages\[0\] must list consecutive"),
        ("GPipe", {"stages": [[0], []]}, r"stages\[1\] must list consecutive"),
        ("GPipe", {"stages": [[0], [1]]}, "lists 2 layers, but there are 8"),
        ([["0F0", "0B0"]], {}, "actions for 1 ranks"),
        ([["0F0;0B0"], ["1F0"]], {}, r"order\[0\]\[0\] is '0F0;0B0'"),
        ([["0F0", "0B0"], ["1F0", "1I0"]], {}, "lacks 1W0"),
        ([["0F0", "0B0"], ["1F0", "1B0", "1W0"]], {}, "1W0 repeats.*write I for it: 1I0"),
        ([["0F0", "0B1"], ["1F0", "1B0"]], {}, "has 0B1"),
        ([["0F0", "1F0"], ["1B0", "0B0"]], {}, "Stage 1 is on rank 0 and on rank 1"),
        ([["0B0", "0F0"], ["1F0", "1B0"]], {}, "deadlocks: rank 0 waits at 0B0"),
        ([["0F0", "0B0"], ["1F0", "1W0", "1I0"]], {}, "rank 1 waits at 1W0"),
    ],
)
def test_bad_orders(order, options, message):
    with pytest.raises(ValueError, match=message):
        simulate(LAYERS, 2, 1, order, **options)


def test_table():
    assert str(simulate([Cost(0.01, 0.01, 0.01, 2**20, 0)] * 5, 2, 2, "LoopedBFS")) == (
        "Simulated step: 210.0 ms (bound 180.0 ms), 2 microbatches, bubble 28.6%\n"
        "rank  stages  layers   split   idle   memory\n"
        "0     0, 2    0-1, 3  0 of 4  14.3%  6.0 MiB\n"
        "1     1, 3    2, 4    0 of 4  42.9%  4.0 MiB"
    )


def test_timeline(tmp_path, monkeypatch):
    schedule = simulate(LAYERS, 2, 4, "ZBV")
    schedule.draw(tmp_path / "step.png")
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
    schedule.draw(tmp_path / "step.svg")
    bars = re.findall(r"stroke: #ffffff; stroke-width: 0.3", (tmp_path / "step.svg").read_text())
    assert len(bars) == sum(map(len, schedule.actions))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        schedule.draw(tmp_path / "step.png")


@each("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saving_and_loading(tmp_path, encoding):
    layers, ranks, microbatches, settings = random_problem(5)
    schedule, path = fit(layers, ranks, microbatches, **settings), tmp_path / "plan.json"
    schedule.save(path)
    path.write_text(path.read_text(), encoding)
    assert Schedule.load(path) == schedule == pickle.loads(pickle.dumps(schedule))


def test_a_file_of_version_1_loads(tmp_path):
    (path := tmp_path / "plan.json").write_text(
        """{"format": "stagegrad schedule", "version": 1, "layers": [
        {"forward": 1.0, "input_pass": 0.0, "weight_pass": 2.0, "held_after_forward": 8,
         "held_after_input": 8, "sent": 4, "transient": 3, "parameters": 5},
        {"forward": 1.0, "input_pass": 1.0, "weight_pass": 1.0, "held_after_forward": 8,
         "held_after_input": 6, "sent": 0, "transient": 3, "parameters": 5}],
        "ranks": 2, "microbatches": 1, "latency": 0.5, "overhead": 0.0, "bandwidth": 2.0,
        "parameter_copies": 0.0, "stages": [[0], [1]],
        "actions": [["0F0", "0B0"], ["1F0", "1I0", "1W0"]]}"""
    )
    schedule = Schedule.load(path)
    assert schedule.time == 1 + 2.5 + 1 + 1 + 2.5 + 2
    schedule.save(path)
    saved = json.loads(path.read_text())
    assert (saved["version"], saved["latency"], saved["bandwidth"]) == (2, [0.5, 0.5], [2, 2])


@each("method,name", [("save", "plan.json"), ("write_csv", "plan.csv"), ("draw", "plan.svg")])
def test_a_write_that_runs_out_of_room_leaves_the_old_file(tmp_path, method, name):
    write = getattr(simulate(LAYERS, 2, 4, "1F1B"), method)
    write(path := tmp_path / name)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])


@each(
    "changes,message",
    [
        ({"version": 3}, "version 3, and this stagegrad reads 1 to 2"),
        ({"format": "other"}, '"format" is not'),
        ({"microbatches": 5}, "lacks 0F4"),
        ({"layers": [{}]}, "forward"),
        ({"stages": None}, "stages must be a sequence"),
    ],
)
def test_loading_a_file_that_was_changed(tmp_path, changes, message):
    simulate(LAYERS, 2, 4, "1F1B").save(path := tmp_path / "plan.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=f"plan.json.*{message}"):
        Schedule.load(path)


@each("encoding", ["utf-8", "utf-8-sig"])
def test_csv_reads_back(tmp_path, encoding):
    schedule, path = simulate(LAYERS, 2, 4, "ZBV"), tmp_path / "plan.csv"
    schedule.write_csv(path)
    path.write_text(path.read_text().replace(",", ", ,") + "\n", encoding)
    with path.open(encoding="utf-8") as file:
        assert simulate(LAYERS, 2, 4, csv.reader(file)) == schedule


def test_torch_still_has_the_steps_that_the_shim_skips():
    owner = torch_schedules.ScheduleInterleavedZeroBubble
    assert [name for name in named_schedules.SKIPPED if not hasattr(owner, name)] == []


def stages_of(modules, placement):
    return [
        PipelineStage(module, index, len(modules), torch.device("cpu"))
        for index, module in enumerate(modules)
        if placement[index] == dist.get_rank()
    ]


@on_ranks(2)
def test_named_orders_are_those_of_real_schedules():
    for name in SEVERAL:
        ours = simulate(LAYERS, 2, 4, name)
        real = torch_schedules.get_schedule_class(name)(stages_of([mlp()] * 4, ours.placement), 4)
        assert simulate(LAYERS, 2, 4, real.pipeline_order) == ours
        assert simulate(LAYERS, 2, 4, real.pipeline_order_with_comms) == ours


@each("placement,laps", [("line", 1), ("v", 2), ("v", 3), ("loop", 2)])
@on_ranks(2)
def test_torchs_runtime_trains_from_the_csv(placement, laps, tmp_path):
    costs = [Cost(1, 2, 1, 1, 5)] * 7
    schedule = fit(costs, 2, 4, 0.1, 0.1, 30, placement=placement, stages_per_rank=laps)
    schedule.write_csv(path := tmp_path / f"{dist.get_rank()}.csv")
    model = torch.nn.Sequential(*(mlp() for _ in costs))
    x, y = torch.randn(2, 8, WIDTH).unbind()
    mse((whole := copy.deepcopy(model))(x), y).backward()

    parts = [model[stage[0] : stage[-1] + 1] for stage in schedule.stages]
    stages = stages_of(parts, schedule.placement)
    runtime = torch_schedules._PipelineScheduleRuntime(stages, 4, loss_fn=mse)
    runtime._load_csv(str(path))
    runtime.step(*[x] * stages[0].is_first, target=y)
    for stage in stages:
        for name, weight in stage.submod.named_parameters():
            torch.testing.assert_close(weight.grad, whole.get_parameter(name).grad)
