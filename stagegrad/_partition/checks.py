"""Runs each layer as a stage of its own, to see that a plan gives the uncut model's result."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from stagegrad._partition import chain
from stagegrad._partition.blanks import ANOTHER_PATH, CutError
from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.draws import host_state
from stagegrad._partition.notes import leaves_of, tensors_of
from stagegrad._partition.plan import Plan
from stagegrad._partition.signatures import call_layer
from stagegrad._partition.skeleton import Skeleton
from stagegrad._partition.stashes import Stashes
from stagegrad._partition.tape import MARK
from stagegrad._partition.trial import Trial, TrialRun, with_own_inputs
from stagegrad._torch.dispatch import FakeTensor

_DIFFERS = (
    "its result changes when it is cut. The usual cause is two views of one tensor, of which a "
    "later block writes to one"
)
_STALE = (
    "one layer reads {!r}, a number that another changes, so its stage would keep the old value. "
    "Change it before the first block, or outside the model"
)
_REPEATED = (
    "the code between its blocks changes {!r} in a container that the stages of a rank share, so "
    "each would change it again. Keep it in an attribute of the model"
)
_SPARSE = (
    "a sparse tensor that depends on its weights passes between layers, and would arrive dense. "
    "Pass its indices and values, and make it again where it is used"
)
_Key = tuple[int, Any]  # a stash's place, and the key in it


class _Drawn(BaseException):
    """A replay has drawn from Python's or numpy's generator."""


class _Unreadable:
    """Takes the place of a number that a stage must not read."""

    def __eq__(self, other: object) -> bool:
        raise TypeError

    def __bool__(self) -> bool:
        raise TypeError


class Expected:
    """What the uncut model gives: the sum of each tensor, since the tensors may be large."""

    def __init__(self, output: Any, result: Any) -> None:
        self._outputs = len(_sums(tensors_of(output)))
        self._figures = _sums([tensors_of(output), result])
        self._slack: list[float] = []  # by how much each may be off

    def allows(self, output: Any, result: Any) -> bool:
        """Whether another run gives the same."""
        pairs = itertools.zip_longest(self._distances(output, result), self._slack, fillvalue=0.0)
        return all(distance <= slack for distance, slack in pairs)

    def allow_for_noise(self, skeleton: Skeleton, plan: Plan, task: Task) -> bool:
        """Run the uncut model again, and return whether its output can be checked at all."""
        trial = Trial(skeleton)
        with trial.running(own := with_own_inputs(task)):
            run = TrialRun(trial, plan, range(plan.count), None, own)
            result = run.run()
            noise = self._distances(run.output, result)
        if plan.device.type == "cpu":  # a loss may count its calls, or report the time
            self._slack = [math.inf if distance else 0.0 for distance in noise]
            return not any(noise[: self._outputs])
        # An accelerator's kernels may add up in any order.
        sizes = (abs(figure) if math.isfinite(figure) else 0.0 for figure in self._figures)
        self._slack = [16 * one + 1e-4 * size for one, size in zip(noise, sizes, strict=False)]
        return True

    def _distances(self, output: Any, result: Any) -> list[float]:
        found = _sums([tensors_of(output), result])
        if len(found) != len(self._figures):
            return [math.inf] * (len(self._figures) + 1)
        pairs = zip(found, self._figures, strict=True)
        return [0.0 if repr(one) == repr(other) else abs(one - other) for one, other in pairs]


def problem_of(skeleton: Skeleton, plan: Plan, task: Task, expected: Expected) -> str | None:
    """Return what goes wrong, if anything does. Notes in the plan whether its replays draw."""
    check = _Check(skeleton, plan, task, expected)
    try:
        problem = check.run()
    except _Drawn:
        plan.draws = plan.varies = True
        return problem_of(skeleton, plan, task, expected)
    if problem is not None:
        return problem
    # A counter does no harm in one microbatch, so it is looked for.
    changed = set[_Key]().union(*check.numbers)
    if changed and _Check(skeleton, plan, task, expected).run([changed - k for k in check.numbers]):
        return _STALE.format(", ".join(sorted({str(key) for _, key in changed})[:4]))
    if check.shared and _Check(skeleton, plan, task, expected).run(is_one_rank=True):
        return _REPEATED.format(check.shared[0])
    return None


class _Check:
    """One microbatch through all the stages."""

    def __init__(self, skeleton: Skeleton, plan: Plan, task: Task, expected: Expected) -> None:
        self._trial, self._plan, self._task, self._expected = Trial(skeleton), plan, task, expected
        self.numbers: list[set[_Key]] = []  # that each stage changes
        self.shared: list[Any] = []  # the keys that change in containers other than modules

    def run(self, hidden: list[set[_Key]] | None = None, is_one_rank: bool = False) -> str | None:
        """Return what goes wrong if each stage must not read its `hidden` numbers."""
        plan, layer = self._plan, 0
        try:
            with self._trial.running(self._task) as stashes:
                received, places = None, list(stashes)
                for layer in range(plan.count):
                    for place, key in hidden[layer] if hidden else ():
                        places[place].put(key, _Unreadable())
                    output, result = _run_layer(self._trial, plan, layer, received, self._task)
                    self._undo(stashes, is_one_rank)
                    if layer < plan.count - 1:
                        if plan.members is None and any(map(_is_sparse, result.tensors)):
                            return _SPARSE
                        tensors = tuple(map(Tensor.detach, result.tensors))
                        received = result._replace(tensors=tensors)
                return None if self._expected.allows(output, result) else _DIFFERS
        except CutError as error:
            return str(error).removesuffix(ANOTHER_PATH).rstrip()
        except Exception as error:
            return f"its layer {layer} fails as a stage, with {type(error).__name__}: {error}"

    def _undo(self, stashes: Stashes, is_one_rank: bool) -> None:
        """Take back what a stage has changed, as far as the next would not see it."""
        self.numbers.append(set())
        for place, stash in enumerate(stashes):
            changes, is_shared = stash.changes(), place >= len(stashes.of_modules)
            if not isinstance(stash.container, list | set):
                self.numbers[-1].update((place, key) for key in changes if _is_number(changes[key]))
            if is_shared:
                self.shared += (key for key in changes if not tensors_of(changes[key]))
            stash.restore(
                (lambda value: bool(tensors_of(value))) if is_shared and is_one_rank else None
            )


def _is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided and not tensor.is_nested


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dim() == 0 and not hasattr(value, MARK)
    return type(value) in (int, float)


def _run_layer(
    trial: Trial, plan: Plan, layer: int, received: Carried | None, task: Task
) -> tuple[Any, Any]:
    """Run one layer as its stage would. Return the model's output, if it ends, and the result."""
    task = with_own_inputs(task)
    if plan.is_chain and plan.members is not None:
        trial.next_layer()
        path = plan.members[layer]
        value = task.args[0] if received is None else chain.unpacked(plan, received)
        value = trial.filled(path, call_layer, trial.modules[path], value, task.kwargs)
        is_last = layer == plan.count - 1
        return value, task.finish(value, task.target) if is_last else chain.packed(plan, value)
    before = [] if plan.draws or received is None else [host_state()]

    def enter(_: int) -> None:
        if before and before.pop() != host_state():
            raise _Drawn

    run = TrialRun(trial, plan, range(layer, layer + 1), received, task._replace(enter=enter))
    run.wants_outputs = True
    trial.observe = lambda _, args, kwargs, __: _refuse_leftovers(run, args, kwargs)
    try:
        result = run.run(plan.needs_mode)
    finally:
        trial.observe = None
    return run.output, result


def _refuse_leftovers(run: TrialRun, *given: Any) -> None:
    for tensor in tensors_of(given):
        run.tape.knows(tensor)


def _sums(values: list[Any]) -> list[float]:
    found = []
    for one in leaves_of(values):
        if isinstance(one, Tensor) and one.layout == torch.strided and not one.is_nested:
            one = one.detach().real if one.is_complex() else one.detach()
            wide = torch.float32 if one.element_size() < 4 else None
            found.append(0.0 if isinstance(one, FakeTensor) else float(one.sum(dtype=wide)))
        elif isinstance(one, int | float):
            found.append(float(one))
    return found
