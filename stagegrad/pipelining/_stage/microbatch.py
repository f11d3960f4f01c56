"""One microbatch's backward pass through one stage."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from stagegrad._api.split import Split
from stagegrad._engine import data_parallel
from stagegrad._engine.functions import rule_for
from stagegrad._engine.options import Options
from stagegrad._torch.tensors import tree_leaves
from stagegrad.pipelining._stage.side_channels import Anchor

Gradients: TypeAlias = tuple[Tensor | None, ...]


class Graph(NamedTuple):
    """Where a microbatch's backward pass through a stage starts, and where it is cut."""

    outputs: Any  # a tree of tensors or their edges
    gradients: Any  # of the outputs, in a tree like theirs
    loss: Any
    inputs: Sequence[Any]
    received: int  # how many of the inputs came from the previous stage

    @classmethod
    def of(cls, outputs: Any, gradients: Any, inputs: Sequence[Any], received: int) -> "Graph":
        """Take outputs without any gradients for the loss."""
        if gradients is None:
            return cls((), (), outputs, inputs, received)
        return cls(outputs, gradients, None, inputs, received)


class Microbatch:
    """A planned backward pass, cut at the inputs that the stage received.

    The other inputs came from the caller of the schedule: nobody waits for their gradients, so
    the weight pass runs through them and on into any graph behind them. A `whole` pass is only
    ever run by `finish`.
    """

    __slots__ = ("_cuts", "_given", "_seed_shapes", "backward")

    def __init__(
        self,
        module: nn.Module,
        graph: Graph,
        options: Options,
        *,
        whole: bool,
        anchor: Anchor | None = None,
    ) -> None:
        outputs, gradients, loss, inputs, received = graph
        self._cuts = [i for i in range(received) if _is_differentiable(inputs[i])]
        self._given = [
            weakref.ref(given)
            for given in inputs[received:]
            if _is_differentiable(given) and (given.is_leaf or given.retains_grad)
        ]
        roots, seeds = _seeded(outputs, gradients)
        self._seed_shapes = [seed.shape for seed in seeds if not seed.is_nested]
        roots += _losses(loss)
        cuts = [inputs[i] for i in self._cuts]
        if anchor is not None:
            roots, cuts = [*roots, anchor.root], [*cuts, anchor.leaf]
        # Each microbatch has receive buffers of its own, so its seeds stay as they are.
        options = options._replace(seeds_are_stable=True)
        seeds += [None] * (len(roots) - len(seeds))
        driver = data_parallel.Driver(module, whole)
        self.backward = Split(roots, cuts, seeds, options, driver).backward

    def signature(self, *, with_shapes: bool) -> object:
        """Return something cheap that differs when the graph is of another kind."""
        core = self.backward.core
        functions = {(kind.__qualname__, rule_for(kind)) for kind in self.backward.functions}
        return core.traits, core.stages_left, functions, with_shapes and self._seed_shapes

    def run_input_pass(self, inputs: Sequence[Any]) -> Gradients:
        """Return a gradient or None for each of `inputs`."""
        return self._align(self.backward.advance(1), inputs)

    def finish(self, reduce: bool, inputs: Sequence[Any] = ()) -> Gradients:
        """Do all that remains. With `inputs`, that includes the input pass."""
        try:
            data_parallel.request(self.backward, reduce)
            left = self.backward.core.stages_left
            collect = bool(inputs) and bool(self._cuts)
            gradients = self.backward.advance(left, collect=collect) if left else []
        finally:
            self.close()
        for reference in self._given:  # torch's stage drops these
            if (given := reference()) is not None:
                given.grad = None
        return self._align(gradients, inputs) if inputs else ()

    def close(self) -> None:
        """Free everything, and run nothing more."""
        self.backward.close()

    def _align(self, gradients: list[Tensor | None], inputs: Sequence[Any]) -> Gradients:
        aligned: list[Tensor | None] = [None] * len(inputs)
        for position, gradient in zip(self._cuts, gradients, strict=False):
            if gradient is not None:
                aligned[position] = _laid_out_like(inputs[position], gradient)
        return tuple(aligned)


def _is_differentiable(value: object) -> bool:
    # Newer torch keeps only the edge of an output that has been sent.
    return value.requires_grad if isinstance(value, Tensor) else isinstance(value, GradientEdge)


def _laid_out_like(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Give a gradient the layout that `.grad` would have."""
    if gradient.layout != torch.strided or gradient.stride() == tensor.stride():
        return gradient
    if tensor.is_contiguous() or type(gradient) is not Tensor:
        return gradient.contiguous()
    return torch.empty_like(tensor).copy_(gradient)


def _losses(loss: Any) -> list[Tensor]:
    losses = [leaf for leaf in tree_leaves(loss) if _is_differentiable(leaf)]
    for leaf in losses:
        if leaf.numel() != 1:
            raise RuntimeError(
                f"The loss has shape {tuple(leaf.shape)}. Make loss_fn return a scalar."
            )
    return losses


def _seeded(outputs: Any, gradients: Any) -> tuple[list[Any], list[Any]]:
    """Return the outputs that were sent a gradient, and those gradients."""
    pairs = list(_pairs(outputs, gradients))
    seeded = [pair for pair in pairs if pair[1] is not None]
    if pairs and not seeded:
        raise RuntimeError(
            "The stage's outputs require grad, but it received no gradient for any of them. Set "
            "requires_grad=True on the examples in its output_args and in the next stage's "
            "input_args, or leave those out."
        )
    return [output for output, _ in seeded], [gradient for _, gradient in seeded]


def _pairs(output: Any, gradient: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(output, Tensor | GradientEdge):
        if _is_differentiable(output):
            yield output, gradient
    elif isinstance(output, dict):
        for key, member in output.items():
            yield from _pairs(member, None if gradient is None else gradient[key])
    elif isinstance(output, tuple | list):
        members = [None] * len(output) if gradient is None else gradient
        for pair in zip(output, members, strict=True):
            yield from _pairs(*pair)
