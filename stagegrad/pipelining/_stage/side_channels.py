"""Makes every `@in_order` Function of a stage run in B.

Such a Function keeps state outside the graph, so another stage or the next microbatch may
depend on its backward having run. The engine runs it no later than any in-order node that
came before it. So one is added that comes before all, and whose gradient B is asked for.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from stagegrad._engine.functions import in_order
from stagegrad._torch.nodes import make_oldest


@in_order
class _First(Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class Anchor(NamedTuple):
    """A root and an input to add to a pass. It saves nothing, so every pass can use the same."""

    root: Tensor
    leaf: Tensor

    @classmethod
    def make(cls) -> "Anchor":
        """Call this before the forward passes, so that none of their nodes has the number 0."""
        with torch.inference_mode(False), torch.enable_grad():
            leaf = torch.zeros((), device="cpu", requires_grad=True)
            root = _First.apply(leaf)  # type: ignore[no-untyped-call]
        make_oldest(root.grad_fn)
        return cls(root, leaf)
