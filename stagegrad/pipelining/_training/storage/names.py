"""The names of a model's tensors."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")  # of `compile` and `checkpoint_wrapper`


def plain(name: str) -> str:
    """Return a name as it is in files, without the levels that torch's wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def tensors_of(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    """Return the parameters and the buffers, each under all of its plain names."""
    named = itertools.chain(
        module.named_parameters(recurse=recurse, remove_duplicate=False),
        module.named_buffers(recurse=recurse, remove_duplicate=False),
    )
    return {plain(name): tensor for name, tensor in named}


def synonyms(state: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return, for each name in a state dict with `keep_vars`, all the names of that tensor."""
    groups: dict[int | str, list[str]] = {}
    found = {}
    for name, value in state.items():
        found[plain(name)] = groups.setdefault(id(value) if isinstance(value, Tensor) else name, [])
        found[plain(name)].append(plain(name))
    return found


def listed(names: Collection[str], most: int = 6) -> str:
    """Return some of the names, for a message."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(itertools.islice(names, most)) + rest
