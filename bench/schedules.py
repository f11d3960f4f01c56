"""Simulated steps of fitted schedules beside torch's, and the CPU time that fitting takes.

The paper's settings use the profiled times of "Zero Bubble Pipeline Parallelism"
(arXiv 2401.10241, Table 9). The jobs are modelled by `estimate`. Nothing here runs a model, so the
device does not matter.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from bench.harness import markdown, unit
from stagegrad._partition.spread.head import slices_for
from stagegrad.schedules import Cost, Schedule, fit, simulate
from stagegrad.schedules.problem import cut_of_blocks, members

TORCHS = [
    "GPipe",
    "1F1B",
    "LoopedBFS",
    "Interleaved1F1B",
    "InterleavedZeroBubble",
    "ZBVZeroBubble",
    "DualPipeV",
]
MIB = 2**20  # also stands for one rank's activations of one microbatch


class Profile(NamedTuple):
    """One rank's F, B and W in milliseconds, and the share of its activations that W needs."""

    times: tuple[float, float, float]
    after_input: float

    def layer(self, share: float, held: float | None = None) -> Cost:
        """Return a layer that is a share of the rank's work."""
        forward, input_pass, weight_pass = (share * part / 1e3 for part in self.times)
        size = MIB * (share if held is None else held)
        return Cost(forward, input_pass, weight_pass, round(size), round(size * self.after_input))


class Case(NamedTuple):
    """A problem, with its latency in milliseconds and its memory in MiB."""

    layers: list[Cost]
    ranks: int
    microbatches: int
    latency: float
    memory: int

    def fitted(self) -> tuple[Schedule, float]:
        """Return the fitted schedule, and the CPU seconds that it took."""
        start = time.process_time()
        schedule = fit(*self[:3], self.latency / 1e3, memory=self.memory * MIB)
        return schedule, time.process_time() - start

    def named(self, name: str, laps: int = 1) -> Schedule:
        """Return one of torch's schedules. It is cut evenly, and an odd layer goes at the end."""
        count = laps * self.ranks
        edges = [index * len(self.layers) // count for index in range(count + 1)]
        stages = [range(start, stop) for start, stop in pairwise(edges)]
        return simulate(*self[:3], name, stages=stages, latency=self.latency / 1e3)

    def fits(self, schedule: Schedule) -> bool:
        """Whether a schedule keeps to the memory."""
        return max(schedule.memory) <= self.memory * MIB

    def torchs_best(self) -> float | None:
        """Return the least time of torch's schedules that fit, with up to 8 stages a rank."""
        schedules = []
        for name in TORCHS:
            for laps in range(1, 9):
                with contextlib.suppress(ValueError):
                    schedules.append(self.named(name, laps))
        return min((schedule.time for schedule in schedules if self.fits(schedule)), default=None)


SMALL = Profile((18.522, 18.086, 9.337), 0.3664)
MEDIUM = Profile((29.718, 29.444, 19.927), 0.4324)
LARGE = Profile((10.408, 10.204, 7.703), 0.4324)
QUARTER, HEAD = MEDIUM.layer(1 / 4), MEDIUM.layer(0.4, held=0)
CHECKPOINTED = Cost(0.007, 0.014, 0.006, 32 * MIB, 544 * MIB)

CASES = {
    "Paper, 1.5B": Case([SMALL.layer(1 / 4)] * 32, 8, 24, 0.601, 8),
    "Paper, 6.2B": Case([QUARTER] * 32, 8, 24, 0.527, 8),
    "Paper, 28.3B": Case([LARGE.layer(1 / 2)] * 64, 32, 128, 0.408, 32),
    **{
        f"6.2B's layers, {ranks} ranks": Case([QUARTER] * 4 * ranks, ranks, 3 * ranks, 0.527, ranks)
        for ranks in (2, 4, 16, 32)
    },
    "Heavy head": Case([MEDIUM.layer(1 / 8)] * 64 + [HEAD], 8, 24, 0.527, 8),
    "Slow link": Case([QUARTER] * 32, 8, 24, 14.859, 16),
    "Half the memory": Case([QUARTER] * 32, 8, 24, 0.527, 4),
    "Few microbatches": Case([QUARTER] * 32, 8, 8, 0.527, 8),
    "Checkpointed": Case([CHECKPOINTED] * 32, 8, 32, 0.5, 3072),
}


def table(device: torch.device) -> str:
    """Return each case's steps, with those that exceed the memory in brackets."""

    def rows() -> Iterator[list[str | float | None]]:
        for title, case in CASES.items():
            usual, zbv = case.named("1F1B"), case.named("ZBVZeroBubble", 2)
            (fitted, seconds), best = case.fitted(), case.torchs_best()
            cells = [(f"{1e3 * usual.time:,.0f}", usual), (f"{zbv.time / usual.time:.3f}", zbv)]
            yield [
                title,
                f"{case.ranks} x {case.microbatches}",
                *(text if case.fits(schedule) else f"({text})" for text, schedule in cells),
                "none fits" if best is None else f"{best / usual.time:.3f}",
                f"{fitted.time / usual.time:.3f}",
                f"{fitted.bubble:.1%}",
                f"{seconds:.1f}",
            ]

    steps = ["1F1B, ms", "ZBV", "torch's best", "Fitted"]
    return markdown(["Setting", "Ranks x microbatches", *steps, "Its bubble", "CPU s"], rows())


class Job(NamedTuple):
    """A language model in bfloat16, on `estimate`'s default ranks and links."""

    model: tuple[str, int, int, int, int, int]  # its type, and the sizes in `_SIZES`
    ranks: int
    microbatches: int
    tokens: int
    gib: int
    bytes_per_parameter: int = 16

    def steps(self) -> tuple[list[float | None], float]:
        """Return the steps to 1F1B's, as each lever is added, and the last fit's CPU time."""
        layers, spread = _costs(self.model, self.tokens, self.ranks)
        stages = members(cut_of_blocks(len(layers), self.ranks))
        usual = simulate(layers, *self[1:3], "1F1B", stages=stages, **_LINK)
        settings: Any = {
            "memory": self.gib * 2**30,
            "parameter_copies": self.bytes_per_parameter / 2,
        }
        steps: list[float | None] = []
        for costs, recompute in (layers, False), (layers, True), (spread, True):
            start = time.process_time()
            try:
                step = fit(
                    costs, self.ranks, self.microbatches, recompute=recompute, **settings, **_LINK
                ).time
                steps.append(step / usual.time)
            except ValueError:
                steps.append(None)
        return [*steps, usual.problem.ideal / usual.time], time.process_time() - start


_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
)
_LINK: Any = {"latency": 20e-6, "overhead": 100e-6, "bandwidth": 25e9}
LLAMA_8B = "llama", 4096, 14336, 32, 32, 128256
JOBS = {
    "Llama 8B, 64 GiB": Job(LLAMA_8B, 8, 32, 4096, 64),
    "Llama 8B, 40 GiB": Job(LLAMA_8B, 8, 32, 4096, 40),
    "Llama 8B, 28 GiB": Job(LLAMA_8B, 8, 32, 4096, 28),
    "Qwen3 4B, 24 GiB": Job(("qwen3", 2560, 9728, 36, 32, 151936), 8, 32, 4096, 24),
    "Llama 70B, 72 GiB": Job(("llama", 8192, 28672, 80, 64, 128256), 16, 16, 4096, 72, 6),
    "Llama 8B, 32k tokens, 72 GiB": Job(LLAMA_8B, 8, 16, 32768, 72),
}


