"""One rank's part of a model: its stages' modules, and their state under the model's names."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from stagegrad._partition.layers import Layers
from stagegrad._partition.parts import Part
from stagegrad._partition.skeleton import joined, own_tensors
from stagegrad._partition.spread.slices import Slice
from stagegrad._torch.modules import child_table, tensor_tables, unsaved_buffers
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._training.materializing import Inventory, materialize
from stagegrad.pipelining._training.slice_ties import SliceTies
from stagegrad.pipelining._training.slices import Slices
from stagegrad.pipelining._training.ties import Tie, Ties
from stagegrad.schedules import Schedule


class LocalModel(NamedTuple):
    """All of the model that a rank keeps."""

    parts: dict[int, Part]  # by stage
    modules: dict[int, nn.Module]  # by stage, and wrapped
    state: nn.Module  # has the same tensors, where the model has them
    ties: Ties
    inventory: Inventory
    slices: Slices | None  # of a spread output layer


def _by_tensor(tensors: Mapping[str, Tensor]) -> tuple[list[list[str]], list[str]]:
    """Return all the names of each parameter, and the buffers' names."""
    weights: dict[Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter):
            weights.setdefault(tensor, []).append(name)
    return list(weights.values()), [name for name, one in tensors.items() if one not in weights]


def take_local_model(
    model: nn.Module,
    layers: Layers,
    schedule: Schedule,
    wrap: Callable[[nn.Module], nn.Module] | None,
    peers: Peers,
) -> LocalModel:
    """Cut this rank's stages out of the model. A collective."""
    stage_of = [stage for stage, members in enumerate(schedule.stages) for _ in members]
    own = {
        stage: range(members[0], members[-1] + 1)
        for stage, members in enumerate(schedule.stages)
        if schedule.placement[stage] == peers.rank
    }

    def ranks_of(*names: str) -> list[int]:
        users = (layer for name in names for layer in layers.users_of(name))
        return sorted({schedule.placement[stage_of[layer]] for layer in users})

    weights, buffers = _by_tensor(layers.tensors())
    with peers.together():
        _check_outside(layers, wrap, peers)
        if layers.head is None:
            slices, inventory = (
                None,
                materialize(model, layers, lambda name: peers.rank in ranks_of(name), peers.device),
            )
        else:
            slices = Slices(model, layers, ranks_of, peers.rank)
            inventory = slices.materialize(model, layers, peers.device)
        parts = _parts(layers, own, shares_weights=wrap is None)
        structure = _Structure(layers, parts.values())
    with peers.together():
        modules = {stage: _wrapped(part, wrap) for stage, part in parts.items()}
    layers.settle()

    def copies_of(*names: str) -> list[Tensor]:
        firsts = [layers.first_name(name) for name in names]
        found = (part.tensor(name) for part in parts.values() for name in firsts if part.owns(name))
        return list(dict.fromkeys(found))

    # A wrapper may also untie a weight within one stage, as a tensor-parallel plan does.
    ties, tensors = [], {name: found[0] for name in buffers if (found := copies_of(name))}
    for names in weights:
        if found := copies_of(*names):
            tensors.update(dict.fromkeys(names, found[0]))
            if len(ranks := ranks_of(*names)) > 1 or len(found) > 1:
                ties.append(Tie(names[0], ranks, found[0], found[1:]))
    for number, tensor in enumerate(layers.outside if peers.size > 1 else ()):
        ties.append(Tie(f"The loss's own weight {number}", list(range(peers.size)), tensor, []))
    spread = [] if slices is None else slices.take(tensors)
    kept = SliceTies(ties, spread, peers) if spread else Ties(ties, peers)
    return LocalModel(parts, modules, structure.holding(tensors), kept, inventory, slices)


def _check_outside(layers: Layers, wrap: object, peers: Peers) -> None:
    if layers.outside and wrap and dist.is_initialized() and dist.get_world_size() > peers.size:
        raise ValueError(
            f"The loss trains a tensor of shape {tuple(layers.outside[0].shape)} that is not the "
            "model's, so wrap cannot keep it equal on the replicas. Make it a parameter of the "
            "model, or freeze it."
        )


def _parts(layers: Layers, own: Mapping[int, range], *, shares_weights: bool) -> dict[int, Part]:
    """A wrapper wants its weights to itself, so under one a later stage gets shadows."""
    taken: set[Tensor] = set()
    shadows: dict[Tensor, Tensor] = {}

    def separate(weight: Tensor) -> Tensor:
        if weight in taken and weight not in shadows:
            shadows[weight] = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        return shadows.get(weight, weight)

    parts = {}
    for stage, members in own.items():
        parts[stage] = layers.part(members, separate)
        shadows.clear()
        taken.update(() if shares_weights else parts[stage].module.parameters())
    return parts


def _wrapped(part: Part, wrap: Callable[[nn.Module], nn.Module] | None) -> nn.Module:
    if wrap is None:
        return part.module
    try:
        module = wrap(part.module)
    except RuntimeError as error:
        is_frozen = not any(weight.requires_grad for weight in part.module.parameters())
        if not (is_frozen and "DistributedDataParallel is not needed" in str(error)):
            raise
        module = part.module
    if not isinstance(module, nn.Module):
        raise TypeError(f"wrap must return the module, wrapped or not, and it returned {module!r}")
    part.settle()
    return module


class _Structure:
    """Where a model has its modules and tensors, noted before any wrapper has changed that."""

    def __init__(self, layers: Layers, parts: Collection[Part]) -> None:
        self._layers, self._parts = layers, parts
        self._modules = layers.modules()
        self._children = {
            path: [key for key, child in child_table(module).items() if child is not None]
            for path, module in self._modules.items()
        }
        self._own = {module for part in parts for module in part.module.modules()}

    def holding(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Return a module that has these tensors under their names.

        A module that holds one is of the type that it is in the model, so that every rank puts a
        tied weight in the same group of its optimizer.
        """
        found, _ = self._part("", tensors)
        return nn.Module() if found is None else found

    def _part(self, path: str, tensors: Mapping[str, Tensor]) -> tuple[nn.Module | None, bool]:
        """Return what holds the tensors within a module, and whether that is the module itself."""
        module = self._modules[path]
        children = {key: self._part(joined(path, key), tensors) for key in self._children[path]}
        slots = [(table, key, tensors.get(joined(path, key))) for table, key in own_tensors(module)]
        is_same = all(table[key] is one for table, key, one in slots if one is not None)
        if isinstance(module, Slice):  # one of a tied weight that the rank has whole is not shown
            is_same &= all(one is not None for *_, one in slots)
        if module in self._own and is_same and all(same for _, same in children.values()):
            return module, True
        held = {key: one for _, key, one in slots if one is not None}
        members = {key: child for key, (child, _) in children.items() if child is not None}
        if not held and not members:
            return None, False
        made = self._layers.hollow(path) if held and path else nn.Module()
        child_table(made).update(members)
        for theirs, ours in zip(tensor_tables(module), tensor_tables(made), strict=True):
            for key in (key for key in theirs if key in held):
                vars(made).pop(key, None)
                ours[key] = held[key]
        unsaved_buffers(made).update(unsaved_buffers(module))
        for part in self._parts:
            part.share_buffers(path, made)
        return made, False
