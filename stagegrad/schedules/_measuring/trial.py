"""One layer's passes over one microbatch, with a pause after each."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stagegrad._api.split import Split
from stagegrad._engine.arguments import to_flag
from stagegrad._engine.options import Options
from stagegrad._partition.trees import detached, tensors_in
from stagegrad._torch.dispatch import without_autocast
from stagegrad._torch.tensors import tree_map_only


class Trial:
    """Runs a layer as a stage would. Its generators pause where a gauge is to be read."""

    def __init__(
        self, forward: Callable[[Any], Any], inputs: Any, device: torch.device, fuse: bool = False
    ) -> None:
        self._forward, self._inputs = forward, inputs
        self._options = Options(fuse=to_flag(fuse, "fuse"), seeds_are_stable=True)
        self.device = device
        self.has_input_pass = self.has_weight_pass = False

    def output(self) -> Any:
        """Return the layer's output, cut off from its graph."""
        return detached(self._run(self._fresh_inputs()[0]), self.device)

    def split(self) -> Iterator[None]:
        """Pause before and after F, before and after B, and after W."""
        inputs, edges = self._fresh_inputs()
        yield
        outputs = self._run(inputs)
        yield
        roots, seeds = _seeded(outputs)
        yield
        if not roots:
            del inputs, outputs
            yield from (None, None)
            return
        with without_autocast():
            gradients, rest = Split(roots, edges, seeds, self._options).run()
        self.has_input_pass, self.has_weight_pass = bool(edges), len(rest) > 0
        del inputs, outputs, roots, seeds, gradients  # a stage has sent or dropped these
        try:
            yield
            with without_autocast():
                rest.finish()
        finally:
            rest.close()
        yield

    def whole(self) -> Iterator[None]:
        """Pause after F, and after a backward pass that is not split."""
        outputs = self._run(inputs := self._fresh_inputs()[0])
        yield
        roots, seeds = _seeded(outputs)
        if roots:
            with without_autocast():
                torch.autograd.backward(roots, seeds)
        del inputs, outputs, roots, seeds
        yield
        for leaf in tensors_in(self._inputs):
            leaf.grad = None

    def gradients(self, weights: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """Return the outputs, and the gradients of the inputs and of the weights."""
        inputs, edges = self._fresh_inputs()
        outputs = tensors_in(self._run(inputs))
        roots, targets = [one for one in outputs if one.requires_grad], [*edges, *weights]
        seeds = [root.detach().clone() for root in roots]  # ones would vanish in a norm
        found: Sequence[Tensor | None] = ()
        if roots and targets:
            with without_autocast():
                found = torch.autograd.grad(roots, targets, seeds, allow_unused=True)
        return [one.detach() for one in outputs], found

    def _fresh_inputs(self) -> tuple[Any, list[Any]]:
        # Copies, because the layer may write to them, and so that it is seen whether W keeps them.
        inputs = tree_map_only(Tensor, Tensor.clone, self._inputs)
        needy = [tensor for tensor in tensors_in(inputs) if tensor.requires_grad]
        edges: list[GradientEdge] = [get_gradient_edge(tensor) for tensor in needy]
        return inputs, edges

    def _run(self, inputs: Any) -> Any:
        outputs = self._forward(inputs)
        torch.clear_autocast_cache()  # as a stage does; the graph keeps the casts that it saved
        return outputs


def _seeded(outputs: Any) -> tuple[list[Tensor], list[Tensor]]:
    roots = [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]
    return roots, [torch.ones_like(root) for root in roots]


class Reading(NamedTuple):
    """Bytes at one of a trial's pauses, over those at its start."""

    held: int
    peak: int  # since the pause before


class Sizes(NamedTuple):
    """The sizes of a `Cost` that take a run to find."""

    held_after_forward: int
    held_after_input: int
    transient: int

    @classmethod
    def of(cls, split: Sequence[Reading], whole: Sequence[Reading]) -> "Sizes":
        """Work them out from the readings of `Trial.split` and `Trial.whole`."""
        start, forward, _, input_pass, weight_pass = split
        transient = max(
            forward.peak - forward.held,
            input_pass.peak - max(forward.held, input_pass.held),
            weight_pass.peak - input_pass.held,
            whole[1].peak - whole[0].held,
        )
        return cls(max(0, forward.held - start.held), max(0, input_pass.held), max(0, transient))
