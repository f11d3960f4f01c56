"""Reads a rank's part of a `transformers` checkpoint, with the library's own conversions."""

import copy
import functools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagegrad._torch.pretrained import optional_patterns
from stagegrad.pipelining._runtime.forms import local_part
from stagegrad.pipelining._training.storage import adapters
from stagegrad.pipelining._training.storage.loads import Loads
from stagegrad.pipelining._training.storage.names import listed
from stagegrad.pipelining._training.storage.rows import parts_of
from stagegrad.pipelining._training.storage.skeleton import Skeleton
from stagegrad.pipelining._training.storage.uncut import UncutState, laid_out_as

WEIGHT_FILES = (  # in the order in which `from_pretrained` looks for them
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Unmatched(NamedTuple):
    """The names that only the model has, and those that only the checkpoint has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class PretrainedLoader:
    """One load. It does not communicate.

    `adapted` has the tensors that came with a saved adapter, which the base model's do not replace.
    """

    def __init__(
        self, skeleton: Skeleton, state: UncutState, loads: Loads, adapted: set[str]
    ) -> None:
        self._skeleton, self._state, self._loads, self._adapted = skeleton, state, loads, adapted
        self._targets = _targets(skeleton, state.names)
        self._derived = adapters.magnitudes(skeleton.root)
        self._written: dict[str, str] = {}  # by a tensor's first name, the name that it came under

    def load(self, source: str | os.PathLike[str], options: dict[str, Any]) -> Unmatched:
        """Load the model or the adapter that is in a folder, or on the Hub."""
        from transformers.utils.hub import cached_file, get_checkpoint_shard_files

        if not os.path.isdir(source) and (not isinstance(source, str) or os.path.exists(source)):
            raise NotADirectoryError(f"{source} is not a folder.")
        source = os.fspath(source)

        def find(name: str) -> str | None:
            return cached_file(source, name, **options, _raise_exceptions_for_missing_entries=False)

        for name in WEIGHT_FILES:
            if (path := find(name)) is not None:
                is_index = name.endswith(".json")
                files = (
                    get_checkpoint_shard_files(source, path, **options)[0] if is_index else [path]
                )
                unmatched = self._load_model(source, _Files(files))
                if find("generation_config.json") is not None:
                    self._load_generation_config(source, options)
                return unmatched
        if find("adapter_config.json") is not None:
            return self._load_adapter(source, options)
        raise FileNotFoundError(f"{source} has none of {', '.join(WEIGHT_FILES)}.")

    def _load_model(self, source: str, files: "_Files") -> Unmatched:
        """Convert on the meta device first, to check all and to see which parts are this rank's."""
        groups, unexpected = self._groups(files.outline)
        own, found = [], set()
        for convert in groups:
            outlined = convert(files.outline.__getitem__)
            unexpected += [name for name in outlined if name not in self._targets]
            names = [name for _, name, _ in self._fitting(outlined)]
            found.update(names)
            if any(name in self._state.own for name in names):
                own.append(convert)
        if not found:
            raise ValueError(
                f"{source} is not a checkpoint of a {type(self._skeleton.base).__name__}: none of "
                f"its weights fits. It has {listed(files.outline, 3)}."
            )
        self._loads.record(())
        for convert in own:
            for key, name, value in self._fitting(convert(files.read)):
                if name not in self._adapted:
                    self._write(key, name, value)
        missing = {key: names for key, names in self._targets.items() if found.isdisjoint(names)}
        optional = [key for key in missing if self._is_optional(key)]
        self._loads.allow_new(name for key in optional for name in missing.pop(key))
        names = [name for lacking in missing.values() for name in lacking]
        return Unmatched(list(dict.fromkeys(names)), unexpected)

    def _groups(self, outline: dict[str, Tensor]) -> tuple[list["_Conversion"], list[str]]:
        """Return the conversions that the checkpoint needs, and its keys that have no use."""
        from transformers import conversion_mapping
        from transformers import core_model_loading as core

        base, known = self._skeleton.base, self._targets
        transforms = conversion_mapping.get_model_conversion_mapping(base)
        renamings = [one for one in transforms if isinstance(one, core.WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, core.WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        groups: dict[str, _Conversion] = {}
        unexpected, prefix = [], base.base_model_prefix
        for key in sorted(outline, key=core.dot_natural_key):  # expert 2 comes before expert 10
            name, pattern = core.rename_source_key(key, renamings, converters, prefix, known)
            if name not in known and key in known:
                name, pattern = key, None
            if name in known:
                converter = None if pattern is None else by_pattern[pattern]
                group = groups.setdefault(name, _Conversion(name, converter, base, []))
                group.sources.append((key, pattern))
            else:
                unexpected.append(key)
        return list(groups.values()), unexpected

    def _fitting(self, converted: dict[str, Tensor]) -> Iterator[tuple[str, str, Tensor]]:
        """Yield the base model's name, the model's name and the value of what is to be written."""
        for key, value in converted.items():
            for name in self._targets.get(key, ()):
                want = self._state.outline[name]
                is_narrow = value.element_size() == 1 < want.element_size()
                if is_narrow and want.is_floating_point() and value.dim() > 1:
                    raise ValueError(
                        f"{key} is {value.dtype} in the checkpoint, so that is quantized. Load "
                        "the model with from_pretrained(), before building the Pipeline."
                    )
                is_new = self._loads.is_new(name)
                if value.shape == want.shape or (is_new and self._has_new_tokens(value, want)):
                    yield key, name, value
                elif not is_new:
                    raise ValueError(
                        f"{name} has the shape {tuple(want.shape)}, and in the checkpoint "
                        f"{tuple(value.shape)}. If it is a new head, or an embedding with new "
                        "tokens, name it with pipeline.mark_new() before loading."
                    )

    def _has_new_tokens(self, value: Tensor, want: Tensor) -> bool:
        size = getattr(self._skeleton.base.config.get_text_config(), "vocab_size", None)
        has_rows = value.dim() == want.dim() > 0 and value.shape[1:] == want.shape[1:]
        return has_rows and len(value) < len(want) == size

    @torch.no_grad()
    def _write(self, key: str, name: str, value: Tensor) -> None:
        if (own := self._state.own.get(name)) is None:
            return
        earlier = self._written.setdefault(self._state.names[name][0], key)
        for index, room in parts_of(own):
            given = value[index]
            fit = laid_out_as if given.shape == room.shape else _with_rows
            part = local_part(fit(room, given))
            if earlier != key and not torch.equal(local_part(room), part.to(own.device, own.dtype)):
                raise ValueError(
                    f"{earlier} and {key} are tied in the model, and differ in the checkpoint. "
                    "Build the model with tie_word_embeddings=False."
                )
            local_part(room).copy_(part)
        self._loads.record([name])
        for derived, (weight, derive) in self._derived.items():
            if weight in self._state.names[name] and self._loads.is_waiting(derived):
                self._write(derived, derived, derive(value.to(own.dtype)))

    def _is_optional(self, key: str) -> bool:
        """Whether `from_pretrained` would not miss it either."""
        patterns = [*optional_patterns(self._skeleton.base), r"\.num_batches_tracked$"]
        return any(re.search(pattern, key) for pattern in patterns)

    def _load_generation_config(self, source: str, options: dict[str, Any]) -> None:
        """Take the checkpoint's settings, but for those that the user has changed."""
        from transformers import GenerationConfig

        base = self._skeleton.base
        if base.can_generate():
            own = vars(base.generation_config)
            unchanged = vars(GenerationConfig.from_model_config(base.config))
            for name, value in vars(GenerationConfig.from_pretrained(source, **options)).items():
                if own.get(name) == unchanged.get(name):
                    own[name] = value

    def _load_adapter(self, source: str, options: dict[str, Any]) -> Unmatched:
        saved, outline = adapters.read_adapter(self._skeleton, source, options), self._state.outline
        if unexpected := [name for name in saved if name not in outline]:
            raise ValueError(
                f"The adapter in {source} has {listed(unexpected, 3)}, which the model lacks. Give "
                "get_peft_model() that adapter's config."
            )
        for name, value in saved.items():
            if value.shape != outline[name].shape:
                raise ValueError(
                    f"{name} has the shape {tuple(outline[name].shape)}, and in {source} "
                    f"{tuple(value.shape)}. Give get_peft_model() that adapter's config."
                )
        for name, value in saved.items():
            self._write(name, name, value)
            self._adapted.add(self._state.names[name][0])
        self._loads.record(())
        originals = adapters.original_names(self._skeleton.root)
        added = [name for name in outline if originals.get(name, name) is None]
        return Unmatched([name for name in added if name not in saved], [])


def _with_rows(own: Tensor, rows: Tensor) -> Tensor:
    """Return a weight, which may be sharded, with its first rows replaced."""
    padded = torch.cat([rows, rows.new_zeros(len(own) - len(rows), *own.shape[1:])])
    is_given = torch.ones_like(padded, dtype=torch.bool)
    is_given[len(rows) :] = False
    is_given, padded = (laid_out_as(own, one).to(own.device) for one in (is_given, padded))
    return torch.where(is_given, padded.to(own.dtype), own)


def _targets(skeleton: Skeleton, names: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return, for each name in the base model, the tensors that take its value."""
    originals = {
        name: original.removeprefix(skeleton.prefix)
        for name, original in adapters.original_names(skeleton.root).items()
        if name in names and original and original.startswith(skeleton.prefix)
    }
    direct: dict[str, list[str]] = {}
    for name, key in originals.items():
        direct.setdefault(key, []).append(name)
    targets = {}
    for key, found in direct.items():  # PEFT's copy of a tied weight is tied to nothing
        tied = {originals[other] for name in found for other in names[name] if other in originals}
        targets[key] = sorted({names[name][0] for one in tied for name in direct[one]})
    return targets


class _Conversion(NamedTuple):
    """Tensors in the files that together make one or more of the model's."""

    name: str  # of the first that they make
    converter: Any  # None if the one tensor is only renamed
    base: Any
    sources: list[tuple[str, str | None]]  # each key, and the converter's pattern that it matches

    def __call__(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(self.sources[0][0])}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources:
            converter.add_tensor(self.name, key, pattern, functools.partial(read, key))
        made = converter.convert(self.name, model=self.base, config=self.base.config)
        made = made[0] if isinstance(made, tuple) else made  # as in transformers 5.0
        return {name: one[0] if isinstance(one, list) else one for name, one in made.items()}


class _Files:
    """A checkpoint's tensors, which are read one at a time."""

    def __init__(self, paths: list[str]) -> None:
        from transformers.modeling_utils import load_state_dict

        self.outline: dict[str, Tensor] = {}
        self._paths: dict[str, str] = {}
        for path in paths:
            try:
                found = load_state_dict(path, map_location="meta")
            except Exception as error:
                raise OSError(f"{path} cannot be read. It may be incomplete: {error}") from error
            self.outline |= found
            self._paths |= dict.fromkeys(found, path)
        self._mapped = functools.lru_cache(1)(load_state_dict)

    def read(self, key: str) -> Tensor:
        from safetensors import safe_open

        if Path(path := self._paths[key]).suffix != ".safetensors":
            tensor: Tensor = self._mapped(path)[key]
            return tensor
        with safe_open(path, "pt") as file:  # anew, so that what has been read is unmapped
            tensor = file.get_tensor(key)
            return tensor
