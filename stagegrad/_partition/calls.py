"""What a stage's part of a model is given, and what it hands to the next."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


def _nothing(layer: int) -> None:
    pass


class Task(NamedTuple):
    """One microbatch's way through a model: `finish(model(*args, **kwargs), target)`.

    An `nn.Sequential` has one argument, and each of its layers gets the keywords that it takes.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    finish: Callable[[Any, Any], Any]  # the loss, or what `predict` keeps; part of the last layer
    enter: Callable[[int], None] = _nothing  # told the number of each layer that is about to run
    host_copies: Sequence[tuple[Tensor, Tensor]] | None = None  # of inputs, on an accelerator
    wants_logits: bool = False  # whole ones, from an output layer that is spread


class Carried(NamedTuple):
    """All that crosses a cut for one microbatch."""

    tensors: tuple[Tensor, ...]
    note: str = ""  # Python values that the next stage needs
