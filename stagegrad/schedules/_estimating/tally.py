"""Counts the FLOPs, the memory traffic and the live bytes of a run on fake tensors."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagegrad._partition.trees import tensors_in
from stagegrad._plan.meter import Meter
from stagegrad.schedules._measuring.trial import Reading, Sizes, Trial


class Work(NamedTuple):
    """What a layer does with one microbatch."""

    flops: tuple[int, int, int]  # of F, B and W
    traffic: int  # the bytes that the operators of B and W read and write
    sizes: Sizes


class Tally(Meter):
    """Also follows each storage that an operator makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self._held = self._peak = self._traffic = 0
        self._followed: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if func is torch.ops.stagegrad.modelled_attention.default:
            query, _, value, reach = args
            self.flops += 2 * _pairs(query, reach) * (query.shape[-1] + value.shape[-1])
        operands, results = tensors_in((args, kwargs)), tensors_in(result)
        given = [tensor.untyped_storage() for tensor in operands]
        made = [one for one in results if all(one.untyped_storage() is not old for old in given)]
        if made:  # a view moves nothing
            self._traffic += sum(map(_bytes_touched, (*operands, *made)))
        for storage in (tensor.untyped_storage() for tensor in made):
            if id(storage) not in self._followed:
                self._followed.add(id(storage))
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self._peak = max(self._peak, self._held)
        return result

    def work(self, trial: Trial) -> Work:
        """Run a layer's passes, and count."""
        list(trial.whole())  # so that every `.grad` exists
        flops, traffic, split = self._read(trial.split())
        *_, whole = self._read(trial.whole())
        start, forward, seeded, input_pass, end = flops
        passes = forward - start, input_pass - seeded, end - input_pass
        return Work(passes, traffic[-1] - traffic[2], Sizes.of(split, whole))

    def attention(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """Stand in for a fused causal kernel, which a CPU build may not have for these shapes."""
        reach = min(window or query.shape[2], query.shape[2])
        output: Tensor = _Attention.apply(query, key, value, self, reach)  # type: ignore[no-untyped-call]
        return output

    def _release(self, identity: int, size: int) -> None:
        self._followed.discard(identity)
        self._held -= size

    def _read(self, pauses: Iterator[None]) -> tuple[list[int], list[int], list[Reading]]:
        start = self._peak = self._held
        flops, traffic, readings = [], [], []
        with self:
            for _ in pauses:
                flops.append(self.flops)
                traffic.append(self._traffic)
                readings.append(Reading(self._held - start, self._peak - start))
                self._peak = self._held
        return flops, traffic, readings


def _pairs(query: Tensor, reach: int) -> int:
    """Return how many of the queries' pairs with keys are not masked."""
    batch, heads, tokens, _ = query.shape
    return batch * heads * (reach * tokens - reach * (reach - 1) // 2)


def _bytes_touched(tensor: Tensor) -> int:
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


# An operator, since those are what a selective checkpoint keeps. It tells attention by its name.
@torch.library.custom_op("stagegrad::modelled_attention", mutates_args=())
def _kernel(query: Tensor, key: Tensor, value: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    raise NotImplementedError("the modelled attention runs on fake tensors only")


@_kernel.register_fake
def _outputs(query: Tensor, key: Tensor, value: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    batch, heads, tokens, _ = query.shape
    log_sums = query.new_empty(batch, heads, tokens, dtype=torch.float32)
    return query.new_empty(batch, tokens, heads, value.shape[-1]), log_sums


class _Attention(torch.autograd.Function):
    """Saves what FlashAttention saves, and counts its FLOPs for the pairs that are not masked."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tally: Tally, reach: int
    ) -> Tensor:
        output: Tensor
        output, log_sums = _kernel(query, key, value, reach)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.tally, ctx.pairs = tally, _pairs(query, reach)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors[:3]
        # Three products are as wide as a query: the scores again, dQ and dK. Two are as a value.
        ctx.tally.flops += 2 * ctx.pairs * (3 * query.shape[-1] + 2 * value.shape[-1])
        return *map(torch.empty_like, (query, key, value)), None, None
