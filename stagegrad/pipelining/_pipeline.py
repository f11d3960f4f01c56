"""Pipeline: measures a model, fits a schedule to it, and runs it."""

import os
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stagegrad._numbers import to_amount
from stagegrad._partition.copies import is_copy
from stagegrad._partition.trees import size_of, tensors_in
from stagegrad.pipelining._adapters.fitted import FittedSchedule
from stagegrad.pipelining._adapters.stage import PipelineStage
from stagegrad.pipelining._planning.arguments import Request, scalar_loss
from stagegrad.pipelining._runtime.devices import as_one_rank, find_peers
from stagegrad.pipelining._stage.timing import TimedPass
from stagegrad.pipelining._training.batches import Batch, moved
from stagegrad.pipelining._training.clipping import clip
from stagegrad.pipelining._training.local import take_local_model
from stagegrad.pipelining._training.weights import Weights
from stagegrad.schedules import Schedule

_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


class Pipeline(Weights):
    """Trains an unedited model across ranks, on the fastest schedule that fits the memory.

    Every rank runs the same code on the same batches. As a module, a pipeline holds this rank's
    part of the model, under the uncut model's names.

    Args:
        model: An `nn.Sequential`, or a `transformers` causal language model. It may be on the
            meta device. The pipeline shares this rank's layers with it, and keeps no others.
        x: An example batch, as large as any that will come. Its first dimension is the batch.
        target: The example's target.
        loss_fn: Called as `loss_fn(output, target)` on each microbatch. It returns a scalar.
        microbatches: How many equal parts a batch is divided into.
        memory: The most bytes that a step may allocate on a rank, apart from `.grad`: one
            number, or one for each rank.
        kwargs: The example's keyword inputs, such as `attention_mask`.
        group: The pipeline's ranks. By default all of them, or this process alone.
        device: Where this rank's layers run. By default, where the model or `x` is.
        fuse: As for `PipelineStage`.
        wrap: Applied to each stage's module, for FSDP2, DDP or compiling. With it, every rank of
            the default group must build a pipeline, so that replicas agree on one schedule.
        schedule: A `Schedule` to run, in place of measuring and fitting.

    Attributes:
        schedule: The plan.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Any,
        *,
        target: Any = None,
        loss_fn: Callable[[Any, Any], Tensor],
        microbatches: int | None = None,
        memory: float | Sequence[float] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        group: ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        fuse: bool = False,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        peers = find_peers(model, x, group, device)
        batch = Batch(x, target, {} if kwargs is None else kwargs)
        request = Request(model, batch, loss_fn, microbatches, memory, fuse, wrap, schedule)
        layers, schedule = request.plan(peers)

        super().__init__(model, take_local_model(model, layers, schedule, wrap, peers), peers)
        self.schedule = schedule
        self._inputs, self._fuse = layers.inputs, fuse
        self._loss = _ScaledLoss(loss_fn, self.schedule.microbatches)
        self._most_input = None if memory is None else size_of(x)
        self._weights = list(self.parameters())
        self._trained: list[bool] = []  # which weights required grad when the runners were made
        self._runners: dict[str, FittedSchedule] = {}
        self._last_runner: FittedSchedule | None = None

    def step(self, x: Any, target: Any = None, **kwargs: Any) -> Tensor:
        """Add the gradient of the microbatches' mean loss to `.grad`, and return that mean."""
        return self._run(Batch(x, target, kwargs), trains=True)

    def evaluate(self, x: Any, target: Any = None, **kwargs: Any) -> Tensor:
        """Return the microbatches' mean loss. Call `eval()` first to turn dropout off."""
        return self._run(Batch(x, target, kwargs), trains=False)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the gradients by the norm of the uncut model's, and return that norm."""
        most, order = (
            to_amount(value, name, float("inf"))
            for value, name in ((max_norm, "max_norm"), (float(norm_type), "norm_type"))
        )
        if order == 0:
            raise ValueError("norm_type must be more than 0")
        return clip(self.parameters(), set(self._local.ties.elsewhere()), most, order, self._peers)

    def train(self, mode: bool = True) -> Self:
        """Put the model in training mode, or take it out."""
        for module in (self._model(), *self._local.modules.values()):
            if module is not None:
                module.train(mode)
        return super().train(mode)

    @property
    def stages(self) -> tuple[PipelineStage, ...]:
        """This rank's stages in the last step, for their `summary()`."""
        return () if self._last_runner is None else tuple(self._last_runner._stages)

    def timeline(self) -> list[list[TimedPass]]:
        """As `FittedSchedule.timeline`, for the last `step`."""
        return self._stepped().timeline()

    def draw(self, path: str | os.PathLike[str]) -> None:
        """As `FittedSchedule.draw`, for the last `step`."""
        self._stepped().draw(path)

    def _stepped(self) -> FittedSchedule:
        if self._last_runner is None:
            raise RuntimeError("There is no timeline before a step has finished.")
        return self._last_runner

    def _run(self, batch: Batch, trains: bool) -> Tensor:
        runner, microbatches = self._begin(batch, trains)
        self._local.ties.before_step(trains)
        args, kwargs, targets = map(list, zip(*microbatches, strict=True))
        mean, code = runner._run(args, kwargs, targets, trains)
        if trains:
            self._local.ties.after_step()
            self._last_runner, self._is_trained = runner, True
        return torch.tensor(mean, dtype=_DTYPES[int(code)], device=self._peers.device)

    def _begin(self, batch: Batch, trains: bool) -> tuple[FittedSchedule, list[tuple[Any, ...]]]:
        """Check a step's arguments on every rank, before any message is sent."""
        error, figures = None, [0, 0]
        try:
            self._check_ready(batch, trains)
            microbatches = self._split(batch)
            kind = self._kind_of_step(batch, trains)
            figures = [zlib.crc32((kind + batch.form()).encode()), batch.checksum()]
        except Exception as caught:
            error = caught
        trained = [weight.requires_grad for weight in self._weights]
        table = self._peers.table([error is not None, trained != self._trained, *figures])
        failed, stale, forms, values = map(set, zip(*table, strict=True))
        if any(failed):
            with self._peers.together():
                if error is not None:
                    raise error
        if len(forms) > 1 or len(values) > 1:
            difference = "shapes, or in what they are to do" if len(forms) > 1 else "values"
            raise ValueError(
                f"The ranks' batches differ in their {difference}. Every rank of a pipeline must "
                "make the same call with the same batch: seed the data alike, and divide it only "
                "among data-parallel replicas."
            )
        if any(stale):  # which gradients are sent is found once for each runner
            self._runners, self._trained = {}, trained
        if kind not in self._runners:
            self._runners[kind] = self._new_runner()
        return self._runners[kind], microbatches

    def _check_ready(self, batch: Batch, trains: bool) -> None:
        if trains and not torch.is_grad_enabled():
            raise RuntimeError("step() needs gradients. Call evaluate() under torch.no_grad().")
        self._check_loaded()
        if (model := self._model()) is not None and model.training != self.training:
            self.training = model.training  # the model's own layers have followed it already
            for module in self._local.modules.values():
                for part in filter(is_copy, module.modules()):
                    part.training = model.training
        if trains and self._most_input is not None and size_of(batch.x) > self._most_input:
            self._most_input = None
            warnings.warn(
                "This batch is larger than the example, so the step may need more than memory=. "
                "Build the pipeline with the largest batch as its example.",
                stacklevel=5,
            )

    def _split(self, batch: Batch) -> list[tuple[Any, ...]]:
        """Return each microbatch's arguments, keywords and target, as this rank needs them."""
        device, own = self._peers.device, self._local.modules
        microbatches = []
        for x, target, keywords in batch.split(self.schedule.microbatches):
            args, kwargs = self._inputs(x, keywords)
            is_last = len(self.schedule.stages) - 1 in own
            microbatches.append((args if 0 in own else (), kwargs, target if is_last else None))
        if all(tensor.device == device for tensor in tensors_in(tuple(batch))):
            return microbatches
        return list(moved(microbatches, device))

    def _kind_of_step(self, batch: Batch, trains: bool) -> str:
        """Return all that may change the dtypes and the dimensions that the stages exchange."""
        device = self._peers.device.type
        casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        inputs = [(t.dtype, t.dim(), t.requires_grad) for t in tensors_in(batch.x)]
        return repr((trains, casts, inputs, sorted(batch.kwargs)))

    def _new_runner(self) -> FittedSchedule:
        count, peers = len(self.schedule.stages), self._peers
        options: dict[str, Any] = {"group": peers.group, "fuse": self._fuse, "dynamic_shapes": True}
        with as_one_rank():
            stages = [
                PipelineStage(module, index, count, peers.device, **options)
                for index, module in self._local.modules.items()
            ]
        for stage in stages:
            stage._monitor.warned.add("memory")  # the plan has counted what W holds
        runner = FittedSchedule(stages, self.schedule, self._loss, scale_grads=False)
        runner._sum_up = _total_and_dtype
        return runner


def _total_and_dtype(losses: list[Tensor]) -> tuple[float, int]:
    if not losses:
        return 0.0, 0
    dtype = losses[0].dtype
    return float(sum(loss.double() for loss in losses)), dtype in _DTYPES and _DTYPES.index(dtype)


class _ScaledLoss:
    """A microbatch's part in the mean. Scaling it spares a pass over every gradient."""

    def __init__(self, loss_fn: Callable[[Any, Any], Tensor], microbatches: int) -> None:
        self._loss_fn, self._microbatches = loss_fn, microbatches

    def __call__(self, output: Any, target: Any) -> Tensor:
        return scalar_loss(self._loss_fn, output, target) / self._microbatches
