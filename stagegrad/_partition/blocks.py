"""Finds the blocks of a `transformers` model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from stagegrad._partition.trees import size_of


def find_blocks(model: Any, count: int | None) -> str:
    """Return the name of the text decoder's largest list of modules, of `count` if it has one."""
    named: Iterable[tuple[str, nn.Module]] = model.named_modules()
    lists = {name: part for name, part in named if isinstance(part, nn.ModuleList) and part}
    if not lists:
        raise ValueError("it has no list of blocks")
    decoder = set(model.get_decoder().modules()) if hasattr(model, "get_decoder") else set()

    def merit(name: str) -> tuple[bool, bool, int]:
        blocks = lists[name]
        return blocks in decoder, len(blocks) == count, size_of([*blocks.parameters()])

    return max(lists, key=merit)
