"""torchtitan's trainer with stagegrad's stage and fitted schedules."""

import copy
import dataclasses
import importlib.metadata
import logging
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from stagegrad._engine.arguments import to_flag, to_limit
from stagegrad._torch import titan
from stagegrad.pipelining import FittedSchedule, PipelineStage
from stagegrad.pipelining._adapters.steps import our_stages
from stagegrad.schedules import Cost, Schedule, measure

__all__ = ["measure_layers", "use_stagegrad"]

_Config = TypeVar("_Config")  # torchtitan's Trainer.Config

_SUPPORTED = "0.4."
# torchtitan logs the loss from the first rank under this name, and else from the last.
_LOGS_FROM_FIRST_RANK = "ZBVZeroBubble"
# Each sets something of the cut or the order.
_CONTRADICTING = (
    "pipeline_parallel_module_fqns_per_model_part",
    "pipeline_parallel_layers_per_stage",
    "pipeline_parallel_schedule_csv",
    "pipeline_parallel_max_outstanding_sends",
    "pp_max_unsharded_active_stages",
)

_logger = logging.getLogger(__name__)


def use_stagegrad(
    config: _Config,
    *,
    hold_limit: int | None = None,
    fuse: bool = False,
    schedule: Schedule | None = None,
) -> _Config:
    """Return a copy of a `Trainer.Config` whose pipeline runs stagegrad's stage.

    Args:
        config: What one of torchtitan's config functions returns. It is not changed.
        hold_limit: As for `PipelineStage`: the most bytes that may wait for W in one stage.
        fuse: As for `PipelineStage`.
        schedule: A cut, placement and order to use instead of torchtitan's. Its layers are the
            embedding, each block and the head, as `measure_layers` returns them.
    """
    given = _checked(config)
    trainer = titan.trainer_class(given)
    if issubclass(trainer, _Splitting):
        raise ValueError("use_stagegrad has been applied to this config. Pass all options at once.")
    if not isinstance(schedule, Schedule | None):
        raise TypeError(
            f"schedule must be a Schedule, not {type(schedule).__name__}. Get one from "
            "stagegrad.schedules.fit or Schedule.load."
        )

    # A config builds the class in which its own class is defined.
    class Trainer(_Splitting, trainer):  # type: ignore[misc, valid-type]
        _options = _Options(to_limit(hold_limit, "hold_limit"), to_flag(fuse, "fuse"), schedule)

        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(type(given)):  # type: ignore[misc]
            pass

    fields = {f.name: getattr(given, f.name) for f in dataclasses.fields(given) if f.init}
    if schedule is not None:
        fields["parallelism"] = dataclasses.replace(
            given.parallelism,
            pipeline_parallel_degree=len(schedule.actions),
            pipeline_parallel_schedule=_name_for(schedule),
            pipeline_parallel_layers_per_stage=None,
        )
    return Trainer.Config(**fields)


def _checked(config: Any) -> Any:
    try:
        version = importlib.metadata.version("torchtitan")
    except importlib.metadata.PackageNotFoundError:  # it runs from a checkout
        version = _SUPPORTED
    if not version.startswith(_SUPPORTED):
        raise RuntimeError(
            f"stagegrad works with torchtitan {_SUPPORTED}x, and {version} builds its pipeline "
            "in another way. Install torch 2.15 and torchtitan==0.4.0, and then stagegrad again."
        )
    from torchtitan.trainer import Trainer

    if not isinstance(config, Trainer.Config):
        raise TypeError(f"config must be a torchtitan Trainer.Config, not {type(config).__name__}")
    return config


@dataclasses.dataclass(frozen=True)
class _Options:
    hold_limit: int | None
    fuse: bool
    schedule: Schedule | None


