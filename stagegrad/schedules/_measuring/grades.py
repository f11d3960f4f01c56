"""Finds the grades in which a layer can recompute, and give the gradients that it gives anyway."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stagegrad._partition.sandbox import random_state_kept
from stagegrad._partition.stashes import Stashes
from stagegrad._partition.trees import are_identical
from stagegrad._plan.meter import Meter
from stagegrad._torch import modules, operators
from stagegrad._torch.interception import running_checkpoint
from stagegrad._torch.tensors import version_of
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
    try:
        with random_state_kept(plain.device), _changes(parts, inputs) as changes, _Watch() as watch:
            outputs, gradients = plain.gradients(weights)
    except RuntimeError:  # a reentrant checkpoint refuses this
        return {}
    if changes or watch.is_left_alone or not gradients:
        return {}
    is_compiled = any(map(modules.is_compiled, parts))  # a policy sees no operators in it
    offered = {"cheap": watch.has_product, "matmuls": watch.has_attention}
    safe = {}
    for grade in [*(one for one in offered if offered[one] and not is_compiled), "all"]:
        trial = trial_in(grade)
        try:
            with random_state_kept(plain.device):
                found = trial.gradients(weights)
        except RuntimeError:  # it writes to its input, or to a result that would be kept
            continue
        if are_identical(outputs, found[0]) and all(map(_is_near, gradients, found[1])):
            safe[grade] = trial
    return safe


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
    generators = [value for value in values if isinstance(value, torch.Generator)]
    # A kernel may update statistics without moving their version.
    tensors = [one for one in values if isinstance(one, Tensor) and not one.requires_grad]

    def state() -> tuple[object, list[Tensor]]:
        plain = (
            pickle.dumps((random.getstate(), np.random.get_state())),
            [*map(version_of, weights)],
        )
        return plain, [*map(Tensor.clone, tensors), *(one.get_state() for one in generators)]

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
