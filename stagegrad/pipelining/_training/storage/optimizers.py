"""Optimizers' state by the names of the weights, since their numbers depend on the cut."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from stagegrad._torch.tensors import tree_leaves
from stagegrad.pipelining._training.storage.rows import Place, Rows, add_part

# A value's place: "state" or "param_groups", the weight's name, and the optimizer's own key.
Entry = tuple[str, str, str]


class Summary(NamedTuple):
    """What is saved of an optimizer apart from its weights' entries."""

    kind: str
    groups: list[dict[str, Any]]  # the settings of each, for a rank where it has no weights


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def summary_of(optimizer: Optimizer) -> Summary:
    """Return its class's name and its groups' settings."""
    return Summary(type(optimizer).__name__, list(map(_settings, optimizer.param_groups)))


def _numbered(optimizer: Optimizer, packed: dict[str, Any]) -> Iterator[tuple[Any, Any, Tensor]]:
    """Yield each weight's group and number in the optimizer's state dict, and the weight."""
    for group, packed_group in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for number, weight in zip(packed_group["params"], group["params"], strict=True):
            yield packed_group, number, weight


def entries_of(
    optimizer: Optimizer, names: Mapping[Tensor, str], places: Mapping[Tensor, Place]
) -> dict[Entry, Any]:
    """Return the state and the settings of each weight. One that was never updated has no state."""
    packed = optimizer.state_dict()
    entries: dict[Entry, Any] = {}
    for group, number, weight in _numbered(optimizer, packed):
        state = packed["state"].get(number, {})
        if (name := names.get(weight)) is None:
            if state:
                raise ValueError(
                    f"The optimizer trains a tensor of shape {tuple(weight.shape)} that is not the "
                    "model's. Give that one an optimizer of its own, and save both in extra=."
                )
            continue
        if (place := places.get(weight)) and place.is_copy:  # another rank saves it whole
            continue
        entries |= {("param_groups", name, key): one for key, one in _settings(group).items()}
        for key, value in state.items():
            has_shards = any(isinstance(one, Tensor) and one.dim() for one in tree_leaves(value))
            if isinstance(weight, DTensor) and has_shards and not isinstance(value, DTensor):
                raise ValueError(
                    f"{name} is sharded, and the optimizer's {key} for it is no DTensor, so its "
                    "shards cannot be joined."
                )
            if place is not None and has_shards:
                if getattr(value, "shape", None) != weight.shape:
                    raise not_elementwise(name, key)
                add_part(entries, ("state", name, key), place, value)
            else:
                entries["state", name, key] = value
    return entries


def not_elementwise(name: str, key: str) -> ValueError:
    """Return the error for a spread weight's state that cannot be cut as the weight is."""
    return ValueError(
        f"{name} is spread over slices, and the optimizer's {key} for it is not shaped as the "
        "weight is. Give that weight an elementwise optimizer such as AdamW, or leave "
        "spread_output out."
    )


def room_for(weight: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return a tensor to load a weight's state into, sharded as the weight is."""
    if not shape:  # the optimizer decides where a count of steps goes
        return torch.empty((), dtype=dtype)
    if shape == weight.shape:
        return torch.empty_like(weight, dtype=dtype)
    return weight.new_empty(shape, dtype=dtype)


def saved_settings(
    optimizer: Optimizer,
    names: Mapping[Tensor, str],
    saved: Mapping[str, dict[str, Any]],
    summary: Summary | None,
    copies: Collection[str],
) -> list[dict[str, Any]]:
    """Return the settings of each group, given those that each weight was saved with.

    `copies` are the tied weights that are another rank's, where they may be in another group.
    """
    if summary is not None and summary.kind != type(optimizer).__name__:
        raise ValueError(
            f"The checkpoint has the state of {summary.kind}, not of {type(optimizer).__name__}. "
            "To load the weights alone, leave the optimizer out."
        )
    found = []
    for index, group in enumerate(optimizer.param_groups):
        members = {names[weight]: weight for weight in group["params"] if weight in names}
        for name, weight in members.items():
            if weight.requires_grad and name not in saved and name not in copies:
                raise ValueError(
                    f"The checkpoint's optimizer did not have {name}. Build the optimizer as it "
                    "was, or leave it out to load the weights alone."
                )
        known = {name: _settings(saved[name]) for name in members if name in saved}
        if deciding := {name: one for name, one in known.items() if name not in copies}:
            found.append(_agreed(deciding))
        elif summary is not None and len(summary.groups) == len(optimizer.param_groups):
            found.append(summary.groups[index])
        else:
            found.append(next(iter(known.values()), {}))
    return found


def restore(
    optimizer: Optimizer,
    names: Mapping[Tensor, str],
    places: Mapping[Tensor, Place],
    settings: list[dict[str, Any]],
    saved: Mapping[str, dict[str, Any]],
) -> None:
    """Give the optimizer each group's settings and each weight's state."""
    packed = optimizer.state_dict()
    groups = [now | old for now, old in zip(packed["param_groups"], settings, strict=True)]
    numbers = {w: n for _, n, w in _numbered(optimizer, packed) if names.get(w) in saved}
    state = {number: saved[names[weight]] for weight, number in numbers.items()}
    for weight in (weight for weight in numbers if weight in places):  # each counts its own steps
        state[numbers[weight]] = {
            key: one.parts[places[weight].start] if isinstance(one, Rows) else copy.deepcopy(one)
            for key, one in state[numbers[weight]].items()
        }
    optimizer.load_state_dict(packed | {"state": state, "param_groups": groups})
    for weight, number in numbers.items():  # torch has cast each to its weight's dtype
        for key, value in state[number].items():
            now = optimizer.state[weight].get(key)
            if isinstance(now, Tensor) and key != "step" and now.dtype != value.dtype:
                optimizer.state[weight][key] = value.to(now.device)


def _agreed(settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    (first, wanted), *others = settings.items()
    for name, other in others:
        for key in wanted.keys() & other.keys():
            if wanted[key] != other[key]:
                raise ValueError(
                    f"{first} and {name} are in one group of the optimizer, but were saved with "
                    f"{key}={wanted[key]} and {other[key]}. Group the weights as they were."
                )
    return wanted


def as_list(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """Return none, one or several optimizers as a list."""
    found = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if optimizer is not None and not all(hasattr(one, "param_groups") for one in found):
        raise TypeError(f"optimizer must be an optimizer or a list of them, not {optimizer!r}")
    return [] if optimizer is None else found  # type: ignore[return-value]