class _Splitting:
    """Goes in front of a torchtitan trainer, and swaps some of what builds its pipeline.

    torchtitan has no setting for the class of its stages. The swap ends with the constructor.
    """

    _options: ClassVar[_Options]
    engine: Any

    def __init__(self, config: Any) -> None:
        self._stages: list[PipelineStage] = []
        self._steps = 0
        options = self._options

        def build_stage(part: nn.Module, index: int, *args: Any, **kwargs: Any) -> PipelineStage:
            limit = options.hold_limit
            # The first stage's all-to-alls move with the work that a limit runs early. Ranks with
            # different numbers of tokens would disagree on when that is, and wait for each other.
            if limit and index == 0 and config.parallelism.expert_parallel_degree > 1:
                limit = 0
            stage = PipelineStage(part, index, *args, hold_limit=limit, fuse=options.fuse, **kwargs)
            self._stages.append(stage)
            return stage

        fitted = {} if options.schedule is None else _builders_for(options.schedule, config)
        with titan.building_with(stage=build_stage, **fitted):
            super().__init__(config)  # type: ignore[call-arg]
        if self.engine.parallelism_context.pp_enabled and not (
            self._stages and our_stages(self.engine.pp_schedule) == self._stages
        ):
            self.close()  # type: ignore[attr-defined]
            raise RuntimeError(
                f"{self.engine.model_cls.__name__} builds pipeline stages of its own, which "
                "use_stagegrad cannot replace. Train it without use_stagegrad."
            )

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        """Log what the stages did in the second step. The first compiles and warms up."""
        result = super().train_step(*args, **kwargs)  # type: ignore[misc]
        self._steps += 1
        if self._steps == 2:
            for stage in self._stages:
                _logger.info("%s", stage.summary())
        return result


def _name_for(schedule: Schedule) -> str:
    return _LOGS_FROM_FIRST_RANK if schedule.placement[-1] == 0 else "Interleaved1F1B"


def _layer_names(blocks: int) -> list[list[str]]:
    """Return the modules of each layer that a schedule counts."""
    return [["tok_embeddings"], *([f"layers.{i}"] for i in range(blocks)), ["norm", "lm_head"]]


def _check_schedule(schedule: Schedule, config: Any) -> None:
    from torchtitan.distributed.cuda_graph import cuda_graphs_supported

    parallelism, layers = config.parallelism, sum(map(len, schedule.stages))
    for what, planned, actual in (
        ("ranks", len(schedule.actions), parallelism.pipeline_parallel_degree),
        ("microbatches", schedule.microbatches, parallelism.num_pp_microbatches),
        ("layers (the embedding, the blocks and the head)", layers, len(config.model.layers) + 2),
    ):
        if planned != actual:
            raise ValueError(
                f"The schedule was fitted for {planned} {what}, and this job has {actual}. "
                "Fit it again for this config."
            )
    for name in _CONTRADICTING:
        if getattr(parallelism, name) not in (None, ""):
            raise ValueError(f"parallelism.{name} contradicts the fitted schedule. Unset it.")
    if parallelism.pipeline_parallel_schedule != _name_for(schedule):
        raise ValueError(
            f"With this fitted schedule, leave parallelism.pipeline_parallel_schedule at "
            f"{_name_for(schedule)!r}. It only tells torchtitan which rank logs the loss."
        )
    if not config.training.disable_cuda_graphs and cuda_graphs_supported():
        raise ValueError(
            "A fitted schedule reads from the device in each step, which a CUDA graph cannot "
            "capture. Set training.disable_cuda_graphs = True, or leave out schedule=."
        )
    if config.dist_moe_runtime is not None:
        raise ValueError(
            "dist_moe_runtime plans its buffers for one of torch's schedules. Leave out schedule=."
        )


