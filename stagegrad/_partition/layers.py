"""What a pipeline needs to know of a kind of model."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Protocol

from torch import nn

from stagegrad.pipelining._runtime.peers import Peers


class Inputs(Protocol):
    """Turns a microbatch into the stages' arguments. It keeps no layer alive."""

    def __call__(self, x: Any, kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the first stage's arguments and every stage's keywords, or refuse them."""


class Layers(Protocol):
    """A model as a chain of layers."""

    count: int
    inputs: Inputs

    def users_of(self, name: str) -> Collection[int]:
        """Return the layers that need the model's parameter or buffer of this name."""

    def for_measuring(self) -> dict[str, Any]:
        """Return the `modules`, `x` and `kwargs` for `measure`."""

    def output_of(self, measured: Any) -> Any:
        """Return what the loss takes, given the result of the last module that is measured."""

    def parts(self, stages: Mapping[int, range], peers: Peers, count: int) -> dict[int, nn.Module]:
        """Return the module of each of this rank's stages, out of `count`. A collective."""

    def pieces(self, part: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        """Yield the modules that hold a part's state, by their names in the model."""

    def initialise(self, name: str, module: nn.Module) -> None:
        """Give a module's own tensors the values that a new one has, where that is known."""
