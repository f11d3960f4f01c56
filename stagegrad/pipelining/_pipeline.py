"""Pipeline: measures a model, fits a schedule to it, and runs it."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stagegrad._numbers import to_amount
from stagegrad._partition.spread.head import slices_for
from stagegrad.pipelining._planning.arguments import Settings, refuse_differences
from stagegrad.pipelining._planning.planner import Planner
from stagegrad.pipelining._runtime.devices import find_peers
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._runtime.runtime import Runtime
from stagegrad.pipelining._stage.stage import Stage, share_warnings
from stagegrad.pipelining._stage.timing import TimedPass
from stagegrad.pipelining._training.batches import Batch, Microbatches, named_tensors
from stagegrad.pipelining._training.example import study
from stagegrad.pipelining._training.gradients import clip
from stagegrad.pipelining._training.inputs import copied_bytes, form_of, without_item_count
from stagegrad.pipelining._training.local import take_local_model
from stagegrad.pipelining._training.optimizer_guard import OptimizerGuard
from stagegrad.pipelining._training.steps import Start, Steps
from stagegrad.pipelining._training.weights import Weights
from stagegrad.schedules import Schedule
from stagegrad.schedules.problem import check_size

Limit: TypeAlias = float | str | Sequence[float | str] | None


class Pipeline(Weights):
    """Trains an unedited model across ranks, on the fastest schedule that fits the memory.

    Every rank runs the same code on the same batches. As a module, a pipeline holds this rank's
    part of the model, under the uncut model's names.

    Args:
        model: Any module. It may be on the meta device. The pipeline shares this rank's layers
            with it, and keeps no others.
        x: An example batch, as large as any that will come. A mapping is the model's keywords,
            and a tuple its arguments. An `nn.Sequential` is given `x` as it is.
        target: The example's target, for `loss_fn`.
        loss_fn: Called as `loss_fn(output, target)` on each microbatch. It returns a scalar, or
            that and a dict of metrics. By default the loss is the model's own.
        count: Called as `count(x, target)` on each microbatch, for the weight of its loss. By
            default that is the number of labels that a cross-entropy averages over, or of rows.
        microbatches: How many parts a batch is divided into.
        memory: The most bytes that a step may allocate on a rank, apart from `.grad`: a number, a
            size such as "8GiB", or one of those for each rank.
        device_memory: The same for all that is on a rank: weights, gradients, the optimizer's
            state and the step. On an accelerator it is by default most of what is free.
        optimizer_copies: The size of the optimizer's state, as a multiple of the trained weights'.
        recompute: Whether layers may recompute activations, where that is faster within a limit.
        spread_output: Whether the output layer and its cross-entropy are cut into slices of the
            vocabulary, about one a rank. Its weight then needs an elementwise optimizer.
        kwargs: The example's keyword inputs, such as `attention_mask`.
        cut_at: The names of the modules to cut before, for a model that has no list of blocks.
        group: The pipeline's ranks. By default all of them, or this process alone.
        device: As for `init_distributed`. By default, the accelerator that the model or `x` is on.
        fuse: As for `PipelineStage`.
        wrap: Applied to each stage's module, for FSDP2, DDP or compiling. With it, every rank of
            the default group must build a pipeline, so that replicas agree on one schedule.
        schedule: A `Schedule` to run, in place of fitting one.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Any,
        *,
        target: Any = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        count: Callable[[Any, Any], float | Tensor] | None = None,
        microbatches: int | None = None,
        memory: Limit = None,
        device_memory: Limit = None,
        optimizer_copies: float = 2,
        recompute: bool = True,
        spread_output: bool = False,
        kwargs: Mapping[str, Any] | None = None,
        cut_at: Iterable[str] | None = None,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        fuse: bool = False,
        wrap: Callable[[nn.Module], nn.Module] | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        batch, _ = without_item_count(Batch(x, target, {} if kwargs is None else kwargs))
        if microbatches is None and schedule is None and isinstance(x, Microbatches):
            microbatches = len(x)
        peers = find_peers(group, _accelerator_of(model, batch) if device is None else device)
        has_replicas = wrap is not None and schedule is None and dist.is_initialized()
        everyone = Peers(None, peers.device) if has_replicas else peers
        given: Any = loss_fn, count, microbatches, memory, device_memory, optimizer_copies, cut_at
        given += recompute, spread_output, fuse, wrap, schedule
        settings = _agreed(Settings(*given), model, batch, peers, everyone)

        with everyone.together():
            options: dict[str, Any] = {"loss_fn": loss_fn, "count": count, "cut_at": cut_at}
            options["planned"] = schedule and schedule.stages[-1][-1] + 1
            options["slices"] = slices_for(peers.size) if settings.spread_output else 0
            studied, example = study(
                model, batch, peers.device, microbatches=settings.microbatches, **options
            )
            _check_layers(studied.layers.count, settings, peers.size)
        reserved = max(everyone.gather(copied_bytes(batch, peers.device)))
        planner = Planner(studied.layers, settings, peers, everyone)
        schedule = planner.cut(model, example.task, reserved, studied.weighing.watches)
        local = take_local_model(model, studied.layers, schedule, wrap, peers)
        super().__init__(model, local, peers)
        self._optimizer_guard = OptimizerGuard(self.named_parameters(), self._places, peers.size)

        stages = [
            Stage(module, index, len(schedule.stages), peers.device, fuse=fuse)
            for index, module in local.modules.items()
        ]
        share_warnings(stages, {"memory"})  # the plan has counted what W holds
        remembers, varies = peers.device.type != "cpu", studied.layers.varies
        self._runtime = Runtime(stages, schedule, peers, remembers=remembers, varies=varies)
        runs_all = dist.is_initialized() and dist.get_world_size() > peers.size
        self._steps = Steps(studied, local, self._runtime, peers, runs_all=runs_all)
        self._planner = planner
        mode = tuple(row[0] for row in peers.table([self._steps.mode()]))
        modules = list(local.modules.values())
        self._runtime.use(planner.settle(schedule, modules, mode, example.form, reserved))

    @property
    def schedule(self) -> Schedule:
        """The plan. Under a limit on memory, its order may change with the steps."""
        return self._runtime.schedule

    @property
    def metrics(self) -> dict[str, Tensor]:
        """The weighted means of the metrics that `loss_fn` gave in the last step or evaluation."""
        return self._steps.metrics

    @property
    def stages(self) -> tuple[Stage, ...]:
        """This rank's stages, for their `summary()` and `register_pass_hook()`."""
        return tuple(self._runtime.stages.values())

    def step(
        self, x: Any, target: Any = None, *, num_items_in_batch: Any = None, **kwargs: Any
    ) -> Tensor:
        """Add the gradient of the batch's loss to `.grad`, and return that loss.

        The loss is the weighted mean of the microbatches'. `num_items_in_batch` takes the place of
        the weights' sum, so that several steps make one batch.
        """
        start = self._start("step", Batch(x, target, kwargs), num_items_in_batch)
        if order := self._planner.order_for(start.mode, start.tasks, start.forms, start.copied):
            self._runtime.use(order)
        self._is_trained = True
        return self._steps.loss(start)

    def evaluate(
        self, x: Any, target: Any = None, *, num_items_in_batch: Any = None, **kwargs: Any
    ) -> Tensor:
        """Return the loss that `step` would. Call `eval()` first to turn dropout off."""
        start = self._start("evaluate", Batch(x, target, kwargs), num_items_in_batch)
        return self._steps.loss(start)

    def predict(
        self,
        x: Any,
        target: Any = None,
        fn: Callable[[Any, Any], Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Return the outputs that `loss_fn` would get, joined along the batch, on every rank.

        `fn(output, target)` shrinks each microbatch's before it is kept. Outputs that differ in
        another size than their first come as `Microbatches`.
        """
        return self._steps.outputs(self._start("predict", Batch(x, target, kwargs), None), fn)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip the gradients by the norm of the uncut model's, and return that norm."""
        most = to_amount(max_norm, "max_norm", math.inf)
        if (order := to_amount(float(norm_type), "norm_type", math.inf)) == 0:
            raise ValueError("norm_type must be more than 0")
        return clip(self.parameters(), set(self._local.ties.elsewhere()), most, order, self._peers)

    def train(self, mode: bool = True) -> Self:
        """Put the model in training mode, or take it out."""
        super().train(mode)
        for module in self._local.modules.values():  # each ends with the model's own `train`
            module.train(mode)
        return self

    def timeline(self) -> list[list[TimedPass]]:
        """As `FittedSchedule.timeline`, for the last `step`."""
        return self._runtime.timeline()

    def draw(self, path: str | os.PathLike[str]) -> None:
        """As `FittedSchedule.draw`, for the last `step`."""
        self._runtime.draw(path)

    def _start(self, call: str, batch: Batch, items: Any) -> Start:
        def check() -> bool:
            if call == "step" and not torch.is_grad_enabled():
                raise RuntimeError("step() needs gradients. Call evaluate() under torch.no_grad().")
            if call == "step" and self._local.slices is not None:
                self._local.slices.check_gradients()
            return self._check_loaded()

        if (model := self._model()) is not None:
            self.training = model.training
        batch, among_inputs = without_item_count(batch)
        start = self._steps.start(call, batch, among_inputs if items is None else items, check)
        if start.is_load_unshared:
            self._share_load()
        return start


def _accelerator_of(model: nn.Module, batch: Batch) -> torch.device | str | None:
    tensors = (*(tensor for _, tensor in named_tensors(batch)), *model.parameters())
    found = next((one.device for one in tensors if not (one.is_cpu or one.is_meta)), None)
    # Before anyone has chosen a device for this rank, `.cuda()` gives the first on every rank.
    is_unchosen = "LOCAL_RANK" in os.environ and found is not None and found.index == 0
    return found.type if found and is_unchosen else found


def _agreed(
    given: Settings, model: nn.Module, example: Batch, peers: Peers, everyone: Peers
) -> Settings:
    """Return the settings, checked, or raise on every rank."""
    with peers.together():
        settings = given.checked(peers.size)
        summary = {"number of ranks": peers.size} | settings.summary(model)
        shapes = {"example's shapes": form_of(example)[0]}
    refuse_differences(peers.gather(summary | shapes))
    if everyone.size > peers.size:
        refuse_differences(everyone.gather(summary))
    return settings


def _check_layers(count: int, settings: Settings, ranks: int) -> None:
    check_size(count, ranks, settings.microbatches)
    if settings.schedule and (planned := settings.schedule.stages[-1][-1] + 1) != count:
        raise ValueError(
            f"The schedule is for {planned} layers, and the model has {count}. A language model "
            f"has two more than its blocks, and spread_output=True adds {slices_for(ranks) - 1}."
        )
