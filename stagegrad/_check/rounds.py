"""The runs that make up one check, and the order in which they are tried."""

import dataclasses
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stagegrad._api.split import WeightPass
from stagegrad._check.report import Outcome, Report, compare, has_doubts, steady_gradients
from stagegrad._check.runs import SEED, CheckedRun, sandbox_for
from stagegrad._partition.sandbox import Sandbox

# No power of two, so that rounding errors come out differently.
_OTHER_SCALE = 1.2345678


def _unsplit(fn: Callable[[], Any], scale: float = 1) -> Outcome:
    with sandbox_for(fn) as (sandbox, known):
        return CheckedRun(fn, sandbox, known).run_unsplit(scale)


def _split(fn: Callable[[], Any]) -> Outcome:
    with sandbox_for(fn) as (sandbox, known):
        return CheckedRun(fn, sandbox, known).run_split()


def _interleaved(fn: Callable[[], Any]) -> Outcome:
    """Run B, another microbatch's F and B, and then W, as a zero-bubble schedule does."""
    others: list[WeightPass] = []

    def run_another() -> None:
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(SEED + 1)
        with Sandbox() as interlude:
            for leaf in sandbox.leaves():
                interlude.set_aside(leaf)
            others.append(CheckedRun(fn, sandbox, known, SEED + 2).plan_split().run()[1])

    with sandbox_for(fn) as (sandbox, known):
        outcome = CheckedRun(fn, sandbox, known).run_split(run_another)
        if outcome.error is None:
            try:
                others[0].finish()  # a Function may keep a queue, which must be left empty
            except Exception as error:
                outcome.error = error
    if isinstance(outcome.error, StopIteration):
        raise outcome.error
    return outcome


def judge(fn: Callable[[], Any], tolerance: float | None) -> Report:
    """Return the report of the first run that goes wrong, or else of the plain split one."""
    unsplit, split = _unsplit(fn), _split(fn)
    report = compare(unsplit, split, tolerance)
    if not report.ok:
        return report
    try:
        interleaved = _interleaved(fn)
        steady: set[str] = set()
        if has_doubts(unsplit, split, tolerance) or has_doubts(unsplit, interleaved, tolerance):
            steady = steady_gradients(unsplit, _unsplit(fn, _OTHER_SCALE), _OTHER_SCALE, tolerance)
    except StopIteration:
        note = "fn ran out of data after two calls, so two passes were not tried at once."
        return dataclasses.replace(report, _note=note)
    report = compare(unsplit, split, tolerance, steady)
    if not report.ok or (second := compare(unsplit, interleaved, tolerance, steady)).ok:
        return report
    note = (
        "This goes wrong only when another microbatch runs between B and W. Look for a buffer or "
        "other state that the microbatches share, and keep it on ctx."
    )
    return dataclasses.replace(second, _note=note)
