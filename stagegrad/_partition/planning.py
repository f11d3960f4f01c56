"""Finds a plan for cutting a model, and proves it on the example."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stagegrad._partition.blocks import find_lists, is_called, is_plain_sequential
from stagegrad._partition.calls import Task
from stagegrad._partition.checks import Expected, problem_of
from stagegrad._partition.findings import complete
from stagegrad._partition.notes import tensors_of
from stagegrad._partition.plan import BlockCall, Plan
from stagegrad._partition.skeleton import Skeleton
from stagegrad._partition.spread.logits import SpreadError
from stagegrad._partition.survey import Survey
from stagegrad._partition.trial import Trial, with_own_inputs
from stagegrad._torch import modules as tables
from stagegrad._torch.dispatch import FakeTensor

_UNSTEADY = (
    "two runs from the same seeds give different results, so its stages might disagree. The usual "
    "cause is a random generator of its own, where torch's, Python's or numpy's global one would do"
)
_TRANSFORMED = (
    "the code around its blocks uses weights under vmap or another transform of torch.func. Move "
    "that call into a module that has those weights"
)


@dataclasses.dataclass
class _Choices:
    """How much of the model's Python is replayed. See `Plan`."""

    opened: set[str] = dataclasses.field(default_factory=set)
    hooked: set[str] = dataclasses.field(default_factory=set)
    state: set[str] = dataclasses.field(default_factory=set)
    is_careful: bool = False  # whether a check has failed, so that no shortcut is taken


