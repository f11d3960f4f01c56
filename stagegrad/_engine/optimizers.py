"""Guards around every optimizer's step, for the passes that wait and those that were dropped."""

import functools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stagegrad._engine.core import has_open_passes

# By id, the weights whose gradients went with a weight pass that was dropped unfinished.
_incomplete: dict[int, weakref.ref[Tensor]] = {}


def refuse_next_step(weights: Iterable[Tensor]) -> None:
    """Make the next step over any of these weights raise."""
    for weight in weights:
        _incomplete[id(weight)] = weakref.ref(weight, functools.partial(_forget, id(weight)))


def _forget(key: int, _: object) -> None:
    _incomplete.pop(key, None)


def _check_gradients(optimizer: Optimizer) -> None:
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    if count := sum(_incomplete.pop(id(weight), None) is not None for weight in weights):
        raise RuntimeError(
            f"The gradients of {count} of this optimizer's parameters are incomplete, because a "
            "weight pass was dropped unfinished. Call finish() on the second result of each "
            "split_backward, or close() to discard its gradients on purpose."
        )


def _on_step(optimizer: Optimizer, *arguments: object) -> None:
    if _incomplete:
        _check_gradients(optimizer)
    # A fused step, and any that writes through `.data`, moves no version counter. A weight pass
    # that read the new weights would then be wrong in silence.
    # A compiled step moves the counters by itself.
    if torch.compiler.is_compiling() or not has_open_passes():
        return
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    increment_version([weight for weight in weights if weight.grad is not None])


@functools.cache
def watch_steps() -> None:
    """Hook every optimizer, for good: another thread may be going through the hooks."""
    # A step may clear the gradients, and its closure may make them.
    register_optimizer_step_pre_hook(_on_step)
    register_optimizer_step_post_hook(_on_step)
