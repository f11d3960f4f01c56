"""Turns what a survey has seen into the layers that need each weight and each tensor."""

from collections.abc import Callable, Iterable

from torch import nn

from stagegrad._partition.plan import Plan, Use
from stagegrad._partition.skeleton import Skeleton
from stagegrad._partition.survey import Moment, Survey
from stagegrad._torch.modules import unsaved_buffers


def complete(plan: Plan, skeleton: Skeleton, survey: Survey, has_tail: bool) -> None:
    """Fill in a plan that has its numbers. With a tail, what follows the blocks is a layer."""
    slices = [(path, 0) for path in plan.slices[1:]]
    numbers = {block: number for block, number in plan.numbers.items() if block not in slices}
    tail = max(numbers.values(), default=0) + has_tail
    plan.numbers = numbers | {block: tail + place for place, block in enumerate(slices, 1)}
    plan.final = max(numbers, key=numbers.__getitem__) if has_tail else None
    plan.count = (last := tail + len(slices)) + 1

    def layer_at(moment: Moment) -> int:
        if has_tail and moment == 2 * (len(survey.blocks) - len(slices)) + 1:
            return tail
        return plan.numbers[survey.blocks[moment // 2 - 1]] if moment >= 2 else 0

    def layers_at(moments: Iterable[Moment]) -> set[int]:
        return set(map(layer_at, moments))

    plan.calls = {path: layers_at(moments) for path, moments in survey.calls.items()}
    for (path, _), number in plan.numbers.items():
        plan.calls.setdefault(plan.members[number] if plan.members else path, set()).add(number)
    plan.is_chain &= survey.is_chain and not plan.hooked
    plan.is_chain &= _keeps_to_its_blocks(plan, skeleton, survey, layers_at)
    plan.users = _users(plan, skeleton, survey, layers_at)

    writers: set[int] = set()
    for life in survey.lives:
        read, written = (layer_at(one) if one >= 0 else -1 for one in (life.read, life.written))
        writers.update(range(layer_at(life.born) + 1, written + 1))
        plan.uses.update(
            dict.fromkeys(life.names, Use(max(read, written), written, life.is_output))
        )
    plan.writers = frozenset(writers)

    plan.needs_mode |= survey.captures or any(layer < tail for layer in layers_at(survey.bare))
    plan.varies = not plan.is_chain or bool(layers_at(survey.value_reads) - {last})
    plan.captures, plan.clears = survey.captures, survey.clears
    plan.writes_inputs = survey.writes_inputs
    plan.kept = [
        (path, name) for path, name in survey.kept if path not in plan.open or plan.is_chain
    ]


_LayersAt = Callable[[Iterable[Moment]], set[int]]


def _keeps_to_its_blocks(
    plan: Plan, skeleton: Skeleton, survey: Survey, layers_at: _LayersAt
) -> bool:
    """Whether no block needs replaying, and each member of a Sequential reads only its own."""
    if plan.members is None:
        return not plan.blocks & plan.open
    homes: dict[str, set[int]] = {}
    for index, path in enumerate(plan.members):
        for name in skeleton.tensors_within(path):
            homes.setdefault(name, set()).add(index)
    in_the_loss = 2 * len(survey.blocks) + 1
    return all(
        in_the_loss not in moments and layers_at(moments) <= homes.get(name, {0})
        for name, moments in survey.reads.items()
    )


def _users(
    plan: Plan, skeleton: Skeleton, survey: Survey, layers_at: _LayersAt
) -> dict[str, set[int]]:
    users = {name: layers_at(survey.reads.get(name, ())) for name in skeleton.blanks}
    in_blocks, in_opaque = set[str](), set[str]()
    for path in plan.blocks | plan.opaque:
        names = skeleton.tensors_within(path)
        (in_blocks if path in plan.blocks else in_opaque).update(names)
        # What this example has not read goes with the rest of its module.
        layers = plan.calls.get(path) or set().union(*(users[name] for name in names))
        for name in names:
            if path in plan.calls or not users[name]:
                users[name] |= layers
    for name, first in skeleton.tied.items():  # and a name that is never read, with another one
        if users[name] and not users[first]:
            users[first] = {min(users[name])}
    for name, first in skeleton.tied.items():
        users[name] = users[name] or set(sorted(users[first])[:1])
    if plan.is_chain and plan.members is not None:
        return {name: layers or {0} for name, layers in users.items()}
    for name, blank in skeleton.blanks.items():
        if not isinstance(blank, nn.Parameter) and name not in plan.updated:
            path, _, key = name.rpartition(".")
            is_table = key in unsaved_buffers(skeleton.modules[path])
            is_spare = not survey.reads.get(name) and name not in in_opaque
            if name in survey.repeated_reads or (name not in in_blocks and (is_table or is_spare)):
                start = min(users[name], default=0) if name in in_blocks else 0
                users[name] = set(range(start, plan.count))
    return {name: layers or {0} for name, layers in users.items()}