class Planner:
    """Tries ever more careful ways to run a model in stages, until one gives its result."""

    def __init__(self, skeleton: Skeleton, cut_at: Sequence[str] | None) -> None:
        self._skeleton, self._cut_at = skeleton, cut_at
        root = skeleton.modules[""]
        self._is_sequential, self._members = is_plain_sequential(root), None
        if cut_at is not None:
            lists = [[skeleton.first[name]] for name in cut_at]
        elif self._is_sequential and skeleton.slices:  # the loss calls them, so it is no chain
            keys = list(tables.child_table(root))
            self._cut_at = keys[1 : keys.index(skeleton.slices[0].partition(".")[0]) + 1]
            lists = [[skeleton.first[name]] for name in self._cut_at]
        elif self._is_sequential:
            self._members = [skeleton.first[name] for name in tables.child_table(root)]
            lists = [self._members]
        else:
            lists = [[*dict.fromkeys(map(skeleton.path_of, one))] for one in find_lists(root)]
        self._take(lists)
        self._by_forward = False

    def plan(self, task: Task, known: Plan | None = None) -> Plan:
        """Return a plan, which has the layers of `known` if that is given."""
        choices = _Choices()
        try:
            plan, survey, expected = self._settled(task, known, choices)
        except RuntimeError as error:  # torch.func's have no types of their own
            if "saved tensor hooks" in str(error) and self._skeleton.takes_hooks:
                self._skeleton.takes_hooks = False
                return self.plan(task, known)
            if "transformed by a functorch transform" in str(error):
                raise self._refusal(_TRANSFORMED) from error
            raise
        if plan.is_chain and any(isinstance(one, FakeTensor) for one in tensors_of(task[:2])):
            return plan  # an estimate has no values to compare
        if problem_of(self._skeleton, plan, task, expected) is None:
            return plan
        is_steady = expected.allow_for_noise(self._skeleton, plan, task)
        if not is_steady and not (plan.is_chain and plan.members):  # which replays nothing
            raise self._refusal(_UNSTEADY)
        if (problem := problem_of(self._skeleton, plan, task, expected)) is None:
            return plan
        choices.is_careful, tried = True, None
        choices.hooked.update(k for k, one in self._skeleton.modules.items() if _has_hooks(one))
        changed = survey.changed | self._around(survey.changed)
        for more in (set(), changed, self._blocks, self._skeleton.modules):
            choices.opened.update(more)
            if tried != (tried := self._draft(choices).opaque):
                plan, _, _ = self._settled(task, known, choices)
                if (problem := problem_of(self._skeleton, plan, task, expected)) is None:
                    return plan
        raise self._refusal(problem)

    def narrow(self, plan: Plan, count: int | None) -> bool:
        """Cut only the last list of blocks that makes `count` layers, and say if there is one."""
        others = 1 + plan.count - plan.tail
        lists = [
            one for one in self._lists if len(one) + others == count and (one[0], 0) in plan.numbers
        ]
        if lists and plan.final is not None:
            self._take([max(lists, key=lambda one: plan.numbers[one[0], 0])])
        return bool(lists) and plan.final is not None

    def _take(self, lists: list[list[str]]) -> None:
        slices = self._skeleton.slices
        if slices:  # an output layer that was a block hands that on to its first slice
            head = slices[0].rpartition(".")[0]
            lists = [[slices[0] if path == head else path for path in one] for one in lists]
        self._lists = lists
        self._blocks = frozenset(path for one in (*lists, slices[1:]) for path in one)
        ends_in_block = not self._blocks.isdisjoint(slices[:1])
        self._has_tail = self._members is None and self._cut_at is None and not ends_in_block
        self._outer = frozenset({"", *self._around(self._blocks)})

    def _refusal(self, cause: object) -> ValueError:
        return ValueError(
            f"{self._skeleton.name} cannot be cut exactly: {str(cause).rstrip('.')}. To run it as "
            "it is, write its stages yourself, for FittedSchedule."
        )

    def _around(self, paths: Iterable[str]) -> set[str]:
        """Return the modules that have one of these inside."""
        paths, first, found = set(paths), self._skeleton.first, set()
        for name in (name for name, path in first.items() if path in paths):
            while name:
                found.add(first[name := name.rpartition(".")[0]])
        return found

    def _draft(self, choices: _Choices) -> Plan:
        skeleton, opaque, replayed = self._skeleton, set(), set()
        waiting = [skeleton.modules[""]]
        while waiting:
            path = skeleton.path_of(module := waiting.pop())
            has_weights = next(module.parameters(), None) is not None
            is_closed = path not in self._outer and path not in choices.opened and is_called(module)
            if isinstance(module, torch.jit.ScriptModule) or (has_weights and is_closed):
                opaque.add(path)
            elif path not in replayed:
                replayed.add(path)
                waiting += module.children()
        plan = Plan(
            skeleton.device,
            self._is_sequential,
            self._members,
            self._blocks,
            self._outer,
            self._by_forward,
            skeleton.slices,
        )
        plan.opaque, plan.open, plan.state = map(frozenset, (opaque, replayed, choices.state))
        plan.hooked = frozenset(choices.hooked - replayed)
        plan.compiled = plan.opaque - plan.hooked - self._around(plan.hooked) - {*plan.slices}
        return plan

    def _settled(
        self, task: Task, known: Plan | None, choices: _Choices
    ) -> tuple[Plan, Survey, Expected]:
        """Survey the model again until it shows nothing new. Adds to the choices."""
        while True:
            plan, trial = self._draft(choices), Trial(self._skeleton)
            with trial.running(own := with_own_inputs(task)):
                survey = Survey(trial, plan, own, known)
                result = survey.survey()
                trial.observe = None
                attributes = {path: dict(vars(one)) for path, one in trial.modules.items()}
                expected, outside = Expected(survey.output, result), _trained(survey, result)
            has_new_hooks, survey.output = self._skeleton.adopt_hooks(attributes), None
            blocks = _before_slices(survey.blocks, plan.slices)
            if any(self._lists) and not blocks and not self._by_forward and known is None:
                self._by_forward = True
                continue
            plan.outside, plan.updated = outside, frozenset(trial.updated)
            plan.numbers = self._numbers(survey, blocks, known)
            plan.is_chain, plan.needs_mode = not choices.is_careful, choices.is_careful
            complete(plan, self._skeleton, survey, self._has_tail)
            if plan.is_chain and self._members is not None and not has_new_hooks:
                return plan, survey, expected
            # A buffer that changes is one stage's, and the others must not touch their copies.
            read = (survey.bare_reads | survey.repeated_reads) & trial.updated
            state = {
                name for name in read if not isinstance(self._skeleton.blanks[name], nn.Parameter)
            }
            hooked = survey.hooked - choices.hooked - plan.open
            leaks = survey.leaky & plan.opaque - choices.opened
            if not (has_new_hooks or hooked or leaks or state - choices.state):
                return plan, survey, expected
            choices.state |= state
            choices.hooked |= hooked
            if not hooked:  # replaying the hooks alone is cheaper, so that is tried first
                choices.opened |= survey.leaky

    def _numbers(
        self, survey: Survey, blocks: list[BlockCall], known: Plan | None
    ) -> dict[BlockCall, int]:
        is_split = self._cut_at is None and 2 * len(blocks) + 1 in survey.checkpointed_after
        if path := survey.shares_checkpoint or (is_split and blocks[-1][0]):
            raise ValueError(
                f"{self._skeleton.name} cannot be cut at {path}, since one checkpoint holds that "
                "block and more. Checkpoint each block by itself, or name in cut_at= the modules "
                "with which the checkpoints begin."
            )
        if known is not None:
            return known.numbers
        if self._members is not None:
            return {block: number for number, block in enumerate(survey.blocks)}
        order = list(blocks)
        called = survey.calls.keys()
        if missing := [
            path for path in self._cut_at or () if self._skeleton.first[path] not in called
        ]:
            raise ValueError(f"cut_at names {missing[0]}, which the model does not call")
        if not order and not self._is_sequential:
            raise ValueError(
                f"{self._skeleton.name} has no list of blocks that it calls. Name the modules to "
                "cut before in cut_at=, or put its layers in an nn.Sequential."
            )
        for paths in self._lists:  # a block that the example has skipped keeps its place
            if (start := next((path for path in paths if (path, 0) in order), None)) is not None:
                place = order.index((start, 0))
                for path in paths:
                    if path not in called:
                        order.insert(place, (path, 0))
                    place = order.index((path, 0)) + 1 if (path, 0) in order else place
        return {block: number + 1 for number, block in enumerate(order)}


def _before_slices(blocks: list[BlockCall], slices: Sequence[str]) -> list[BlockCall]:
    """Return the calls of the model's own blocks, which those of the slices must follow."""
    last = [(path, 0) for path in slices[1:]]
    if last and blocks[-len(last) :] != last:
        raise SpreadError(
            f"the logits of {slices[0].rpartition('.')[0]} must go to one cross-entropy, after the "
            "last block, and outside any block or module that has weights of its own"
        )
    return blocks[: len(blocks) - len(last)]


def _has_hooks(module: nn.Module) -> bool:
    return any(tables.forward_hook_tables(module))


def _trained(survey: Survey, result: Any) -> list[Tensor]:
    """Return the tensors from outside the model that the result has a gradient for."""
    nodes: set[Any] = set()
    waiting = [tensor.grad_fn for tensor in tensors_of(result)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (following for following, _ in node.next_functions)
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    for tensor in survey.strangers.values():
        if tensor.grad_fn in nodes:
            raise ValueError(
                f"The model or the loss reads a tensor of shape {tuple(tensor.shape)} that was "
                "computed earlier and requires grad. Pass it with the batch, compute it inside "
                "the model, or detach it."
            )
    return [tensor for tensor in survey.strangers.values() if id(tensor) in leaves]