@functools.cache
def _costs(model: Any, tokens: int, ranks: int) -> tuple[list[Cost], list[Cost]]:
    from transformers import AutoConfig

    from stagegrad.schedules._estimating.model import Rates, model_costs

    kind, *sizes = model
    settings: Any = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": kind == "qwen3",
    }
    config = AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **settings)
    levers: Any = {"recompute": True, "slices": slices_for(ranks)}
    return model_costs(config, (1, tokens), torch.bfloat16, Rates(400e12, 2.5e12), **levers)[:2]


def jobs_table(device: torch.device) -> str:
    """Return each job's steps, as ratios to that of 1F1B without checkpoints, in any memory."""
    rows = []
    for title, job in JOBS.items():
        steps, seconds = job.steps()
        cells = ["none fits" if step is None else f"{step:.3f}" for step in steps]
        rows.append([title, f"{job.ranks} x {job.microbatches}", *cells, f"{seconds:.1f}"])
    levers = ["No lever", "Recomputing", "Spread too", "Ideal"]
    return markdown(["Job", "Ranks x microbatches", *levers, "CPU s"], rows)


class Fitting:
    """The simulated step of a fitted schedule against 1F1B's, and the cost of finding it."""

    params = (list(CASES),)
    param_names = ("case",)

    @unit("ratio")
    def track_step(self, case: str) -> float:
        return CASES[case].fitted()[0].time / CASES[case].named("1F1B").time

    @unit("seconds")
    def track_cpu_time(self, case: str) -> float:
        return CASES[case].fitted()[1]
