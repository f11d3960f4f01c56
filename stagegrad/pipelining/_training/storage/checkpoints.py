"""Checkpoints in the format of `torch.distributed.checkpoint`.

"model" and "optimizer" are laid out as by torch's `get_state_dict` with a flattened optimizer, so
either can read what the other wrote. "ranks" has what each rank keeps for itself.

The planners, the writer and the reader are torch's. They are called here, in place of `dcp.save`
and `dcp.load`, because those need one process group with all the ranks, and write over the old
files.
"""

import dataclasses
import pickle
import random
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer

from stagegrad._files import replacing
from stagegrad.pipelining._training.storage import optimizers as by_name
from stagegrad.pipelining._training.storage.folders import drafting
from stagegrad.pipelining._training.storage.grid import Grid
from stagegrad.pipelining._training.storage.names import listed
from stagegrad.pipelining._training.storage.rows import Place, add_part
from stagegrad.pipelining._training.storage.uncut import UncutState

_METADATA = ".metadata"
_DATA = re.compile(r"data-[0-9a-f]{12}|__\d+_\d+\.distcp")
_FLAT: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


def save_checkpoint(
    folder: Path,
    state: UncutState,
    names: Mapping[Tensor, str],
    places: Mapping[Tensor, Place],
    optimizers: list[Optimizer],
    extra: Any,
) -> None:
    """Write new files beside the old, and then replace the metadata. A collective."""
    grid = state.grid
    with drafting(folder, grid) as draft:
        # A tied weight, and a replicated one, are written by the first rank that has them.
        planner = DefaultSavePlanner(**_FLAT, dedup_save_to_lowest_rank=True)
        writer = FileSystemWriter(draft)
        with grid.together():
            values = {("model", name): value for name, value in state.own.items()}
            for optimizer in optimizers:
                entries = by_name.entries_of(optimizer, names, places).items()
                values |= {("optimizer", ".".join(entry)): value for entry, value in entries}
            values["ranks", f"{grid.replica}/{grid.peers.rank}"] = {
                "optimizers": [tuple(by_name.summary_of(one)) for one in optimizers],
                "random": _random_state(grid.peers.device),
                "extra": extra,
            }
            paths = {".".join(path): path for path in values}
            planner.set_up_planner(dict(zip(paths, values.values(), strict=True)))
            own = dataclasses.replace(planner.create_local_plan(), planner_data=paths)
        plans = grid.gather(own)
        with grid.together():
            paths = {key: path for plan in plans for key, path in plan.planner_data.items()}
            plans, metadata = planner.create_global_plan(plans)
            own = writer.prepare_global_plan(plans)[
                grid.replica * grid.peers.size + grid.peers.rank
            ]
            written = writer.write_data(planner.finish_plan(own), planner).wait()
        results = grid.gather(written)
        with grid.together():
            if grid.is_leader:
                writer.finish(dataclasses.replace(metadata, planner_data=paths), results)
                _commit(draft, folder)


def _commit(draft: Path, folder: Path) -> None:
    metadata, data = FileSystemReader(draft).read_metadata(), f"data-{draft.name[-12:]}"
    for place in metadata.storage_data.values():
        place.relative_path = f"{data}/{place.relative_path}"
    (draft / _METADATA).unlink()
    with replacing(folder / _METADATA) as path:
        path.write_bytes(pickle.dumps(metadata))
        draft.rename(folder / data)
    for old in folder.iterdir():
        if old.name != data and _DATA.fullmatch(old.name):
            shutil.rmtree(old) if old.is_dir() else old.unlink()


def load_checkpoint(
    folder: Path,
    state: UncutState,
    names: Mapping[Tensor, str],
    places: Mapping[Tensor, Place],
    optimizers: list[Optimizer],
) -> tuple[dict[str, Any], Any]:
    """Load the tensors in place. Return the model's other state, and `extra`. A collective.

    All is checked first, so that a checkpoint which does not fit changes nothing.
    """
    grid = state.grid
    is_seeded_alike = grid.gather(torch.initial_seed())[0] == torch.initial_seed()
    with grid.together():
        reader = _Reader(folder)
        keys = _model_keys(reader, state)
        record, has_own = _record_for(reader, grid)
        summaries = [by_name.Summary(*one) for one in record.get("optimizers", ())]
        if record and optimizers and len(summaries) != len(optimizers):
            raise ValueError(
                f"{folder} has the state of {len(summaries)} optimizers, not of {len(optimizers)}."
            )
        copies = {name for name in names.values() if not state.is_owner(name)}
        settings, afresh = [], set[Tensor]()
        for index, optimizer in enumerate(optimizers):
            saved = _read_entries(reader, "param_groups", optimizer, names, {})
            afresh |= _without_state(reader, optimizer, names, places)
            summary = summaries[index] if record else None
            settings.append(by_name.saved_settings(optimizer, names, saved, summary, copies))
    names = {weight: name for weight, name in names.items() if weight not in afresh}
    with grid.together():
        loaded = reader.read({key: state.own[name] for name, key in keys.items()})
        for optimizer, groups in zip(optimizers, settings, strict=True):
            optimizer.state.clear()  # or the rank would hold two states
            saved = _read_entries(reader, "state", optimizer, names, places)
            by_name.restore(optimizer, names, places, groups, saved)
        if record and (has_own or is_seeded_alike):
            _set_random_state(record["random"], grid.peers.device)
    others = {name: loaded[key] for name, key in keys.items()}
    others = {name: one for name, one in others.items() if not isinstance(one, Tensor)}
    return others, record.get("extra")


