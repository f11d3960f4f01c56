"""Refuses the step of an optimizer that would not train a rank's weights as the uncut model's."""

import functools
import weakref
from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stagegrad.pipelining._training.storage.names import plain
from stagegrad.pipelining._training.storage.rows import Place

# By name, since other libraries have classes of their own for these.
_PER_WEIGHT = frozenset({"Adafactor", "Muon"})  # an element's step depends on all of its weight
_PER_MODEL = frozenset({"LBFGS"})  # and here on all the weights

_guards: weakref.WeakSet["OptimizerGuard"] = weakref.WeakSet()


class OptimizerGuard:
    """Checks the steps over a rank's weights for as long as it lives."""

    def __init__(
        self, weights: Iterable[tuple[str, Tensor]], places: Mapping[str, Place], ranks: int
    ) -> None:
        self._weights = {weight: places.get(plain(name)) for name, weight in weights}
        self._ranks = ranks
        if places or ranks > 1:
            _watch_steps()
            _guards.add(self)

    def check(self, kind: str, weight: Tensor) -> None:
        """Raise unless such an optimizer would treat the weight as in the uncut model."""
        if weight not in self._weights or not weight.requires_grad:
            return
        if kind in _PER_MODEL and self._ranks > 1:
            raise RuntimeError(
                f"{kind} takes its step from all of a model's gradients at once, and each of the "
                f"{self._ranks} ranks has only some. Use an optimizer that treats each weight by "
                "itself, such as AdamW."
            )
        # A slice of a tied weight is overwritten with its rows of the whole.
        if kind in _PER_WEIGHT and (place := self._weights[weight]) and not place.is_copy:
            raise RuntimeError(
                f"{place.name} is spread over slices, and {kind} would treat each as a weight of "
                "its own. Give the slices an elementwise optimizer such as AdamW, or leave "
                "spread_output out."
            )


def _on_step(optimizer: Optimizer, *_: object) -> None:
    for kind in type(optimizer).__mro__:
        if kind.__name__ in _PER_WEIGHT or kind.__name__ in _PER_MODEL:
            for guard in _guards:
                for group in optimizer.param_groups:
                    for weight in group["params"]:
                        guard.check(kind.__name__, weight)


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_on_step)
