"""`Pipeline`'s step on two ranks, beside torch's schedules.

The model is a GPT whose output layer costs as much as several blocks. The variants live in the same
two processes, on one thread each, and take turns in alternating order. Each ratio is the median
over the rounds. There is no optimizer step. torch's best cuts were found by trying. In the ideal
step each rank takes half of the microbatches through the whole model, and sends nothing.
"""

import statistics

import torch
from common import gpt, text
from common.by_hand import BASELINE, INTERLEAVED, TORCH, VARIANTS, ByHand, Uncut, evenly_cut
from common.launch import launch
from common.race import Runner, Step, paired_ratio, race, typical

from bench import account
from bench.harness import DEVICES, Benchmark, Row, markdown
from bench.pipeline import lacks_gpus
from stagegrad.pipelining import Pipeline

CONFIG = gpt.Config(width=128, layers=12, length=128, vocabulary=6144)
BEST_CUTS = {BASELINE: [9], INTERLEAVED: [5, 9, 13], TORCH: [5, 9, 13]}
ROUNDS = 30
BUILDS, ROUNDS_PER_BUILD = 5, 12  # for the account, since each build measures and plans anew
TIMES = ["Variant", "ms", f"to {BASELINE}", "to torch's best", "to the ideal", "to its plan"]


def _variants(batch: text.Batch, device: torch.device) -> dict[str, Runner]:
    count = CONFIG.microbatches
    variants: dict[str, Runner] = {BASELINE: evenly_cut(CONFIG, BASELINE, device)}
    for name, starts in BEST_CUTS.items():
        parts = gpt.cut(gpt.layers(CONFIG), starts)
        variants[f"{name}, best cut"] = ByHand(parts, VARIANTS[name], count, device)
    return variants | _ours(batch, device)


def _ours(batch: text.Batch, device: torch.device) -> dict[str, Runner]:
    (x, y), count = batch, CONFIG.microbatches
    pipeline = Pipeline(
        gpt.layers(CONFIG),
        x,
        target=y,
        loss_fn=gpt.cross_entropy,
        microbatches=count,
        device=device,
    )
    return {"ideal": Uncut(gpt.layers(CONFIG).to(device), count), "Pipeline": pipeline}


def compared(variants: dict[str, Runner], steps: dict[str, list[Step]]) -> list[Row]:
    """Return a row of `TIMES` for each variant."""
    torchs = [name for name in steps if name.startswith("torch")]
    best = min(torchs, key=lambda name: paired_ratio(steps[name], steps[BASELINE]))
    return [
        [
            name,
            1e3 * (seconds := typical(steps[name]).seconds),
            *(paired_ratio(steps[name], steps[other]) for other in (BASELINE, best, "ideal")),
            seconds / one.schedule.time if isinstance(one, Pipeline) else None,
        ]
        for name, one in variants.items()
    ]


def time_rows(device: torch.device, rounds: int = ROUNDS) -> list[Row]:
    """Race the variants on this rank."""
    batch = next(text.word_batches(CONFIG, device))
    variants = _variants(batch, device)
    return compared(variants, race(variants, batch, rounds, device))


def _account_rows(device: torch.device) -> list[Row]:
    batch, accounts = next(text.word_batches(CONFIG, device)), []
    for _ in range(BUILDS):
        variants = _ours(batch, device)
        pipeline = variants["Pipeline"]
        assert isinstance(pipeline, Pipeline)
        steps = race(variants, batch, ROUNDS_PER_BUILD, device)
        accounts.append(account.parts(pipeline.schedule, steps["Pipeline"], steps["ideal"]))
    return [[name, statistics.mean(one[name] for one in accounts)] for name in accounts[0]]


def table(device: torch.device) -> str:
    """Return the times, and the account of what a step takes beyond the ideal."""
    if lacks_gpus(device):
        return "Skipped: it needs two GPUs."
    tables = (TIMES, time_rows), (["Beyond the ideal step", "% of it"], _account_rows)
    gpus = device.type == "cuda"
    return "\n\n".join(markdown(header, launch(rows, gpus=gpus)) for header, rows in tables)


class WholeStep(Benchmark):
    """Pipeline's step against torch's 1F1B step."""

    params = (DEVICES,)
    param_names = ("device",)

    def setup(self, device: str, *parameters: object) -> None:
        super().setup(device)
        if lacks_gpus(self.device):
            raise NotImplementedError("it needs two GPUs")

    def track_step(self, device: str) -> object:
        rows = launch(time_rows, gpus=self.device.type == "cuda")
        return next(row[2] for row in rows if row[0] == "Pipeline")
