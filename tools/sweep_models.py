"""Cuts each architecture of the installed `transformers` after every layer, and checks the result.

    python tools/sweep_models.py [--every N] [TYPE ...]

Each is built tiny, in training mode, and trained on its own loss for two batches of different
lengths. The loss and every gradient are compared with the uncut model's, under the same random
draws. The parts run one after another in one process, which is forked for each architecture.
"""

import argparse
import collections
import copy
import logging
import multiprocessing
import resource
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import transformers
from tiny_models import TASKS, architectures, batches, models

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support import cuts  # type: ignore[import-not-found]

from stagegrad._partition.layers import cut_model

_CPU_SECONDS = 40
_OUTCOMES = "exact", "refused", "wrong", "failed", "not built"


def _uncut_loss(model: Any, batch: dict[str, Any], errors: list[Exception]) -> Any:
    """Return a batch's loss and leave its gradients, or return None if they are not finite."""
    model.zero_grad()
    cuts.seed_everything()
    try:
        (loss := model(**copy.deepcopy(batch)).loss).backward()
    except Exception as error:
        errors.append(error)
        return None
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    return loss.detach() if all(one.isfinite().all() for one in (loss, *gradients)) else None


def _difference(model: Any, loss: torch.Tensor, twin: Any, wanted: torch.Tensor) -> str:
    if not loss.isclose(wanted, rtol=1e-5):
        return f"the loss is {float(loss)}, not {float(wanted)}"
    scale = max(float(one.grad.norm()) for one in twin.parameters() if one.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        found, want = (torch.zeros_like(w) if w.grad is None else w.grad for w in (ours, theirs))
        if not (found - want).norm() <= 1e-4 * want.norm() + 1e-7 * scale:
            return f"the gradient of {name}"
    return ""


def _check(kind: str, pipe: Connection) -> tuple[str, str]:
    task, errors = architectures()[kind][0], list[Exception]()
    found = (
        (model, cases)
        for model in models(kind, errors)
        for cases in zip(batches(model, task, 12), batches(model, task, 9), strict=True)
        if _uncut_loss(copy.deepcopy(model), cases[0], errors) is not None
    )
    model, cases = next(found, (None, ({}, {})))
    causes = " | ".join(dict.fromkeys(f"{type(one).__name__}: {one}"[:160] for one in errors))
    if model is None:
        return "not built", " ".join(causes.split())
    pipe.send(("failed", "it ran out of time, or crashed"))
    twin = copy.deepcopy(model)
    try:
        layers = cut_model(model, cuts.task_of(**cases[0]), cuts.CPU)
        parts = cuts.parts_of(layers)
    except ValueError as error:
        return "refused", str(error)
    for batch in cases:
        if (wanted := _uncut_loss(twin, batch, errors)) is None:
            continue  # the model takes only one length
        model.zero_grad()
        cuts.seed_everything()
        loss, _ = cuts.chained(parts, cuts.task_of(**copy.deepcopy(batch)))
        if difference := _difference(model, loss.detach(), twin, wanted):
            return "wrong", difference
    is_text = task == "vision-language" and "pixel_values" not in cases[0]
    return "exact", f"{layers.count} layers" + f", without images, because of {causes!r}" * is_text


def _child(kind: str, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        pipe.send(_check(kind, pipe))
    except Exception as error:
        pipe.send(("failed", f"{type(error).__name__}: {error}"))


def _outcome(kind: str) -> tuple[str, str]:
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe(duplex=False)
    (child := fork.Process(target=_child, args=(kind, theirs))).start()
    theirs.close()
    outcome = "not built", "it ran out of time"
    try:
        while True:
            outcome = ours.recv()
    except EOFError:
        child.join()
    return outcome


def main() -> int:
    """Print each architecture's outcome and a table of counts. Fail if any is wrong or fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="TYPE", help="such as llama; by default all")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only each Nth")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    transformers.AutoModel.from_config(transformers.LlamaConfig(num_hidden_layers=0, vocab_size=8))
    known, counts = architectures(), collections.Counter[tuple[str, str]]()
    for kind in options.kinds or list(known)[:: options.every]:
        outcome, remark = _outcome(kind)
        counts[known[kind][0], outcome] += 1
        print(f"{kind:32} {known[kind][0]:21} {outcome:10} {remark[:350]}".strip(), flush=True)
    print(f"\ntransformers {transformers.__version__}\n\n| Task | {' | '.join(_OUTCOMES)} |")
    for task in TASKS:
        print(f"| {task} | {' | '.join(str(counts[task, outcome]) for outcome in _OUTCOMES)} |")
    return int(any(outcome in ("wrong", "failed") for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main())
