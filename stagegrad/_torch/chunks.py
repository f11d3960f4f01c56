"""The protocol by which `torch.distributed.checkpoint` saves and loads a tensor in chunks.

This can go once the oldest supported torch has a public one that takes several chunks a rank.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor


class RowChunks(Tensor):
    """A tensor of which a rank has some rows.

    Attributes:
        parts: By their first rows. Each may be sharded in turn.
        is_copy: Whether another rank has the whole tensor, and saves it.
    """

    parts: dict[int, Tensor]
    is_copy: bool

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [chunk for chunk, _ in _chunks(self.parts)]

    def __create_write_items__(self, key: str, _: Any) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(key, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(
                    chunk, TensorProperties.create_from_tensor(shard), self.shape
                ),
            )
            for chunk, shard in _chunks({} if self.is_copy else self.parts)
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return next(shard for chunk, shard in _chunks(self.parts) if chunk.offsets == index.offset)


def _chunks(parts: Mapping[int, Tensor]) -> Iterator[tuple[ChunkStorageMetadata, Tensor]]:
    for start, part in parts.items():
        shard, offsets = part, [0] * part.dim()
        if isinstance(part, DTensor):
            shard, offsets = part.to_local(), list(part.__create_chunk_list__()[0].offsets)
        offsets[0] += start
        if shard.numel():
            yield ChunkStorageMetadata(torch.Size(offsets), shard.shape), shard