def _builders_for(schedule: Schedule, config: Any) -> dict[str, Callable[..., Any]]:
    """Return what stands in for torchtitan's cut, placement and order."""
    names = _layer_names(sum(map(len, schedule.stages)) - 2)

    def cut(*_: Any) -> list[list[str]]:
        return [[name for layer in stage for name in names[layer]] for stage in schedule.stages]

    def stages_of(rank: int, *_: Any) -> list[int]:
        _check_schedule(schedule, config)  # only now has the trainer applied the overrides
        return [stage for stage, owner in enumerate(schedule.placement) if owner == rank]

    def build_runtime(*, stages: list[PipelineStage], loss_fn: Any, **_: Any) -> FittedSchedule:
        def loss_alone(*args: Any, loss_metrics: Any = None, **kwargs: Any) -> Any:
            loss, metrics = loss_fn(*args, **kwargs)
            if loss_metrics is not None:
                loss_metrics.update(metrics)
            return loss

        # torchtitan's losses are already divided by the step's tokens.
        return FittedSchedule(stages, schedule, loss_alone, scale_grads=False)

    return {"cut": cut, "placement": stages_of, "order": build_runtime}


def measure_layers(
    config: Any, *, device: torch.device | str | int | None = None, progress: bool = True
) -> list[Cost]:
    """Measure the embedding, each block and the head of a `Trainer.Config`'s model, for `fit`.

    It takes one process, and room for one layer. The layers run on one microbatch, with the
    config's recomputation, compiled regions, precision and loss, but are not sharded.

    Args:
        config: What one of torchtitan's config functions returns. It is not changed.
        device: Where to run. By default, the accelerator, or the CPU if there is none.
        progress: Whether to report on stderr.
    """
    config = copy.deepcopy(_checked(config))
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model, loss_fn = _build_unsharded(config), config.loss.build()
    layers = _cut_into_layers(model, config)
    if hasattr(loss_fn, "set_lm_head"):
        titan.leave_head_to_loss(layers[-1], loss_fn)

    count = config.training.num_tokens_per_microbatch_per_dp_rank
    context = config.training.max_context_length
    positions = torch.arange(count, device=device) % context
    tokens = torch.arange(count, device=device) % config.model.vocab_size
    documents = config.dataloader.max_num_documents
    metadata = titan.attention_metadata(
        model, positions, max_num_documents=documents, max_context_length=context
    )
    return measure(
        layers,
        tokens,
        target=tokens,
        loss_fn=lambda output, target: loss_fn(output, target)[0],
        kwargs={
            "positions": positions,
            "attention_metadata": metadata,
            "aux_loss_denominators": torch.tensor([count], device=device),
        },
        device=device,
        recompute=False,  # the config has its own
        progress=progress,
    )


def _build_unsharded(config: Any) -> Any:
    """Return the model on the meta device, as a block of it computes under FSDP2."""
    from torchtitan.config import TORCH_DTYPE_MAP, apply_overrides
    from torchtitan.distributed.local_compile import apply_local_compile
    from torchtitan.models.base.module import Module
    from torchtitan.models.common.decoder import Decoder
    from torchtitan.tools.utils import set_default_dtype

    if config.override.imports:
        apply_overrides(config.override, config)
    if not isinstance(config.model, Decoder.Config):
        raise ValueError(
            f"{type(config.model).__qualname__} is not one of torchtitan's decoders. Pass its "
            "layers to stagegrad.schedules.measure yourself."
        )
    for _, part, *_ in config.model.traverse(Module.Config, recurse=True):
        part.param_init = None  # it varies with the depth, and would make equal blocks differ
    dtype = TORCH_DTYPE_MAP[config.training.mixed_precision_param]
    apply_local_compile(config.model.local_compile_regions)
    with torch.device("meta"), set_default_dtype(dtype):
        return titan.build_for_trial(config.model)


def _cut_into_layers(model: Any, config: Any) -> list[Any]:
    """Make each layer a stage of its own, so that the model's own code calls it."""
    layers = [titan.part_of(model, names) for names in _layer_names(len(model.layers))]
    for layer in layers[1:-1]:
        (vars(layer)["costs_as"],) = layer.layers.values()  # blocks that are alike are timed once
        if config.activation_remat is not None:
            config.activation_remat.apply(layer)
    return layers
