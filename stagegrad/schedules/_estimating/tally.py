"""Counts the FLOPs and the live bytes of a run on fake tensors."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stagegrad._partition.trees import tensors_in
from stagegrad._plan.meter import Meter
from stagegrad.schedules._cost import Cost
from stagegrad.schedules._measuring.trial import Reading, Sizes, Trial


class Tally(Meter):
    """Also follows each storage that an operator makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self._held = self._peak = 0
        self._followed: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        given = [tensor.untyped_storage() for tensor in tensors_in((args, kwargs))]
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if id(storage) not in self._followed and all(storage is not old for old in given):
                self._followed.add(id(storage))
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage), storage.nbytes())
        self._peak = max(self._peak, self._held)
        return result

    def cost(self, trial: Trial, flop_rate: float, sent: int, parameters: int) -> Cost:
        """Return a layer's cost on a device that does nothing but arithmetic."""
        list(trial.whole())  # so that every `.grad` exists
        flops, split = self._read(trial.split())
        _, whole = self._read(trial.whole())
        start, forward, seeded, input_pass, end = flops
        times = (work / flop_rate for work in (forward - start, input_pass - seeded))
        held_after_forward, held_after_input, transient = Sizes.of(split, whole)
        return Cost(
            next(times),
            next(times),
            (end - input_pass) / flop_rate,
            held_after_forward,
            held_after_input,
            sent=sent,
            transient=transient,
            parameters=parameters,
        )

    def attention(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """Stand in for a fused causal kernel, which a CPU build may not have for these shapes."""
        batch, heads, tokens, _ = query.shape
        reach = min(window or tokens, tokens)
        pairs = batch * heads * (reach * tokens - reach * (reach - 1) // 2)
        output: Tensor = _Attention.apply(query, key, value, self, pairs)  # type: ignore[no-untyped-call]
        return output

    def _release(self, identity: int, size: int) -> None:
        self._followed.discard(identity)
        self._held -= size

    def _read(self, pauses: Iterator[None]) -> tuple[list[int], list[Reading]]:
        start = self._peak = self._held
        flops, readings = [], []
        with self:
            for _ in pauses:
                flops.append(self.flops)
                readings.append(Reading(self._held - start, self._peak - start))
                self._peak = self._held
        return flops, readings


class _Attention(torch.autograd.Function):
    """Saves what FlashAttention saves, and counts its FLOPs for the pairs that are not masked."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tally: Tally, pairs: int
    ) -> Tensor:
        batch, heads, tokens, width = query.shape
        output = query.new_empty(batch, tokens, heads, value.shape[-1])
        log_sums = query.new_empty(batch, heads, tokens, dtype=torch.float32)
        tally.flops += 2 * pairs * (width + value.shape[-1])
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.tally, ctx.pairs = tally, pairs
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors[:3]
        # Three products are as wide as a query: the scores again, dQ and dK. Two are as a value.
        ctx.tally.flops += 2 * ctx.pairs * (3 * query.shape[-1] + 2 * value.shape[-1])
        return *map(torch.empty_like, (query, key, value)), None, None
