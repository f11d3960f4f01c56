"""Writes what `from_pretrained` loads. Each rank writes its own weights, a shard at a time."""

import copy
import itertools
import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from stagegrad._torch.pretrained import conversions_used, has_own_code, unsaved_names
from stagegrad.pipelining._training.storage import adapters
from stagegrad.pipelining._training.storage.folders import drafting, flush
from stagegrad.pipelining._training.storage.names import listed
from stagegrad.pipelining._training.storage.pretrained_loading import WEIGHT_FILES
from stagegrad.pipelining._training.storage.skeleton import Skeleton
from stagegrad.pipelining._training.storage.uncut import UncutState

_SINGLE, _INDEX = WEIGHT_FILES[:2]
_SHARD = re.compile(r"model(-\d+)?-\d{5}-of-\d{5}\.safetensors")
_SHARD_BYTES = 5 * 10**9


def save_pretrained(skeleton: Skeleton, state: UncutState, folder: Path) -> None:
    """Save the model, or its adapters if it has any. A collective."""
    grid = state.grid
    with drafting(folder, grid) as draft:
        if adapters.settings_of(skeleton.root):
            adapters.write_adapters(skeleton, state, draft)
            shards = None
        else:
            shards = _write_shards(skeleton, state, draft)
        with grid.together():
            if grid.is_leader and shards is None:
                _move_files(draft, folder)
            elif grid.is_leader and shards is not None:
                _write_configs(skeleton, state, draft / "configs")
                _commit(shards, draft, folder)


def _write_shards(skeleton: Skeleton, state: UncutState, draft: Path) -> dict[str, dict[str, int]]:
    """Return the size of each tensor in each file."""
    grid, written = state.grid, {}
    with state.grid.together():
        from safetensors.torch import save_file
        from transformers.core_model_loading import revert_weight_conversion

        plan = _shards_by_rank(skeleton, state)
    for number, shards in enumerate(itertools.zip_longest(*plan, fillvalue=())):
        values = state.collect((name, rank) for rank, names in enumerate(shards) for name in names)
        with grid.together():
            if values:
                values = {name.removeprefix(skeleton.prefix): one for name, one in values.items()}
                values = _apart(revert_weight_conversion(skeleton.base, values))
                path = draft / f"{grid.peers.rank:05}-{number:05}"
                save_file(values, path, {"format": "pt"})
                flush(path)
                written[path.name] = {name: value.nbytes for name, value in values.items()}
        del values
    return {name: sizes for part in grid.gather(written) for name, sizes in part.items()}


def _apart(values: dict[str, Tensor]) -> dict[str, Tensor]:
    """A file cannot have one tensor under two names."""
    seen, apart = set(), {}
    for name, value in values.items():
        apart[name] = (value.clone() if value.data_ptr() in seen else value).contiguous()
        seen.add(value.data_ptr())
    return apart


def _shards_by_rank(skeleton: Skeleton, state: UncutState) -> list[list[list[str]]]:
    groups = _groups(skeleton, state)
    sizes = [sum(state.outline[name].nbytes for name in group) for group in groups]
    most = _SHARD_BYTES
    if state.grid.replicas > 1:  # they may shard, and then none can hold its pipeline rank's part
        most = min(most, sum(sizes) // (state.grid.replicas * state.grid.peers.size))
    shards: list[list[list[str]]] = [[] for _ in range(state.grid.peers.size)]
    filled = [0] * len(shards)
    for group, size in zip(groups, sizes, strict=True):
        rank = state.owner[group[0]]
        if not shards[rank] or filled[rank] + size > most:
            shards[rank].append([])
            filled[rank] = 0
        shards[rank][-1] += group
        filled[rank] += size
    return shards


def _groups(skeleton: Skeleton, state: UncutState) -> list[list[str]]:
    """Return the names to save. Those that make one tensor in the files are together."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as core

    base, prefix = skeleton.base, skeleton.prefix
    if outside := [name for name in state.names if not name.startswith(prefix)]:
        raise ValueError(
            f"from_pretrained() would not load {listed(outside, 3)}, outside the transformers "
            "model. Save this one with full_state_dict() or save_checkpoint()."
        )
    if getattr(base, "hf_quantizer", None) is not None:
        raise ValueError("A quantized model is saved only as adapters, or by save_checkpoint().")
    left_out = unsaved_names(base) | {
        target
        for target, source in base.get_expanded_tied_weights_keys(all_submodels=True).items()
        if source != target and prefix + source in state.names.get(prefix + target, ())
    }
    transforms = conversions_used(base)
    if transforms is None:
        transforms = conversion_mapping.get_model_conversion_mapping(base, add_legacy=False)
    converters: list[Any] = [
        one.reverse_transform() for one in transforms[::-1] if isinstance(one, core.WeightConverter)
    ]
    groups: dict[str, list[str]] = {}
    for name in state.names:
        if (key := name.removeprefix(prefix)) not in left_out:
            groups.setdefault(core.rename_source_key(key, [], converters)[0], []).append(name)
    return list(groups.values())


def _write_configs(skeleton: Skeleton, state: UncutState, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    base = skeleton.base
    config: Any = copy.deepcopy(base.config)
    weights = (state.outline.get(skeleton.prefix + name) for name, _ in base.named_parameters())
    dtypes = (one.dtype for one in weights if one is not None and one.is_floating_point())
    config.dtype = next(dtypes, config.dtype)
    config.architectures = [type(base).__name__.removeprefix("FSDP")]
    folder.mkdir()
    if has_own_code(base):
        custom_object_save(base, folder, config=config)
    config.save_pretrained(folder)
    if base.can_generate():
        base.generation_config.save_pretrained(folder)


def _commit(shards: dict[str, dict[str, int]], draft: Path, folder: Path) -> None:
    """Put the new weights beside the old, so that one step switches between them."""
    old = {path.name for path in folder.iterdir() if _SHARD.fullmatch(path.name)}
    if len(shards) == 1:
        (draft / next(iter(shards))).replace(folder / _SINGLE)
        old.add(_INDEX)
    else:
        for stem in itertools.chain(["model"], (f"model-{n}" for n in itertools.count(2))):
            names = {
                shard: f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
                for number, shard in enumerate(sorted(shards), 1)
            }
            if old.isdisjoint(names.values()):
                break
        index = {
            "metadata": {"total_size": sum(sum(sizes.values()) for sizes in shards.values())},
            "weight_map": {key: names[shard] for shard, sizes in shards.items() for key in sizes},
        }
        (draft / _INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        flush(draft / _INDEX)
        for shard, name in names.items():
            (draft / shard).replace(folder / name)
        (draft / _INDEX).replace(folder / _INDEX)
        (folder / _SINGLE).unlink(missing_ok=True)  # it would be read in place of the index
    _move_files(draft / "configs", folder)
    for name in old:
        (folder / name).unlink(missing_ok=True)


def _move_files(draft: Path, folder: Path) -> None:
    """Move each file to its place. A model card that is there already stays."""
    files = [path for path in sorted(draft.rglob("*")) if path.is_file()]
    for path in files:
        flush(path)
    for path in files:
        target = folder / path.relative_to(draft)
        target.parent.mkdir(exist_ok=True)
        if path.name != "README.md" or not target.exists():
            path.replace(target)
