"""Divides a step's gradients by its number of microbatches, and nothing else.

torch has each stage divide all of `.grad`. That divides an earlier step's gradient again, and
a weight that two stages share twice. So what is there beforehand is multiplied first, which
needs no second copy, and a shared weight is divided by the last of its stages to finish.
"""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor, nn

from stagegrad._torch import sharded_state


class Scaling:
    """The scaling of one step on one rank."""

    def __init__(self, modules: Iterable[nn.Module], microbatches: int) -> None:
        parameters = [p for module in modules for p in sharded_state.trained_parameters(module)]
        self._microbatches = microbatches
        self._unfinished_stages = Counter(map(id, parameters))
        self._multiplied = {id(p): p for p in parameters if p.grad is not None}
        for gradient in _gradients(self._multiplied.values()):
            gradient.mul_(microbatches)

    def finish(self, module: nn.Module, divisor: int) -> None:
        """Divide the gradients of a stage that is done, unless another still adds to them."""
        due = []
        for parameter in sharded_state.trained_parameters(module):
            self._unfinished_stages[id(parameter)] -= 1
            if self._unfinished_stages[id(parameter)] <= 0:
                self._multiplied.pop(id(parameter), None)
                due.append(parameter)
        for gradient in _gradients(due):
            gradient.div_(divisor)

    def close(self) -> None:
        """Undo the multiplication where no stage did, because the step failed or put that off."""
        for gradient in _gradients(self._multiplied.values()):
            gradient.div_(self._microbatches)
        self._multiplied.clear()


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
