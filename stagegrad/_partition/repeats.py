"""Finds the blocks that give the same result when they are called again, after the model's end.

A recomputation is such a call. The code around a block may have set an attribute for it, entered a
context, or since changed an object that it was given.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from stagegrad._partition.calls import Task
from stagegrad._partition.notes import tensors_of
from stagegrad._partition.plan import Plan
from stagegrad._partition.recomputation import has_only_recorders
from stagegrad._partition.replay import Args, Kwargs
from stagegrad._partition.sandbox import random_state_kept, seed_torch
from stagegrad._partition.skeleton import Skeleton
from stagegrad._partition.stashes import Stashes
from stagegrad._partition.trees import are_identical
from stagegrad._partition.trial import Trial, TrialRun, with_own_inputs


def repeatable_blocks(skeleton: Skeleton, plan: Plan, task: Task) -> set[str]:
    """Return their names."""
    trial = Trial(skeleton)
    with trial.running(task):
        TrialRun(trial, plan, range(plan.count), None, with_own_inputs(task)).run()  # fills caches
        run = _Run(trial, plan, with_own_inputs(task))
        run.run()
        return set(run.repeatable())


def _only_records(trial: Trial, plan: Plan, path: str) -> bool:
    hooked = plan.hooked.intersection(trial.skeleton.within(path))
    return bool(hooked) and all(has_only_recorders(trial.modules[one]) for one in hooked)


class _Call(NamedTuple):
    args: Args
    kwargs: Kwargs
    results: list[Tensor]


class _Run(TrialRun):
    def __init__(self, trial: Trial, plan: Plan, task: Task) -> None:
        super().__init__(trial, plan, range(plan.count), None, task)
        self._stashes = {
            path: Stashes(trial.modules[path].modules())
            for path in plan.blocks & plan.opaque
            if path in plan.compiled or _only_records(trial, plan, path)
        }
        self._calls: dict[str, _Call | None] = {}  # of the blocks that may be repeatable

    def _call_model(self) -> Any:
        for path, stashes in self._stashes.items():  # now that the gates are in the modules
            stashes.of_modules = Stashes(self._trial.modules[path].modules()).of_modules
        return super()._call_model()

    def _opaque(self, path: str, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if path not in self._stashes:
            return super()._opaque(path, call, args, kwargs)
        stashes = [*self._stashes[path], *Stashes([], args, kwargs)]
        with random_state_kept(self._plan.device):
            seed_torch(self._plan.device, 0)
            result = super()._opaque(path, call, args, kwargs)
        is_steady = not any(stash.has_changed() for stash in stashes)
        found = _Call(args, kwargs, tensors_of(result)) if is_steady else None
        self._calls[path] = None if path in self._calls else found
        return result

    def repeatable(self) -> Iterator[str]:
        trial = self._trial
        for path, call in self._calls.items():
            if call is None:
                continue
            trial.next_layer()
            seed_torch(self._plan.device, 0)
            try:
                again = trial.filled(path, trial.modules[path], *call.args, **call.kwargs)
            except Exception:
                continue
            if are_identical(call.results, tensors_of(again)):
                yield path
