"""What a trial has shown of a model, and all that a stage needs in order to run its part."""

import dataclasses
from typing import NamedTuple

import torch

from stagegrad._partition.notes import Codec

BlockCall = tuple[str, int]  # a block's name, and how often it was called before
# A tensor, by the last block that began, the call that made it, how many such calls came before,
# and its place in the result. Another path through the model shifts few such names.
TensorName = tuple[BlockCall | None, str, int, int]


class Use(NamedTuple):
    """The last layers that need a tensor."""

    read: int
    written: int
    is_output: bool  # whether the model returns it


@dataclasses.dataclass
class Plan:
    """Modules and tensors go by their first names in the model."""

    device: torch.device
    is_sequential: bool  # a plain `nn.Sequential`, whose members get the keywords that they take
    members: list[str] | None  # its members, if they are the layers
    blocks: frozenset[str]
    outer: frozenset[str]  # the modules that have a block inside
    by_forward: bool  # the model calls its blocks' `forward`, and not the blocks
    slices: tuple[str, ...] = ()  # of a spread output layer. Each but the first begins a layer.
    codec: Codec = dataclasses.field(default_factory=Codec)

    # How a stage runs. See Note [Record and replay].
    opaque: frozenset[str] = frozenset()  # one entry of the tape each, and skipped in a replay
    hooked: frozenset[str] = frozenset()  # inside those, the ones whose hooks are replayed
    compiled: frozenset[str] = frozenset()  # the opaque ones without such hooks: they may be
    open: frozenset[str] = frozenset()  # those whose Python is replayed
    state: frozenset[str] = frozenset()  # the buffers that count as weights there

    # The layers.
    count: int = 0
    numbers: dict[BlockCall, int] = dataclasses.field(default_factory=dict)
    final: BlockCall | None = None  # the tail begins when this returns
    calls: dict[str, set[int]] = dataclasses.field(default_factory=dict)  # of each module
    users: dict[str, set[int]] = dataclasses.field(default_factory=dict)  # of each weight
    updated: frozenset[str] = frozenset()  # the buffers and weights that a forward pass changes
    uses: dict[TensorName, Use] = dataclasses.field(default_factory=dict)
    writers: frozenset[int] = frozenset()  # the layers that write to a tensor of an earlier one

    is_chain: bool = False  # only what a block is given passes into its layer
    needs_mode: bool = True  # the code between the modules computes something that is taped
    is_exact: bool = False  # the step has just the mode and the options that were tried
    varies: bool = True
    captures: bool = False  # a closure holds one of the weights itself, and not its module
    clears: bool = False  # tensors gather in a container that the end of the model empties
    draws: bool = False  # the replayed code draws from Python's or numpy's generator
    writes_inputs: bool = False
    kept: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # unread attributes
    outside: list[torch.Tensor] = dataclasses.field(default_factory=list)  # that the loss trains

    @property
    def tail(self) -> int:
        """The layer that has the output layer, or its first slice."""
        return self.count - max(1, len(self.slices))

    @property
    def replayed(self) -> frozenset[str]:
        """The modules of which a replay needs more than the type."""
        return self.open | self.opaque | self.hooked
