"""Finds the repeated blocks of a model, between which it is cut."""

import functools
import inspect
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stagegrad._torch.modules import child_table, has_call_hooks, is_compile_wrapper

_SEQUENTIAL_FORWARD = inspect.unwrap(nn.Sequential.forward)


def is_plain_sequential(model: nn.Module) -> bool:
    """Whether a model does nothing but call its members in turn."""
    forward = inspect.unwrap(getattr(model.forward, "__func__", model.forward))
    return forward is _SEQUENTIAL_FORWARD and not has_call_hooks(model)


def is_called(module: nn.Module) -> bool:
    """Whether a module has a forward, and does not only hold others."""
    return getattr(type(module), "forward", None) is not nn.Module.forward or "forward" in vars(
        module
    )


def find_lists(model: nn.Module) -> list[list[nn.Module]]:
    """Return the outermost lists of blocks. Lists of single layers count if there is no other."""
    if isinstance(model, nn.Sequential):
        return [list(model.children())]
    return list(_lists(model, composite=True)) or list(_lists(model, composite=False))


def layers_in(stage: object, count: int) -> list[nn.Module] | None:
    """Return the `count` layers of a stage that was built by hand, if they can be told apart."""
    if not isinstance(stage, nn.Module):
        return None
    members = list(child_table(stage).values())
    is_list = isinstance(stage, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    if is_list and len(members) == count:
        return members
    is_wrapper = isinstance(stage, DistributedDataParallel) or is_compile_wrapper(stage)
    if len(members) == 1 and (count > 1 or is_wrapper or not is_called(members[0])):
        return layers_in(members[0], count)
    return [stage] if count == 1 else None


def _lists(module: nn.Module, composite: bool) -> Iterator[list[nn.Module]]:
    members = list(_members(module))
    if not _is_list(module, members, composite):
        for child in module.children():
            yield from _lists(child, composite)
    elif _are_groups(members):
        yield [block for member in members for block in _blocks_of_group(member) or [member]]
    else:
        yield members


def _members(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from [child] if is_called(child) else _members(child)


def _is_list(module: nn.Module, members: list[nn.Module], composite: bool) -> bool:
    kinds = [type(one) for one in members if _weights(one) and not (composite and _is_leaf(one))]
    if isinstance(module, nn.ModuleList) and not is_called(module):
        return bool(kinds)
    if isinstance(module, nn.ModuleDict):  # a model may keep all of its parts in one
        members = list(module.children())
        return len(kinds) > 1 and len(set(map(type, members))) == 1
    return isinstance(module, nn.Sequential) and len(kinds) > (len(set(kinds)) if composite else 1)


def _are_groups(members: list[nn.Module]) -> bool:
    """Whether these are groups of blocks, each of its own width, as in a U-Net or a Swin."""
    sizes = {_weights(member) for member in members}
    groups = [member for member in members if _blocks_of_group(member)]
    return len(sizes) == len(members) and 2 * len(groups) > len(members)


def _blocks_of_group(group: nn.Module) -> list[nn.Module]:
    lists = [one for one in (group, *group.children()) if _is_list(one, [*_members(one)], True)]
    blocks = [block for one in lists for block in _members(one)]
    is_alike = all(len(set(map(type, _members(one)))) == 1 for one in lists)
    return blocks if is_alike and 2 * sum(map(_weights, blocks)) > _weights(group) else []


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def block_behind(
    function: Any, modules: Iterable[tuple[str, nn.Module]], blocks: Container[str]
) -> str | None:
    """Return the name of the one block that a function, such as a checkpoint's, stands for."""
    if not callable(function):
        return None
    while isinstance(function, functools.partial):
        function = function.func
    held = [function, getattr(function, "__self__", None)]
    if inspect.isfunction(function):
        held += [
            *inspect.getclosurevars(function).nonlocals.values(),
            *(function.__defaults__ or ()),
        ]
    ids = set(map(id, held))
    found = {path for path, module in modules if id(module) in ids and path in blocks}
    return found.pop() if len(found) == 1 else None
