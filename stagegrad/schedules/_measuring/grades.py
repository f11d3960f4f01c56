"""Finds the grades in which a layer can recompute, and give the gradients that it gives anyway."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from stagegrad._partition.recomputation import has_only_recorders
from stagegrad._partition.sandbox import random_state_kept
from stagegrad._partition.stashes import Stashes
from stagegrad._partition.trees import are_identical
from stagegrad._plan.meter import Meter
from stagegrad._torch import modules, operators
from stagegrad._torch.interception import running_checkpoint
from stagegrad.schedules._measuring.trial import Trial

_NOISE = 0.01  # that a backward kernel's atomic additions may give a gradient, by its norm
_SPREADS = 4  # of the difference between two plain runs
# Collectives, and a cross-entropy, which a pipeline weighs in the forward pass only.
_RUN_ONCE = ("c10d::", "aten::nll_loss")


def candidate_grades(layer: nn.Module, inputs: Any, plain: Trial) -> tuple[str, ...]:
    """Return the grades that are worth a trial. The layer has run, so its caches are filled."""
    parts = list(layer.modules())
    if modules.count_call_hooks(None) or any(map(_is_left_alone, parts)):
        return ()
    with random_state_kept(plain.device), _changes(parts, inputs) as changes, _Watch() as watch:
        plain.output()
    if changes or watch.is_left_alone:
        return ()
    is_compiled = any(map(modules.is_compiled, parts))  # a policy sees no operators in it
    offered = {"cheap": watch.has_product, "matmuls": watch.has_attention}
    return *(one for one in offered if offered[one] and not is_compiled), "all"


def safe_grades(
    layer: nn.Module, grades: Sequence[str], trial_in: Callable[[str], Trial]
) -> dict[str, Trial]:
    """Return those of the grades that change no result, each with its trial."""
    weights, plain = [one for one in layer.parameters() if one.requires_grad], trial_in("none")
    if not (
        grades and (wanted := _results(plain, weights)) and (found := _results(plain, weights))
    ):
        return {}
    # A gradient that should be zero, as a key's bias has, is nothing but noise.
    slacks = [
        _NOISE * _distance(one, 0) + _SPREADS * _distance(one, other)
        for one, other in zip(wanted[1], found[1], strict=True)
    ]
    safe = {}
    for grade in grades:
        del found  # it is as large as the weights
        found = _results(trial := trial_in(grade), weights)
        if not found or not are_identical(wanted[0], found[0]):
            continue
        if all(map(_is_near, wanted[1], found[1], slacks)):
            safe[grade] = trial
    return safe


def _results(
    trial: Trial, weights: Sequence[Tensor]
) -> tuple[list[Tensor], Sequence[Tensor | None]] | None:
    """Return the outputs and the gradients, if there are any."""
    try:
        with random_state_kept(trial.device):
            outputs, gradients = trial.gradients(weights)
    except Exception:  # from a reentrant checkpoint, or a write to what would be kept
        return None
    return (outputs, gradients) if gradients else None


def _is_left_alone(part: nn.Module) -> bool:
    has_hooks = modules.has_call_hooks(part) and not has_only_recorders(part)
    return has_hooks or isinstance(part, torch.jit.ScriptModule)


def _is_near(wanted: Tensor | None, found: Tensor | None, slack: float) -> bool:
    return (wanted is None) == (found is None) and _distance(wanted, found) <= slack


def _distance(wanted: Tensor | None, found: Tensor | float | None) -> float:
    """Return the norm of the difference. What overflows anyway, as float16 may, is left out."""
    if wanted is None or found is None:
        return 0.0
    difference = wanted - found if isinstance(found, Tensor) else wanted
    if not wanted.is_sparse:
        difference = difference.where(wanted.isfinite(), 0)
    return float(difference.to(torch.promote_types(wanted.dtype, torch.float32)).norm())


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
        held += map(Generator.get_state, generators)
        return pickle.dumps((random.getstate(), np.random.get_state())), held

    found: list[object] = []
    drawn, held = state()
    before = drawn, [one.detach().clone() for one in held]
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
