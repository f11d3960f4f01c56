"""Fits a schedule to a config, and sets torch's schedules beside it."""

import argparse
import contextlib
import importlib.util
import json
import logging
from collections.abc import Iterator
from typing import Any

import torch

from stagegrad._plan.text import Amount, as_time, printable, table
from stagegrad.schedules._cost import Cost
from stagegrad.schedules._fit import DoesNotFitError, fit
from stagegrad.schedules._named import NAMED
from stagegrad.schedules._schedule import Schedule
from stagegrad.schedules._simulate import simulate
from stagegrad.schedules.problem import check_size, cut_of_blocks, members
from stagegrad.schedules.timeline import check_can_draw

_NOTE = "These figures are modelled from FLOPs and shapes. Nothing was run or timed."


def estimate(options: argparse.Namespace) -> Iterator[str]:
    """Yield the report's lines, and write the files that the options ask for."""
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("estimate needs transformers: pip install transformers")
    if options.timeline:
        check_can_draw()
    import transformers

    from stagegrad.schedules._estimating.model import count_blocks, model_costs, read_config

    transformers.logging.set_verbosity_error()
    logging.getLogger("torch").setLevel(logging.CRITICAL)  # a fake kernel logs before it raises
    config = read_config(options.config)
    check_size(count_blocks(config) + 2, options.ranks, options.microbatches)
    dtype = getattr(torch, options.dtype)
    shape = options.sequences, options.tokens
    try:
        model = model_costs(config, shape, dtype, options.checkpoint, options.tflops * 1e12)
    except Exception as error:
        raise ValueError(
            f"this {config.model_type} model does not run on fake tensors "
            f"({type(error).__name__}: {printable(str(error), 300)}). Check the config, or use "
            "stagegrad.schedules.measure and fit on the real layers."
        ) from error

    settings = {
        "latency": options.latency / 1e6,
        "overhead": options.overhead / 1e6,
        "bandwidth": options.link * 1e9,
        "parameter_copies": options.bytes_per_parameter / dtype.itemsize,
    }
    problem = model.layers, options.ranks, options.microbatches
    try:
        fitted = fit(
            *problem,
            memory=options.memory,
            placement=options.placement,
            stages_per_rank=options.stages_per_rank,
            **settings,
        )
    except DoesNotFitError as error:
        tenths = -(-10 * max(error.needed) // 2**30)
        raise ValueError(
            f"no schedule fits in {_size(options.memory)}. The least that would do is --memory "
            f"{tenths / 10}GiB, with {options.bytes_per_parameter:g} bytes for each parameter. Or "
            f"use more ranks{'' if options.checkpoint else ', --checkpoint'} or fewer tokens."
        ) from error

    if options.csv:
        fitted.write_csv(options.csv)
    if options.timeline:
        fitted.draw(options.timeline)
    schedules = _named_schedules(problem, settings) | {"fitted": fitted}
    if options.json:
        about = {"note": _NOTE, "model_type": config.model_type, "parameters": model.parameters}
        figures = {name: _figures(one, options.memory) for name, one in schedules.items()}
        yield json.dumps(about | {"ideal": fitted.problem.ideal, "schedules": figures})
        return

    yield _NOTE
    yield ""
    yield (
        f"{config.model_type}, {model.parameters / 1e9:.3g} billion parameters, {options.dtype}, "
        f"{'with' if options.checkpoint else 'no'} checkpointing"
    )
    yield (
        f"{options.ranks} ranks of {options.tflops:g} TFLOP/s and "
        f"{'unlimited memory' if options.memory is None else _size(options.memory)}, "
        f"link {options.link:g} GB/s; {options.microbatches} microbatches of "
        f"{options.sequences} x {options.tokens:,} tokens"
    )
    if not model.fuses_attention:
        yield "The model has no fused attention, so it is costed with its own layers."
    if config.model_type.startswith("llama4"):
        yield "This model's code runs every expert on every token, and is costed so."
    yield ""
    yield from _comparison(schedules, options.memory)
    yield ""
    yield "The ideal is all the work, divided by the ranks."
    yield f"Memory includes {options.bytes_per_parameter:g} bytes for each parameter."
    yield "torch's schedules share the blocks evenly, with the embedding and the head at the ends."
    yield "Those after 1F1B have two stages on each rank."
    yield ""
    yield f"The fitted cut. Layer 0 is the embedding, and layer {len(model.layers) - 1} the head."
    yield str(fitted)
    yield from (f"Wrote {path}" for path in (options.csv, options.timeline) if path)


def _size(amount: float) -> str:
    return Amount(int(amount)).as_bytes()


def _named_schedules(
    problem: tuple[list[Cost], int, int], settings: dict[str, Any]
) -> dict[str, Schedule]:
    schedules = {}
    for named in NAMED:
        count = problem[1] * (1 if named.shape == "line" else 2)
        stages = members(cut_of_blocks(len(problem[0]), count))
        with contextlib.suppress(ValueError):
            schedules[named.name] = simulate(*problem, named.name, stages=stages, **settings)
    return schedules


def _fits(schedule: Schedule, memory: int | None) -> bool:
    return memory is None or max(schedule.memory) <= memory


def _figures(schedule: Schedule, memory: int | None) -> dict[str, object]:
    names = "time", "bubble", "memory", "stages", "placement"
    return {name: getattr(schedule, name) for name in names} | {"fits": _fits(schedule, memory)}


def _comparison(schedules: dict[str, Schedule], memory: int | None) -> list[str]:
    fitted = schedules["fitted"]
    left_out = [named.name for named in NAMED if named.name not in schedules]
    rows = [["schedule", "step", "to fitted", "bubble", "peak memory", ""]]
    for name, schedule in schedules.items():
        rows.append(
            [
                name,
                as_time(schedule.time),
                f"{schedule.time / fitted.time:.2f}",
                f"{schedule.bubble:.1%}",
                _size(max(schedule.memory)),
                "" if _fits(schedule, memory) else "does not fit",
            ]
        )
    ideal = fitted.problem.ideal
    rows.append(["ideal", as_time(ideal), f"{ideal / fitted.time:.2f}", "", "", ""])
    lines = table(rows, left=1)
    if left_out:
        lines.append(f"Not possible with these layers and microbatches: {', '.join(left_out)}")
    return lines
