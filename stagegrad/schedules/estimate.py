"""Fits a schedule to a config, and sets torch's schedules beside it."""

import argparse
import contextlib
import importlib.util
import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from stagegrad._partition.spread.head import slices_for
from stagegrad._plan.text import Amount, as_time, printable, table
from stagegrad.schedules._cost import Cost
from stagegrad.schedules._fit import DoesNotFitError, fit
from stagegrad.schedules._named import NAMED
from stagegrad.schedules._schedule import Schedule
from stagegrad.schedules._simulate import simulate
from stagegrad.schedules.planner import WORTH_SPREADING, Budget, spreading_gain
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

    from stagegrad.schedules._estimating.model import Rates, count_blocks, model_costs, read_config

    transformers.logging.set_verbosity_error()
    logging.getLogger("torch").setLevel(logging.CRITICAL)  # a fake kernel logs before it raises
    config = read_config(options.config)
    slices = slices_for(options.ranks) if options.spread_output else 0
    is_ruled_out = options.no_recompute or options.checkpoint or options.csv
    recompute = options.memory is not None and not is_ruled_out
    check_size(count_blocks(config) + 1 + max(1, slices), options.ranks, options.microbatches)
    dtype = getattr(torch, options.dtype)
    shape = options.sequences, options.tokens
    try:
        rates = Rates(options.tflops * 1e12, options.memory_bandwidth * 1e9)
        levers = {"checkpoints": options.checkpoint, "recompute": recompute, "slices": slices}
        model = model_costs(config, shape, dtype, rates, **levers)
    except Exception as error:
        raise ValueError(
            f"this {config.model_type} model does not run on fake tensors "
            f"({type(error).__name__}: {printable(str(error), 300)}). Check the config, "
            f"{'leave out --spread-output, ' if slices else ''}or use "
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
            model.spread or model.layers,
            *problem[1:],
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
            f"use {', '.join(_unused_levers(options, recompute))} or fewer tokens."
        ) from error

    if options.csv:
        fitted.write_csv(options.csv)
    if options.timeline:
        fitted.draw(options.timeline)
    schedules = _named_schedules(problem, settings) | {"fitted": fitted}
    ideal = replace(fitted.problem, layers=tuple(model.layers)).ideal
    budget = Budget(None if options.memory is None else [options.memory] * options.ranks)
    gain = 0.0
    if not slices:
        gain = spreading_gain(
            fitted, budget, slices_for(options.ranks), options.placement, options.stages_per_rank
        )
    if options.json:
        about = {"note": _NOTE, "model_type": config.model_type, "parameters": model.parameters}
        figures = {name: _figures(one, options.memory) for name, one in schedules.items()}
        spreading = {"slices": slices, "spreading_gain": None if slices else gain}
        about |= {"tied": model.tied, **spreading}
        yield json.dumps(about | {"ideal": ideal, "schedules": figures})
        return

    yield _NOTE
    yield ""
    yield (
        f"{config.model_type}, {model.parameters / 1e9:.3g} billion parameters, {options.dtype}, "
        f"{'with' if options.checkpoint else 'no'} checkpointing"
        f"{' but what the fitted schedule recomputes' if recompute else ''}"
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
    yield from _comparison(schedules, ideal, options.memory)
    yield ""
    yield "The ideal is all the work, divided by the ranks."
    yield f"Memory includes {options.bytes_per_parameter:g} bytes for each parameter."
    yield "torch's schedules share the blocks evenly, with the embedding and the head at the ends."
    yield "Those after 1F1B have two stages on each rank."
    if model.tied:
        exchange = as_time(2 * model.tied / settings["bandwidth"])
        yield (
            "The embedding is tied to the head, and memory includes both copies. No step includes "
            f"the exchange of their gradients, up to {exchange}."
        )
    if options.csv and not (options.no_recompute or options.checkpoint):
        yield "--csv implies --no-recompute, since torch's runtime would not recompute."
    yield ""
    head = len(model.layers) - 1
    heads = (
        f"layers {head}-{head + slices - 1} the head's slices"
        if slices
        else f"layer {head} the head"
    )
    yield f"The fitted cut. Layer 0 is the embedding, and {heads}."
    yield str(fitted)
    if gain >= WORTH_SPREADING:
        yield f"With --spread-output the step would be about {gain:.0%} shorter."
    yield from (f"Wrote {path}" for path in (options.csv, options.timeline) if path)


def _unused_levers(options: argparse.Namespace, recompute: bool) -> Iterator[str]:
    yield "more ranks"
    if not options.spread_output:
        yield "--spread-output"
    if not (recompute or options.checkpoint):
        yield "--checkpoint" if options.csv else "recomputation"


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
    names = "time", "bubble", "memory", "stages", "placement", "recompute"
    return {name: getattr(schedule, name) for name in names} | {"fits": _fits(schedule, memory)}


def _comparison(schedules: dict[str, Schedule], ideal: float, memory: int | None) -> list[str]:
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
    rows.append(["ideal", as_time(ideal), f"{ideal / fitted.time:.2f}", "", "", ""])
    lines = table(rows, left=1)
    if left_out:
        lines.append(f"Not possible with these layers and microbatches: {', '.join(left_out)}")
    return lines
