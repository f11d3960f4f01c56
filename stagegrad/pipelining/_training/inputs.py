"""A batch's tensors: compared between the ranks, put on the device, and given their gradients."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stagegrad._partition.trees import size_of
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._training.batches import Batch, map_tensors, named_tensors

_SAMPLES = 1024  # of each tensor's values
_PRIME = 2_147_483_647


def digest(value: object) -> int:
    """Return a number that tells values apart by how they print."""
    return zlib.crc32(repr(value).encode())


def form_of(batch: Batch) -> tuple[Any, ...]:
    """Return all of a batch but the values of its tensors and objects."""
    tensors = [
        (name, None if one.is_nested else tuple(one.shape), one.dtype, one.requires_grad)
        for name, one in named_tensors(batch)
    ]
    plain = [entry for entry in batch.inputs() if isinstance(entry[1], int | float | str | None)]
    return tuple(tensors), tuple(sorted(plain, key=lambda entry: entry[0]))


def checksum(batch: Batch, device: torch.device) -> Tensor:
    """Return a number that depends on values from all over each tensor, all on the device."""
    total = torch.zeros((), dtype=torch.int64, device=device)
    for _, tensor in named_tensors(batch):
        if type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested:
            # A prime step does not keep to one column, as a round one could.
            steps = torch.arange(min(tensor.numel(), _SAMPLES), device=tensor.device) * _PRIME
            sample = tensor.detach().take(steps % max(1, tensor.numel())).view(torch.uint8)
            places = torch.arange(1, len(sample) + 1, device=tensor.device)
            total = (31 * total + (sample * (places**3 % 1_000_003)).sum()) % _PRIME
    return total


def on_device(batch: Batch, device: torch.device) -> Batch:
    """Return a batch on the device, with one copy of each tensor."""
    copies: dict[Tensor, Tensor] = {}

    def moved(_: str, tensor: Tensor) -> Tensor:
        if tensor not in copies:
            copies[tensor] = tensor.to(device, non_blocking=device.type != "cpu")
        return copies[tensor]

    return map_tensors(batch, moved)


def copied_bytes(batch: Batch, device: torch.device) -> int:
    """Return what `on_device` allocates."""
    return size_of(list({one for _, one in named_tensors(batch) if one.device != device}))


def without_item_count(batch: Batch) -> tuple[Batch, Any]:
    """Take out `num_items_in_batch`, which a `transformers` trainer puts among a model's inputs."""
    x, kwargs, items = batch.x, batch.kwargs, None
    if isinstance(x, Mapping) and "num_items_in_batch" in x:
        items = (x := dict(x)).pop("num_items_in_batch")
    if isinstance(kwargs, Mapping) and "num_items_in_batch" in kwargs:
        items = (kwargs := dict(kwargs)).pop("num_items_in_batch")
    return Batch(x, batch.target, kwargs), items


def host_copies(microbatch: Batch, given: Batch) -> list[tuple[Tensor, Tensor]]:
    """Pair each integer tensor of a microbatch with a copy of it as it was `given`.

    A copy from the device is complete once the host has next waited for it.
    """
    pairs = zip(named_tensors(microbatch), named_tensors(given), strict=True)
    return [
        (tensor, like.to("cpu", non_blocking=True))
        for (_, tensor), (_, like) in pairs
        if type(tensor) is Tensor and tensor.dim() <= 2 and not tensor.is_floating_point()
    ]


class InputGradients:
    """Cuts inputs that require grad off their graph, and gives it what all the ranks have added."""

    def __init__(self, microbatches: Sequence[Batch]) -> None:
        self._leaves: dict[Tensor, Tensor] = {}
        self.microbatches = [map_tensors(one, self._leaf) for one in microbatches]
        order = {one: None for batch in microbatches for _, one in named_tensors(batch)}
        self._inputs = [tensor for tensor in order if tensor in self._leaves]
        self._gradients: list[Tensor] = []

    def _leaf(self, _: str, tensor: Tensor) -> Tensor:
        if tensor.requires_grad and tensor not in self._leaves:
            self._leaves[tensor] = tensor.detach().requires_grad_()
        return self._leaves.get(tensor, tensor)

    def add_up(self, peers: Peers) -> None:
        """Sum each gradient over the ranks. A collective."""
        for leaf in map(self._leaves.__getitem__, self._inputs):
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            self._gradients.append(peers.sum(gradient.contiguous()))

    def pass_on(self) -> None:
        """Run the backward pass of whatever made the inputs."""
        if self._inputs:
            torch.autograd.backward(self._inputs, self._gradients)
