"""One call of a pipeline: checked on every rank, run, and summed up."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.recomputation import Recomputation
from stagegrad._torch.modules import count_call_hooks
from stagegrad.pipelining._runtime.interpreter import Work
from stagegrad.pipelining._runtime.peers import Number, Peers
from stagegrad.pipelining._runtime.runtime import Runtime
from stagegrad.pipelining._stage.stage import Output
from stagegrad.pipelining._training import predictions
from stagegrad.pipelining._training.batches import Batch
from stagegrad.pipelining._training.calls import Loss
from stagegrad.pipelining._training.example import Model
from stagegrad.pipelining._training.gradients import overflow_of, spread_overflow
from stagegrad.pipelining._training.inputs import (
    InputGradients,
    checksum,
    copied_bytes,
    digest,
    form_of,
    host_copies,
    on_device,
)
from stagegrad.pipelining._training.labels import Counter
from stagegrad.pipelining._training.local import LocalModel
from stagegrad.pipelining._training.streams import draw, streams
from stagegrad.pipelining._training.weighing import MISCOUNTED, Shares

_FIGURES = 7  # that begin a rank's row in the exchange before a step
_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

_Run: TypeAlias = Callable[[Carried | None, Callable[[Any, Any], Any]], Any]  # takes a `finish`


class Start(NamedTuple):
    """A call that all the ranks have agreed to."""

    call: str
    tasks: list[Task]
    forms: list[Any]  # of each microbatch
    mode: tuple[float, ...]  # each rank's settings that may change what a layer does
    seed: int
    copied: int  # the most bytes that a rank has copied to its device
    forecast: list[float]
    items: float | None
    inputs: InputGradients
    is_load_unshared: bool  # whether some ranks have seen a load, and others have not


class Steps:
    """Runs a rank's part of a model on batches.

    With `runs_all`, every planned microbatch runs, since replicas share collectives.
    """

    def __init__(
        self, model: Model, local: LocalModel, runtime: Runtime, peers: Peers, *, runs_all: bool
    ) -> None:
        self._model, self._local, self._runtime, self._peers = model, local, runtime, peers
        self._runs_all = runs_all
        self._weights = list(local.state.parameters())
        self._modules = [part for one in local.modules.values() for part in one.modules()]
        self._metric_names: list[str] = []
        self._recomputations: dict[tuple[int, tuple[str, ...]], Recomputation] = {}
        self._first_observers, self._has_recomputed = self._observers(), False
        self.metrics: dict[str, Tensor] = {}

    def mode(self) -> int:
        """Return a number for this rank's settings that may change what a layer does."""
        device = self._peers.device.type
        casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        flags = [(one.training, vars(one).get("gradient_checkpointing")) for one in self._modules]
        trained = [weight.requires_grad for weight in self._weights]
        self._has_recomputed |= self._runtime.schedule.recomputes
        now = self._observers() if self._has_recomputed else self._first_observers
        return digest((casts, flags, trained, now != self._first_observers and now))

    def _observers(self) -> object:
        """Return what looks into the layers, and would see a recomputation."""
        return [*map(count_call_hooks, (None, *self._modules))], sorted(self._model.layers.replayed)

    def _recomputation(self, stage: int) -> Recomputation:
        if (key := (stage, self._runtime.schedule.recompute)) not in self._recomputations:
            self._recomputations[key] = self._local.parts[stage].recomputation(key[1])
        return self._recomputations[key]

    def start(self, call: str, batch: Batch, items: Any, check: Callable[[], bool]) -> Start:
        """Check a call on every rank, before any work. One exchange tells them all they need."""
        model, peers, ties = self._model, self._peers, self._local.ties
        error, has_loss, number = None, call != "predict", draw()
        numbers: Sequence[Number] = [0] * (_FIGURES + model.weighing.size)
        try:
            has_loaded = check()
            model.caller.check(batch)
            placed = on_device(batch, peers.device)
            parts, rows = model.divider.split(placed)
            inputs = InputGradients(parts)
            tasks = [model.caller.task(one, model.caller.loss_of) for one in inputs.microbatches]
            if not has_loss:
                tasks = [task._replace(wants_logits=True) for task in tasks]
            output = tasks[0]._replace(finish=lambda output, _: model.caller.result_of(output))
            model.layers.refresh(tasks[0] if has_loss else output, has_loss)
            if peers.device.type != "cpu":
                copies = map(host_copies, parts, model.divider.split(batch)[0])
                tasks = [task._replace(host_copies=next(copies)) for task in tasks]
            forms = list(map(form_of, parts))
            with torch.no_grad():
                forecast = (
                    model.weighing.forecast(parts, tasks, rows) if has_loss else numbers[_FIGURES:]
                )
            form = digest((call, [form[0] for form in forms], items is None))
            size, total = copied_bytes(batch, peers.device), checksum(placed, peers.device)
            numbers = [form, total, self.mode(), number, size, has_loaded, _as_number(items)]
            numbers = [*numbers, *forecast]
        except Exception as caught:
            error = caught
        table = peers.agree(error, [*numbers, *ties.figures()])
        columns = list(zip(*table, strict=True))
        shapes, values, mode, seeds, copied, loads, given = columns[:_FIGURES]
        if len(set(shapes)) > 1 or len(set(values)) > 1 or len(set(map(repr, given))) > 1:
            difference = "shapes, or in what they are to do" if len(set(shapes)) > 1 else "values"
            raise ValueError(
                f"The ranks' batches differ in their {difference}. Every rank of a pipeline must "
                "make the same call with the same batch: seed the data alike, and divide it only "
                "among data-parallel replicas."
            )
        if not 0 <= given[0] < math.inf:
            raise ValueError(f"num_items_in_batch must be 0 or more, not {given[0]}")
        ties.before_step([row[len(numbers) :] for row in table], trains=call == "step")
        # With the batch in it, replicas draw other masks, and tensor-parallel ranks the same.
        seed = int(seeds[0]) + int(values[0]) * 65_537
        forecasts, count = table[0][_FIGURES : len(numbers)], None if items is None else given[0]
        shared = mode, seed, int(max(copied)), forecasts, count
        return Start(call, tasks, forms, *shared, inputs, len(set(loads)) > 1)

    def loss(self, start: Start) -> Tensor:
        """Run a step or an evaluation, and return its loss."""
        weighing, peers, trains = self._model.weighing, self._peers, start.call == "step"
        given = start.forecast, len(start.tasks), start.items
        shares = weighing.shares(*given, runs_all=self._runs_all)
        losses: dict[int, Loss] = {}
        counters = dict(enumerate(map(Counter, shares.factors))) if weighing.watches else {}

        def counting(number: int, is_wanted: bool) -> contextlib.AbstractContextManager[Any]:
            return counters[number] if is_wanted and counters else contextlib.nullcontext()

        def run_stage(number: int, given: Carried | None, run: _Run, is_last: bool) -> Output:
            def finish(output: Any, target: Any) -> Loss:
                with counting(number, not weighing.watches_model):
                    return self._model.caller.loss_of(output, target)

            # A mean is known by how many came before it, so that number travels with the note.
            if weighing.watches_all_stages and given is not None:
                taken, note = given.note.split(" ", 1)
                counters[number].taken, given = int(taken), given._replace(note=note)
            if not is_last:
                with counting(number, weighing.watches_all_stages):
                    sent = run(given, finish)
                if weighing.watches_all_stages:
                    sent = sent._replace(note=f"{counters[number].taken} {sent.note}")
                return Output(sent)
            with counting(number, weighing.watches_model):
                loss = run(given, finish)
            metrics = loss.metrics and predictions.kept(dict(loss.metrics))
            losses[number] = Loss(predictions.plain(loss.value), metrics)
            # Scaling the loss spares a pass over every gradient.
            return Output(None, loss.value * (shares.shares[number] * shares.scale))

        def conclude() -> list[Number]:
            if trains:
                self._local.ties.after_step()
                if self._local.slices is not None:
                    self._local.slices.note_gradients(self._weights)
                start.inputs.add_up(peers)
            overflow = overflow_of(self._weights) if trains and peers.size > 1 else 0.0
            mismatch = weighing.mismatch(
                shares, counters, is_absolute=start.items is not None, is_last=bool(losses)
            )
            return [overflow, mismatch, *self._summed(losses, shares)]

        table = self._run(start, shares.numbers, run_stage, conclude)
        total, dtype, is_renamed, *means = table[self._last_rank][2:]
        if any(row[1] for row in table):
            raise RuntimeError(MISCOUNTED)
        if not all(math.isfinite(row[0]) for row in table) and math.isfinite(table[peers.rank][0]):
            spread_overflow(self._weights)
        if is_renamed:
            self._metric_names = peers.gather(_names_in(losses))[self._last_rank]
            means = peers.table(self._summed(losses, shares))[self._last_rank][3:]
        if trains:
            start.inputs.pass_on()
        scalar = functools.partial(torch.full, (), dtype=torch.float64, device=peers.device)
        pairs = zip(self._metric_names, means, strict=True)
        self.metrics = {name: scalar(mean).float() for name, mean in pairs}
        return scalar(total).to(_DTYPES[int(dtype)])

    def outputs(self, start: Start, shrink: Callable[[Any, Any], Any] | None) -> Any:
        """Run the forward passes, and return their outputs on every rank."""
        given, found = len(start.tasks), {}
        missing = self._runtime.schedule.microbatches - given if self._runs_all else 0

        def finish(output: Any, target: Any) -> Any:
            result = self._model.caller.result_of(output)
            return result if shrink is None else shrink(result, target)

        def run_stage(number: int, received: Carried | None, run: _Run, is_last: bool) -> Output:
            result = run(received, finish)
            if is_last:
                found[number] = predictions.kept(result)
            return Output(None if is_last else result)

        self._run(start, [*range(given), *[0] * missing], run_stage, tuple)
        outputs = [found[number] for number in sorted(found)][:given]
        return predictions.shared(outputs, self._last_rank, self._peers)

    @property
    def _last_rank(self) -> int:
        return self._runtime.schedule.placement[-1]

    def _run(
        self,
        start: Start,
        numbers: list[int],
        run_stage: Callable[[int, Carried | None, _Run, bool], Output],
        conclude: Callable[[], Sequence[Number]],
    ) -> list[list[float]]:
        peers, last = self._peers, len(self._runtime.schedule.stages) - 1
        with streams(start.seed, peers.device, self._model.layers.unspread, peers.rank) as begin:

            def forward(
                stage: int, number: int, module: nn.Module, given: Carried | None
            ) -> Output:
                def enter(layer: int) -> None:
                    torch.clear_autocast_cache()  # a checkpointed layer's casts would pile up
                    begin(numbers[number], layer)

                task = start.tasks[numbers[number]]._replace(enter=enter)
                enter(self._runtime.schedule.stages[stage][0])  # a compiled stage does not

                def run(received: Carried | None, finish: Callable[[Any, Any], Any]) -> Any:
                    part = self._local.parts[stage]
                    with self._recomputation(stage):
                        return part.run(module, received, task._replace(finish=finish))

                return run_stage(number, given, run, stage == last)

            keys = [digest((start.call, start.mode, start.forms[number])) for number in numbers]
            trains = start.call == "step"
            return self._runtime.run(Work(forward, keys, trains), conclude, is_timed=trains)

    def _summed(self, losses: dict[int, Loss], shares: Shares) -> list[Number]:
        """Return the loss, its dtype, whether the metrics have new names, and their means."""
        counted = [(loss, shares.shares[n]) for n, loss in losses.items() if shares.shares[n]]
        dtype = counted[0][0].value.dtype if counted else torch.float32
        total = sum(loss.value.double() * share for loss, share in counted) * shares.scale
        means = []
        for name in self._metric_names:
            found = [(one.metrics[name], share) for one, share in counted if name in one.metrics]
            weight = sum(share for _, share in found) or math.nan
            means.append(sum(value * share for value, share in found) / weight)
        is_renamed = bool(losses) and _names_in(losses) != self._metric_names
        return [total, dtype in _DTYPES and _DTYPES.index(dtype), is_renamed, *means]


def _names_in(losses: dict[int, Loss]) -> list[str]:
    return list(dict.fromkeys(name for loss in losses.values() for name in loss.metrics))


def _as_number(items: Any) -> Number:
    if isinstance(items, Tensor) and items.numel() == 1:
        return items
    try:
        return 0 if items is None else float(items)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"num_items_in_batch must be a number, not {items!r}") from None
