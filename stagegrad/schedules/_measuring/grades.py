"""Finds the grades in which a layer can recompute, and give the gradients that it gives anyway."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from stagegrad._partition.sandbox import random_state_kept
from stagegrad._partition.stashes import Stashes
from stagegrad._partition.trees import are_identical
from stagegrad._plan.meter import Meter
from stagegrad._torch import modules, operators
from stagegrad._torch.interception import running_checkpoint
from stagegrad.schedules._measuring.trial import Trial

_NOISE = 0.01  # that a backward kernel's atomic additions may give a gradient, by its norm
# Collectives, and a cross-entropy, which a pipeline weighs in the forward pass only.
_RUN_ONCE = ("c10d::", "aten::nll_loss")


def safe_grades(
    layer: nn.Module, inputs: Any, trial_in: Callable[[str], Trial]
) -> dict[str, Trial]:
    """Return each grade with its trial. The layer has run before, so its caches are filled."""
    parts, plain = list(layer.modules()), trial_in("none")
    if modules.count_call_hooks(None) or any(map(_is_left_alone, parts)):
        return {}
    weights = [weight for weight in layer.parameters() if weight.requires_grad]
    with random_state_kept(plain.device), _changes(parts, inputs) as changes, _Watch() as watch:
        plain.output()
    if changes or watch.is_left_alone or not (wanted := _results(plain, weights)):
        return {}
    is_compiled = any(map(modules.is_compiled, parts))  # a policy sees no operators in it
    offered = {"cheap": watch.has_product, "matmuls": watch.has_attention}
    safe = {}
    for grade in [*(one for one in offered if offered[one] and not is_compiled), "all"]:
        found = _results(trial := trial_in(grade), weights)
        if found and are_identical(wanted[0], found[0]) and all(map(_is_near, wanted[1], found[1])):
            safe[grade] = trial
    return safe


def _results(
    trial: Trial, weights: Sequence[Tensor]
) -> tuple[list[Tensor], Sequence[Tensor | None]] | None:
    """Return the outputs and the gradients, if there are any."""
    try:
        with random_state_kept(trial.device):
            outputs, gradients = trial.gradients(weights)
    except RuntimeError:  # from a reentrant checkpoint, or a write to what would be kept
        return None
    return (outputs, gradients) if gradients else None


def _is_left_alone(part: nn.Module) -> bool:
    return modules.has_call_hooks(part) or isinstance(part, torch.jit.ScriptModule)


def _is_near(wanted: Tensor | None, found: Tensor | None) -> bool:
    if wanted is None or found is None:
        return wanted is found
    return bool((found - wanted).norm() <= _NOISE * wanted.norm())


@contextlib.contextmanager
def _changes(parts: list[nn.Module], inputs: Any) -> Iterator[list[object]]:
    """Yield a list that afterwards has all that was changed, but for torch's generators."""
    stashes = list(Stashes(parts, inputs))
    values = [value for stash in stashes for value in stash.contents().values()]
    weights = [weight for part in parts for weight in part.parameters(recurse=False)]
    generators = [value for value in values if isinstance(value, Generator)]
    tensors = [*weights, *(value for value in values if isinstance(value, Tensor))]

    def state() -> tuple[bytes, list[Tensor]]:
        # Values, since a kernel may write without moving a version. A layer may fill `.grad` too.
        held = [*tensors, *(weight.grad for weight in weights if weight.grad is not None)]
        copies = [one.detach().clone() for one in (*held, *map(Generator.get_state, generators))]
        return pickle.dumps((random.getstate(), np.random.get_state())), copies

    found: list[object] = []
    before = state()
    yield found
    after = state()
    found += (stash for stash in stashes if stash.has_changed())
    if before[0] != after[0] or not are_identical(before[1], after[1]):
        found.append(after)


class _Watch(Meter):
    """Notes the kinds of operator that run."""

    has_product = has_attention = is_left_alone = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operators.schema_name(func)
        self.has_product |= operators.is_product(name)
        self.has_attention |= operators.is_attention(func)
        self.is_left_alone |= running_checkpoint() is not None or name.startswith(_RUN_ONCE)
        return func(*args, **kwargs or {})
