"""One rank's part of a model: its stages' modules, and their state under the model's names."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from stagegrad._partition.copies import is_copy, rebuilt
from stagegrad._partition.layers import Layers, Part
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._training.materializing import Inventory, materialize
from stagegrad.pipelining._training.ties import Tie, Ties
from stagegrad.schedules import Schedule

_Slot = tuple[nn.Module, str]  # where a weight is, even after a wrapper has replaced it


class LocalModel(NamedTuple):
    """All of the model that a rank keeps."""

    parts: dict[int, Part]  # by stage
    modules: dict[int, nn.Module]  # by stage, and wrapped
    state: nn.Module  # has the same tensors, where the model has them
    ties: Ties
    unset: Inventory


def weights_by_name(model: nn.Module) -> list[list[str]]:
    """Return all the names of each parameter. `named_parameters()` gives the first."""
    names: dict[Tensor, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(weight, []).append(name)
    return list(names.values())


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

    def stages_of(name: str) -> set[int]:
        return {stage_of[layer] for layer in layers.users_of(name)}

    weights = weights_by_name(model)
    with peers.together():
        unset = materialize(
            model, layers, lambda name: not stages_of(name).isdisjoint(own), peers.device
        )
    runners = {stage: layers.part(members) for stage, members in own.items()}
    parts = {stage: part.module for stage, part in runners.items()}
    if wrap is not None:
        parts = _sharing_no_weight(parts)
    pieces = {stage: dict(layers.pieces(part)) for stage, part in parts.items()}
    tied = []
    for names in weights:
        users = {stage: name for name in names for stage in stages_of(name)}
        if len(users) > 1 and not users.keys().isdisjoint(own):
            slots = [_slot(pieces[stage], users[stage]) for stage in own if stage in users]
            tied.append((names[0], sorted({schedule.placement[stage] for stage in users}), slots))

    with peers.together():
        modules = {stage: _wrapped(part, wrap) for stage, part in parts.items()}
    ties, state = [], nn.Module()
    for name, ranks, slots in tied:
        weight, *shadows = dict.fromkeys(getattr(*slot) for slot in slots)
        if len(ranks) > 1 or shadows:
            ties.append(Tie(name, ranks, weight, shadows))
        if stages_of(name).isdisjoint(own):  # so that it has one name on every rank
            path, _, key = name.rpartition(".")
            _frame_at(state, path).register_parameter(key, weight)
    seen_as = {shadow: tie.weight for tie in ties for shadow in tie.shadows}
    for found in pieces.values():
        _add_state(state, found.items(), seen_as)
    return LocalModel(runners, modules, state, Ties(ties, peers), unset)


def _sharing_no_weight(parts: dict[int, nn.Module]) -> dict[int, nn.Module]:
    """Give a later stage a shadow of each weight that an earlier one has."""
    taken: set[Tensor] = set()
    separate = {}
    for stage, part in parts.items():
        shadows = {
            weight: nn.Parameter(weight.detach().clone(), weight.requires_grad)
            for weight in taken.intersection(part.parameters())
        }
        taken.update(part.parameters())
        separate[stage] = rebuilt(part, lambda _, tensor, new=shadows: new.get(tensor, tensor))  # type: ignore[misc]
    return separate


def _slot(pieces: dict[str, nn.Module], name: str) -> _Slot:
    path, _, key = name.rpartition(".")
    outer = max((one for one in pieces if f"{path}.".startswith(f"{one}.")), key=len, default="")
    return pieces[outer].get_submodule(path.removeprefix(outer).lstrip(".")), key


def _wrapped(part: nn.Module, wrap: Callable[[nn.Module], nn.Module] | None) -> nn.Module:
    if wrap is None:
        return part
    try:
        module = wrap(part)
    except RuntimeError as error:
        is_frozen = not any(weight.requires_grad for weight in part.parameters())
        if is_frozen and "DistributedDataParallel is not needed" in str(error):
            return part
        raise
    if not isinstance(module, nn.Module):
        raise TypeError(f"wrap must return the module, wrapped or not, and it returned {module!r}")
    return module


def _frame_at(root: nn.Module, path: str) -> nn.Module:
    """Return the module at a path, having put empty ones where there are none."""
    for name in filter(None, path.split(".")):
        root = vars(root)["_modules"].setdefault(name, nn.Module())
    return root


def _add_state(
    root: nn.Module, pieces: Iterable[tuple[str, Any]], seen_as: dict[Tensor, Tensor]
) -> None:
    for path, piece in pieces:
        if not is_copy(piece):
            outer, _, name = path.rpartition(".")
            _frame_at(root, outer)._modules[name] = piece
        elif piece._parameters or piece._buffers:
            frame: Any = _frame_at(root, path)
            frame._parameters.update({n: seen_as.get(p, p) for n, p in piece._parameters.items()})
            frame._buffers.update(piece._buffers)
            frame._non_persistent_buffers_set |= piece._non_persistent_buffers_set
