"""The beginning and the end of a step, which torch tells no stage.

Scaling, recovery and changing shapes each need to know them, and to know the rank's other
stages. So torch's schedules are patched, in a way that only those with a stage of ours notice.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.pipelining import schedules as _schedules

from stagegrad._torch import fsdp, sharded_state
from stagegrad._torch.releases import since
from stagegrad._torch.tensors import tree_leaves
from stagegrad.pipelining._adapters.releases import StageBase
from stagegrad.pipelining._adapters.scaling import Scaling
from stagegrad.pipelining._stage.stage import Stage, share_warnings

# What a schedule carries from one action to the next, in one release or another.
_LEFT_BY_A_FAILURE = (
    "_internal_losses",
    "fwd_recv_ops",
    "bwd_recv_ops",
    "unshard_ops",
    "unsharded_stages",
    "_deferred_stages",
)

ALL_OR_NONE = "Only some stages have dynamic_shapes=True. Pass it to every stage on every rank."


class Step:
    """What the stages of a rank share during one `step()` or `eval()`."""

    def __init__(self, scaling: Scaling | None, is_uneven: bool) -> None:
        self.scaling = scaling
        self.is_uneven = is_uneven  # its microbatches may differ in shape


class Stepped(StageBase):
    """A stage that hears of its schedule's steps."""

    core: Stage
    _step: Step | None = None  # None between steps, and when the stage is driven by hand
    _dynamic_shapes = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _patch_schedules()
        super().__init__(*args, **kwargs)

    @property
    def submod(self) -> nn.Module:
        """The stage's module. It may be replaced between steps."""
        return self._submod

    @submod.setter
    def submod(self, module: nn.Module) -> None:
        self._submod = module
        if "core" in vars(self):
            self.core.module = module

    def _begin_step(self, step: Step) -> None:
        self._step = step

    def perform_reduce_grad(self, grad_scale_factor: int) -> None:
        """Reduce and scale the step's gradients, and leave the module sharded."""
        super().perform_reduce_grad(grad_scale_factor)
        # From 2.15, eval() leaves the root gathered, where zero_grad() misses the shards.
        if since(2, 15) and not self.has_backward and fsdp.is_sharded(self.submod):
            sharded_state.reshard(self.submod)

    def scale_grads(self, grad_scale_factor: int) -> None:
        """Divide what this step has added to the gradients."""
        if self._step is None or (self._step.scaling is None and self.has_backward):
            super().scale_grads(grad_scale_factor)
        elif self._step.scaling is not None:
            self._step.scaling.finish(self.submod, grad_scale_factor)


class _StepRunner:
    """Stands in for one schedule's `_step_microbatches`."""

    def __init__(self, schedule: Any) -> None:
        self._schedule = weakref.ref(schedule)  # a cycle would keep the model until a collection
        self._checked: list[object] = []  # the modules whose ties are known to be whole
        self._warned: set[str] = set()
        self._failure: str | None = None

    def __call__(
        self,
        arg_mbs: Any = None,
        kwarg_mbs: Any = None,
        target_mbs: Any = None,
        losses: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        schedule: Any = self._schedule()
        inputs = arg_mbs, kwarg_mbs, target_mbs, losses
        stages = our_stages(schedule)
        modules = [stage.submod for stage in stages if isinstance(stage.submod, nn.Module)]
        self._refuse_after_failure()
        schedule._check_inputs(*inputs)  # nothing has been sent, so a mistake here can be retried
        if len({stage._dynamic_shapes for stage in stages}) > 1:
            raise ValueError(ALL_OR_NONE)
        if modules != self._checked:
            _refuse_broken_ties(modules)
            self._checked = list(modules)

        count = schedule._n_microbatches
        scales = schedule._has_backward and schedule.scale_grads and count > 1
        is_uneven = stages[0]._dynamic_shapes and (_differ(arg_mbs) or _differ(kwarg_mbs))
        step = Step(Scaling(modules, count) if scales else None, is_uneven)
        share_warnings([stage.core for stage in stages], self._warned)
        loss_fn = schedule._loss_fn
        try:
            if not schedule._has_backward and target_mbs is None and losses is None:
                schedule._loss_fn = None  # torch's eval() would look for a target
            for stage in stages:
                stage._begin_step(step)
                stage.core.begin_step(count, has_backward=schedule._has_backward)
            return type(schedule)._step_microbatches(schedule, *inputs, *args, **kwargs)
        except BaseException as error:
            self._failure = type(error).__name__
            with contextlib.suppress(Exception):  # the first error is the one to report
                for stage in stages:
                    stage.clear_runtime_states()
                    stage.core.abandon()
                if stages[0].group_size == 1 or getattr(schedule, "_recovers_by_itself", False):
                    for name in _LEFT_BY_A_FAILURE:
                        getattr(schedule, name, []).clear()
                    self._failure = None
            raise
        finally:
            schedule._loss_fn = loss_fn
            for stage in stages:
                stage._step = None
            if step.scaling is not None:
                step.scaling.close()

    def _refuse_after_failure(self) -> None:
        if self._failure is not None:
            raise RuntimeError(
                f"An earlier step failed with {self._failure}, and its messages could be taken "
                "for this step's, so the schedule must be rebuilt. On every rank, make a new "
                "process group, new stages and a new schedule, and zero the gradients."
            )


def our_stages(schedule: Any) -> list[Stepped]:
    """Return those of a schedule's stages that are stagegrad's."""
    is_single = isinstance(schedule, _schedules.PipelineScheduleSingle)
    stages = [schedule._stage] if is_single else schedule._stages
    return [stage for stage in stages if isinstance(stage, Stepped)]


def shapes_in(microbatch: Any) -> tuple[object, ...]:
    """Return what tells microbatches of other sizes apart."""
    leaves = tree_leaves(microbatch)
    return tuple(one.shape for one in leaves if isinstance(one, Tensor) and not one.is_nested)


def _differ(microbatches: Sequence[Any] | None) -> bool:
    return len(set(map(shapes_in, microbatches or ()))) > 1


def _refuse_broken_ties(modules: list[nn.Module]) -> None:
    copies: dict[int, tuple[Tensor, str]] = {}
    for module in modules:
        for origin, parameter, name in sharded_state.origins(module):
            first, first_name = copies.setdefault(origin, (parameter, name))
            if first is not parameter:
                raise RuntimeError(
                    f"{first_name} and {name} were one shared weight, and sharding has untied "
                    "them, so each would train on a part of the gradient. Keep the weight out of "
                    "fully_shard() with ignored_params= and average its gradient yourself, or "
                    "use DistributedDataParallel. To untie it on purpose, copy it before sharding."
                )


def _with_step_runner(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def wrapper(schedule: Any, *args: Any, **kwargs: Any) -> None:
        initialize(schedule, *args, **kwargs)
        if our_stages(schedule):
            schedule._step_microbatches = _StepRunner(schedule)

    return wrapper


@functools.cache
def _patch_schedules() -> None:
    kind: Any
    for kind in (_schedules.PipelineScheduleSingle, _schedules.PipelineScheduleMulti):
        kind.__init__ = _with_step_runner(kind.__init__)

    # This guard protects torch's split, which would run a compiled region twice. A stage has
    # no way to opt out of it, and unwrapping the modules would rename the model's parameters.
    guard = _schedules._check_torch_compile_compatibility

    def guard_others(stages: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        guard([stage for stage in stages if not isinstance(stage, Stepped)], *args, **kwargs)

    _schedules._check_torch_compile_compatibility = guard_others
