"""What each microbatch's loss weighs in a step's, so that the sum is the whole batch's loss."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stagegrad._partition.calls import Task
from stagegrad._partition.layers import Layers
from stagegrad.pipelining._runtime.peers import Number
from stagegrad.pipelining._training.batches import Batch
from stagegrad.pipelining._training.labels import Counter, Recorder, Term

_NOISE = 0.3  # that dropout may give the ratio of two trials' losses
_CURE = "Give the pipeline count=, a function of a microbatch's x and target that gives its weight."


class Shares(NamedTuple):
    """The weights of one step."""

    numbers: list[int]  # of the microbatches that run; one may stand in for another
    shares: list[float]  # of each in the step's mean
    scale: float  # of that mean, for `num_items_in_batch`
    factors: list[list[float | None]]  # for each, of the cross-entropies that need their own
    counts: list[list[float]]  # for each, the forecast of each cross-entropy's count


class _Trial(NamedTuple):
    terms: list[Term]
    slopes: list[float | None]  # of the loss, by each term. None if it is no part of the loss.
    loss: float
    before_finish: int
    before_last: int


def _try(layers: Layers, task: Task) -> _Trial:
    with torch.inference_mode(False), torch.enable_grad():
        with Recorder(task) as recorder:
            loss = layers.trial(recorder.watching(task)).value
        slopes: Sequence[Tensor | None] = [None] * len(recorder.means)
        if recorder.means and loss.requires_grad:
            slopes = torch.autograd.grad(loss, recorder.means, allow_unused=True)
    found = [None if slope is None else float(slope) for slope in slopes]
    # A loss that calls slices spans several stages, so it is watched as the model is.
    places = len(found) if layers.is_spread else recorder.before_finish, recorder.before_last
    return _Trial(recorder.terms, found, float(loss.detach()), *places)


class Weighing:
    """What the example has shown of the loss.

    Attributes:
        watches_model: Whether the model takes a cross-entropy that counts, and not only `loss_fn`.
        is_sure: Whether the model ran on more rows than the example's microbatch has.
    """

    def __init__(
        self,
        layers: Layers,
        tasks: Sequence[Task],
        doubled: Callable[[int], Task],
        count: Callable[[Any, Any], Any] | None,
        microbatches: int,
    ) -> None:
        self._count, self._microbatches = count, microbatches
        self._terms: list[Term] = []  # that a step's `Counter` will see
        self._counted: list[int] = []  # those of them that are part of the loss
        once = _try(layers, tasks[0])
        self._take(once)
        number = next((n for n, task in enumerate(tasks) if self._has_labels(task)), 0)
        if number:
            self._take(once := _try(layers, tasks[number]))
        self._is_sum, self.is_sure = False, True
        try:
            twice = _try(layers, doubled(number))
        except Exception:
            self.is_sure = False
            return
        # A loss that does its own weighing doubles with its rows, and a mean does not.
        if len(twice.terms) != len(once.terms):  # one for each row
            self._terms, self._counted, self.watches_model = [], [], False
        pairs = zip(once.slopes, twice.slopes, strict=True) if self._counted else ()
        self._is_sum = any(
            one and two and abs(two / one - 2) < _NOISE
            for one, two in pairs or [(once.loss, twice.loss)]
        )
        if count is not None or self._is_sum:
            self._terms, self._counted, self.watches_model = [], [], False

    def _take(self, trial: _Trial) -> None:
        counted = [i for i, slope in enumerate(trial.slopes) if slope is not None]
        self.watches_model = any(i < trial.before_finish for i in counted)
        first = 0 if self.watches_model else trial.before_finish
        self._starts_early = trial.before_last > 0
        self._terms = trial.terms[first:] if counted and self._count is None else []
        self._counted = [i - first for i in counted] if self._terms else []

    def _has_labels(self, task: Task) -> bool:
        counts = (self._terms[i].forecast(task) for i in self._counted)
        return any(count is None or count > 0 for count in counts)

    @property
    def watches(self) -> bool:
        """Whether a step must count the labels that its loss is given."""
        return bool(self._counted)

    @property
    def watches_all_stages(self) -> bool:
        """Whether a stage other than the last may take one of the means."""
        return self.watches and self.watches_model and self._starts_early

    @property
    def size(self) -> int:
        """How many numbers `forecast` returns."""
        return self._microbatches * max(1, len(self._counted))

    def forecast(
        self, microbatches: Sequence[Batch], tasks: Sequence[Task], rows: Sequence[int]
    ) -> list[Number]:
        """Return each microbatch's counts, without waiting for the device."""
        found: list[Number] = []
        for microbatch, task, size in zip(microbatches, tasks, rows, strict=True):
            if self._count is not None:
                found.append(_checked(self._count(microbatch.x, microbatch.target)))
            elif not self._counted:
                found.append(size)
            for term in map(self._terms.__getitem__, self._counted):
                found.append(size if (count := term.forecast(task)) is None else count)
        return found + [0] * (self.size - len(found))

    def shares(
        self, forecast: Sequence[float], given: int, items: float | None, *, runs_all: bool
    ) -> Shares:
        """Return the weights of `given` microbatches.

        Those that weigh nothing are left out. But with `runs_all`, for replicas that must make the
        same collectives, the heaviest stands in for them and for any that are missing.
        """
        width = self.size // self._microbatches
        counts = [list(forecast[n * width : (n + 1) * width]) for n in range(given)]
        if not all(0 <= count < math.inf for row in counts for count in row):
            raise ValueError(f"A microbatch's weight must be 0 or more, and they are {counts}")
        totals = [sum(column) for column in zip(*counts, strict=True)]
        shares = [sum(row) / (sum(totals) or 1) for row in counts]
        scale = 1.0 if items is None else totals[0] / (items or math.inf)
        if self._is_sum and self._count is None:
            if items is not None:
                raise ValueError(
                    "The loss does its own weighing, so num_items_in_batch would divide it twice. "
                    "Leave that out, or make the loss a mean."
                )
            shares = [1 / self._microbatches] * given
        elif not self.is_sure and self._count is None and len(set(shares)) > 1:
            raise ValueError(
                "The microbatches differ in size or in labels, and the model did not run on twice "
                f"the example's rows, which would have shown whether its loss is a mean. {_CURE}"
            )
        numbers = [number for number, share in enumerate(shares) if share]
        shares = [shares[number] for number in numbers]
        if runs_all:
            heaviest = numbers[shares.index(max(shares))] if numbers else 0
            numbers += [heaviest] * (self._microbatches - len(numbers))
            shares += [0.0] * (len(numbers) - len(shares))
        factors = [
            self._factors(counts[number], totals, share)
            for number, share in zip(numbers, shares, strict=True)
        ]
        return Shares(numbers, shares, scale, factors, [counts[number] for number in numbers])

    def _factors(self, counts: list[float], totals: list[float], share: float) -> list[Any]:
        """Make each of several means that of its own labels in the whole batch, and none 0 / 0."""
        factors: list[float | None] = [None] * len(self._terms)
        for index, count, total in zip(self._counted, counts, totals, strict=False):
            if not (count and math.isclose(count, total * share)):
                factors[index] = count / (total * share or 1.0)
        return factors

    def mismatch(
        self, shares: Shares, counters: dict[int, Counter], *, is_absolute: bool, is_last: bool
    ) -> Number:
        """Return whether the labels that this rank's means were given differ from the forecast."""
        numbers = [number for number in counters if shares.shares[number]]
        if is_last and any(counters[number].taken != len(self._terms) for number in numbers):
            # The loss was compiled, or has other terms in this mode, so none can be checked.
            return any(factor is not None for n in numbers for factor in shares.factors[n])
        own = {
            column: term
            for column, term in enumerate(self._counted)
            if all(term in counters[number].counts for number in numbers)
        }
        if not (numbers and own):
            return False
        real = torch.stack([counters[n].counts[term] for n in numbers for term in own.values()])
        real = real.view(len(numbers), -1)
        rows = [[shares.counts[number][column] for column in own] for number in numbers]
        forecast = torch.tensor(rows, dtype=real.dtype, device="cpu")
        forecast = forecast.to(real.device, non_blocking=not real.is_cpu)
        if not is_absolute:
            real, forecast = real * forecast.sum(0), forecast * real.sum(0)
        return ((real - forecast).abs() > 1e-4 * forecast).any()


MISCOUNTED = (
    "The loss averaged over other numbers of labels than could be told from the batch beforehand, "
    f"so the microbatches were weighed wrongly. Zero the gradients. {_CURE}"
)


def _checked(count: object) -> Number:
    if isinstance(count, Tensor) and count.numel() == 1:
        return count
    try:
        return float(count)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"count must return a number, not {type(count).__name__}") from None