class _Reader:
    """Reads values by their keys, on one rank."""

    def __init__(self, folder: Path) -> None:
        if not (folder / _METADATA).is_file():
            raise FileNotFoundError(f"{folder} has no checkpoint: there is no {_METADATA} in it.")
        self.folder, self._storage = folder, FileSystemReader(folder)
        self._metadata = self._storage.read_metadata()
        self._storage.set_up_storage_reader(self._metadata, False)
        self.items = self._metadata.state_dict_metadata
        ends: dict[str, int] = {}
        for place in self._metadata.storage_data.values():
            end = place.offset + place.length
            ends[place.relative_path] = max(end, ends.get(place.relative_path, 0))
        for name, end in ends.items():
            if (folder / name).stat().st_size < end:
                raise OSError(f"{folder / name} is incomplete.")

    def read(self, rooms: dict[str, Any]) -> dict[str, Any]:
        """Fill the tensors, and replace the other values."""
        planner = DefaultLoadPlanner(**_FLAT)
        planner.set_up_planner(rooms, self._metadata)
        self._storage.read_data(planner.create_local_plan(), planner).wait()
        return planner.state_dict


def _model_keys(reader: _Reader, state: UncutState) -> dict[str, str]:
    """Return the key of each of this rank's tensors, having checked those of all ranks."""
    saved = {key.removeprefix("model."): key for key in reader.items if key.startswith("model.")}
    keys = {
        first: next((saved[name] for name in names if name in saved), "")
        for first, names in state.names.items()
        if first == names[0]
    }
    missing = [name for name, key in keys.items() if not key]
    unexpected = [name for name in saved if name not in state.names]
    if missing or unexpected:
        fault = f"lacks {listed(missing)}" if missing else f"also has {listed(unexpected)}"
        raise ValueError(f"The checkpoint in {reader.folder} is not this model's: it {fault}.")
    for name, key in keys.items():
        item, want = reader.items[key], state.outline[name]
        if isinstance(item, TensorStorageMetadata) and item.size != want.shape:
            raise ValueError(
                f"{name} has the shape {tuple(want.shape)}, and in the checkpoint in "
                f"{reader.folder} {tuple(item.size)}."
            )
    return {name: key for name, key in keys.items() if name in state.own}


def _record_for(reader: _Reader, grid: Grid) -> tuple[dict[str, Any], bool]:
    """Return what the nearest rank saved for itself, and whether that was of this replica."""
    if (first := "ranks.0/0") not in reader.items:
        return {}, False
    has_own = f"ranks.{grid.replica}/0" in reader.items
    replica = grid.replica if has_own else 0
    size = sum(key.startswith("ranks.0/") for key in reader.items)
    key = f"ranks.{replica}/{grid.peers.rank if size == grid.peers.size else 0}"
    records = reader.read(dict.fromkeys((first, key)))
    if records[key]["extra"] is None:
        records[key]["extra"] = records[first]["extra"]
    return records[key], has_own


def _entries(
    reader: _Reader, part: str, optimizer: Optimizer, names: Mapping[Tensor, str]
) -> Iterator[tuple[str, Any, str, str, list[Tensor]]]:
    """Yield each entry's key and item, its weight's name, its own key, and that weight's slices."""
    weights: dict[str, list[Tensor]] = {}
    for one in (one for group in optimizer.param_groups for one in group["params"] if one in names):
        weights.setdefault(names[one], []).append(one)
    for key, item in reader.items.items():
        if match := re.fullmatch(rf"(?!model\.)[^.]+\.{part}\.(.+)", key):
            name = match[1]
            while name and name not in weights:  # an optimizer's own key may have dots too
                name = name.rpartition(".")[0]
            if name:
                yield key, item, name, match[1].removeprefix(f"{name}."), weights[name]


def _without_state(
    reader: _Reader,
    optimizer: Optimizer,
    names: Mapping[Tensor, str],
    places: Mapping[Tensor, Place],
) -> set[Tensor]:
    """Return the slices whose saved state cannot be cut, or raise if they need it.

    Those of a tied weight do not, since each step gives them the rows of the whole.
    """
    found: set[Tensor] = set()
    for _, item, name, key, weights in _entries(reader, "state", optimizer, names):
        place = places.get(weights[0])
        if place and getattr(item, "size", ()) not in ((), place.shape):
            if not place.is_copy:
                raise by_name.not_elementwise(name, key)
            found.update(weights)
    return found


def _read_entries(
    reader: _Reader,
    part: str,
    optimizer: Optimizer,
    names: Mapping[Tensor, str],
    places: Mapping[Tensor, Place],
) -> dict[str, dict[str, Any]]:
    """Return the "state" or the "param_groups" of each of the optimizer's weights."""
    owners: dict[str, tuple[str, str]] = {}
    rooms: dict[str, Any] = {}
    for key, item, name, own_key, weights in _entries(reader, part, optimizer, names):
        owners[key] = name, own_key
        if not isinstance(item, TensorStorageMetadata):
            rooms[key] = None
        elif weights[0] in places and item.size:
            for one in weights:
                add_part(
                    rooms, key, places[one], torch.empty_like(one, dtype=item.properties.dtype)
                )
        else:
            rooms[key] = by_name.room_for(weights[0], item.size, item.properties.dtype)
    found: dict[str, dict[str, Any]] = {}
    for key, value in reader.read(rooms).items():
        found.setdefault(owners[key][0], {})[owners[key][1]] = value
    return found


def _random_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state | {"cpu": torch.get_rng_state()}


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
