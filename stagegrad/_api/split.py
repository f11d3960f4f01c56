"""split_backward: the input gradients now, the weight gradients later."""

import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from stagegrad._engine import optimizers, planning
from stagegrad._engine.arguments import Roots, Targets, is_edge, to_flag, to_limit, to_list
from stagegrad._engine.data_parallel import Driver
from stagegrad._engine.options import Options
from stagegrad._engine.overrides import unwrap_all
from stagegrad._engine.passes import Pass
from stagegrad._plan.plan import Plan
from stagegrad._torch.tensors import tree_leaves


class WeightPass:
    """What is left of a backward pass once the input gradients are known.

    It accumulates into the `.grad` of every other leaf in the graph. Iterating
    does one parameter at a time, last layer first, and yields each once its
    `.grad` is final, so that it may be reduced or updated at once. Dropping the pass
    unfinished loses gradients, so it warns, and the next optimizer step over those
    parameters raises. Only `split_backward` makes one.
    """

    __slots__ = ("__weakref__", "_failure", "_input_count", "_pass", "_unyielded")

    def __init__(self, backward: Pass, input_count: int) -> None:
        self._pass = backward
        self._input_count = input_count
        self._unyielded: deque[Any] | None = None  # listed when iteration starts
        self._failure: str | None = None  # not the error, whose traceback holds tensors

    def finish(self) -> None:
        """Do all the work that remains.

        Raises:
            RuntimeError: If an earlier call failed, since gradients are then missing.
        """
        self._refuse_if_failed()
        if left := self._pass.core.stages_left:
            self._advance(left)
        self._unyielded = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tensor:
        self._refuse_if_failed()
        core = self._pass.core
        if self._unyielded is None:
            self._unyielded = deque(core.leaves(self._input_count) if core.stages_left else ())
        if not self._unyielded:
            raise StopIteration
        if left := core.stages_left:
            waits = any(observer.withholds_gradients for observer in self._pass.observers)
            self._advance(left if waits else 1)
        parameter: Tensor = self._unyielded.popleft()
        return parameter

    def _advance(self, stages: int) -> None:
        try:
            self._pass.advance(stages, collect=False)
        except BaseException as error:
            if not self._pass.core.stages_left:
                self._unyielded = deque()
                self._failure = type(error).__name__
            raise

    def _refuse_if_failed(self) -> None:
        if self._failure is not None:
            raise RuntimeError(
                f"This weight pass failed earlier, with {self._failure}, so some of its gradients "
                "are missing and it cannot go on. Zero the gradients, and run the forward and "
                "backward passes again."
            )

    def __copy__(self) -> Self:
        # A second object would close the pass when it was dropped.
        return self

    def __len__(self) -> int:
        """Return the number of parameters left."""
        return self._pass.core.stages_left if self._unyielded is None else len(self._unyielded)

    def close(self) -> None:
        """Discard the work that remains, and free all that was held for it."""
        self._pass.close()
        self._unyielded = deque()

    @property
    def plan(self) -> Plan:
        """The work that remains, with a stage per parameter. Runs nothing."""
        return Plan(self._pass, [])

    def __del__(self) -> None:
        if hasattr(self, "_pass") and (left := self._pass.core.stages_left):
            lost: list[Any] = self._pass.core.leaves(self._input_count)[-left:]
            optimizers.refuse_next_step(lost)
            self.close()
            warnings.warn(
                f"A weight pass was dropped unfinished, and the gradients of {left} parameter(s) "
                "are lost. Call finish() to accumulate them, or close() to discard them.",
                RuntimeWarning,
                stacklevel=2,
            )


def needs_gradient(entry: object, name: str) -> bool:
    """Whether `split_backward` takes an entry of its outputs or inputs, or skips it."""
    if isinstance(entry, Tensor):
        return entry.requires_grad
    if is_edge(entry):
        return True
    if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(entry)):
        raise TypeError(
            f"{name} is a {type(entry).__name__} that holds tensors which require grad, and "
            "skipping it would lose their gradients. Pass a flat sequence."
        )
    return False


class Split:
    """A backward pass that is planned, and will be cut at the inputs."""

    def __init__(
        self,
        outputs: Any,
        inputs: Any,
        grad_outputs: Any,
        options: Options,
        driver: Driver | None = None,
    ) -> None:
        options = options._replace(weight_pass=True, allow_reentrant=True)
        roots = Roots.parse(outputs, grad_outputs, "outputs", "grad_outputs", needs_gradient)
        inputs = unwrap_all(to_list(inputs, "inputs"))
        self._size = len(inputs)
        self._kept = [i for i, entry in enumerate(inputs) if needs_gradient(entry, f"inputs[{i}]")]
        targets = Targets.single_stage(((i, inputs[i]) for i in self._kept), "inputs")
        self.backward = planning.plan(roots, targets, options, driver).seed(roots)
        if len(self._kept) < len(inputs):  # such as token ids, which W reads too
            tensors = (x for x in tree_leaves(inputs) if isinstance(x, Tensor))
            self.backward.mark_inputs(x for x in tensors if not x.requires_grad)

    def run(self) -> tuple[tuple[Tensor | None, ...], WeightPass]:
        """Run the input pass."""
        aligned: list[Tensor | None] = [None] * self._size
        for position, gradient in zip(self._kept, self.backward.advance(1), strict=True):
            aligned[position] = gradient
        return tuple(aligned), WeightPass(self.backward, len(self._kept))


def split_backward(
    outputs: Tensor | Sequence[Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    *,
    fuse: bool = False,
    hold_limit: int | None = None,
) -> tuple[tuple[Tensor | None, ...], WeightPass]:
    """Compute the gradients of `inputs` now, and leave those of the weights for later.

    Entries of `outputs` and `inputs` that are not tensors, or need no gradient, are
    skipped. The inputs' `.grad` is left alone, and so is the graph behind them. An input
    or a seed that the weight pass reads is copied, so its buffer may be reused at once.

    Args:
        outputs: What the stage returned, or the loss.
        inputs: What the stage was given.
        grad_outputs: The gradient of each output. None stands for ones.
        fuse: Where it is sound, add a matmul's weight gradient straight into an
            existing `.grad`. That is faster, but rounds differently.
        hold_limit: The most bytes that may wait for the weight pass. Weight gradients that
            do not fit are computed and accumulated now.

    Returns:
        A tuple with each input's gradient or None, and the weight pass. Call its
        `finish()`, or iterate over it.
    """
    options = Options(fuse=to_flag(fuse, "fuse"), hold_limit=to_limit(hold_limit, "hold_limit"))
    return Split(outputs, inputs, grad_outputs, options).run()
