"""FittedSchedule: any `Schedule`, run on stagegrad's stages."""

import functools
import os
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import schedules as _schedules
from torch.distributed.pipelining import stage as _stage
from torch.distributed.pipelining.stage import _normalize_model_output_as_tuple as as_tuple

from stagegrad._engine.arguments import to_flag
from stagegrad._partition.blocks import layers_in
from stagegrad._partition.calls import Carried
from stagegrad._partition.recomputation import Recomputation
from stagegrad._torch import fsdp
from stagegrad._torch.tensors import tree_map_only
from stagegrad.pipelining._adapters.stage import Adapter
from stagegrad.pipelining._adapters.steps import shapes_in
from stagegrad.pipelining._runtime.forms import MeshName, find_mesh, mesh_name
from stagegrad.pipelining._runtime.interpreter import Work
from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.pipelining._runtime.runtime import Runtime
from stagegrad.pipelining._stage.microbatch import Gradients
from stagegrad.pipelining._stage.stage import Output, Stage
from stagegrad.pipelining._stage.timing import TimedPass
from stagegrad.schedules import Schedule


class FittedSchedule(_schedules.PipelineScheduleMulti):
    """Runs a `Schedule` on this rank's stages, with the `step()` and `eval()` of torch's schedules.

    It frees each message when it is done with it. If a pass raises, the step raises on every
    rank, and the next step is right.

    Args:
        stages: This rank's stagegrad stages, which `schedule.placement` names.
        schedule: The same on every rank, from `fit`, `simulate` or `Schedule.load`.
        loss_fn: Called as `loss_fn(output, target)` on each microbatch.
        scale_grads: Whether a step adds the gradient of the losses' mean, or else of their sum.
        options: torch's `args_chunk_spec`, `kwargs_chunk_spec` and `output_merge_spec`.
    """

    _stages: list[Any]
    _recovers_by_itself = True

    def __init__(
        self,
        stages: Any,
        schedule: Schedule,
        loss_fn: Callable[..., Any] | None = None,
        *,
        scale_grads: bool = True,
        **options: Any,
    ) -> None:
        own = _checked(stages, schedule)
        scale_grads = to_flag(scale_grads, "scale_grads")
        super().__init__(
            list(own), schedule.microbatches, loss_fn, scale_grads=scale_grads, **options
        )
        self.schedule = schedule
        self._recomputations = {one.stage_index: _recomputation(one, schedule) for one in own}
        self.stage_index_to_group_rank = dict(enumerate(schedule.placement))
        # torchtitan looks here for a W, and without one computes weight gradients in B.
        self.pipeline_order = {
            rank: list(map(_schedules._Action.from_str, actions))
            for rank, actions in enumerate(schedule.actions)
        }
        self._peers = Peers(own[0].group, own[0].device)
        cores: list[Any] = [_WithBuilder(one) if one.dw_builder else one.core for one in own]
        meshes = functools.partial(_find_mesh, own)
        self._runtime = Runtime(cores, schedule, self._peers, meshes=meshes)
        self._is_dynamic: bool | None = None  # known once the ranks have compared their schedules

    def timeline(self) -> list[list[TimedPass]]:
        """Return each rank's passes in the last step, in seconds since it began.

        Every rank must call this.
        """
        return self._runtime.timeline()

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Save the last step's timeline above the plan's, as `Schedule.draw` does.

        Every rank must call this, and the first writes the file.
        """
        self._runtime.draw(path)

    def _step_microbatches(  # type: ignore[override]
        self,
        arg_mbs: Any = None,
        kwarg_mbs: Any = None,
        target_mbs: Any = None,
        losses: Any = None,
        return_outputs: bool = True,
        **options: Any,
    ) -> None:
        arg_mbs, kwarg_mbs = self._check_inputs(arg_mbs, kwarg_mbs, target_mbs, losses)
        stages = {stage.stage_index: stage for stage in self._stages}
        outputs, own_losses = {}, {}

        def forward(index: int, number: int, module: nn.Module, given: Carried | None) -> Output:
            stage = stages[index]
            call = _in_forward_context(stage, number, module)
            with self._recomputations[index]:
                output = call(*(given.tensors if given else arg_mbs[number]), **kwarg_mbs[number])
            if not stage.is_last:
                return Output(Carried(stage._passed_on(as_tuple(output))))
            if return_outputs:
                outputs[number] = output
            if self._loss_fn is None:
                return Output(None)
            if target_mbs is None:
                raise ValueError("The rank with the last stage must pass target= for loss_fn.")
            self._maybe_compute_loss(stage, output, target_mbs, number, **options)  # type: ignore[no-untyped-call]
            loss = self._internal_losses.pop()
            # A loss keeps the stage's input through its graph, and may lie in a storage as large.
            own_losses[number] = tree_map_only(Tensor, lambda one: one.detach().clone(), loss)
            return Output(None, loss)

        def reduce(core: Stage) -> None:
            is_put_off = not getattr(self, "_finalize_gradients", True)  # new in torch 2.15
            if not (is_put_off and self._has_backward and fsdp.is_sharded(core.module)):
                core.reduce()
                if self._has_backward and self.scale_grads:
                    stages[core.stage_index].scale_grads(self._n_microbatches)

        keys = self._agreed_keys(list(zip(arg_mbs, kwarg_mbs, strict=True)))
        self._runtime.run(Work(forward, keys, self._has_backward, reduce))
        self._stages[-1].output_chunks[:] = (outputs[number] for number in sorted(outputs))
        if losses is not None and self._stages[-1].is_last:
            losses[:] = (own_losses[number] for number in sorted(own_losses))

    def _agreed_keys(self, inputs: list[Any]) -> list[Any]:
        """Return which microbatches are alike. Only the first rank may have been given them."""
        if self._is_dynamic is None:
            digest = zlib.crc32(repr((self.schedule.actions, self.schedule.recompute)).encode())
            table = self._peers.table([digest, self._stages[0]._dynamic_shapes])
            if len({row[0] for row in table}) > 1:
                raise ValueError(
                    "The ranks were given different schedules. Measured costs differ from rank to "
                    "rank, so fit on one rank and send the schedule to the others."
                )
            self._is_dynamic = any(row[1] for row in table)
        shapes = list(map(shapes_in, inputs))
        if not self._is_dynamic:
            return [0] * len(inputs)
        return list(zip(*self._peers.table(list(map(shapes.index, shapes))), strict=True))


class _WithBuilder:
    """A stage with torch's `dw_builder`: B is a whole backward pass, and W calls the user."""

    def __init__(self, stage: Adapter) -> None:
        self._stage, self._runners = stage, stage.dw_runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage.core, name)

    def backward(self, number: int, gradients: Gradients, *, is_whole: bool) -> Gradients:
        if not is_whole:
            self._stage._refuse_builder_under_ddp()
        found = self._stage.core.backward(number, gradients, is_whole=True)
        self._runners[number] = self._stage.dw_builder()  # type: ignore[misc]
        if is_whole:
            self.weight_pass(number)
        return found

    def weight_pass(self, number: int) -> None:
        self._runners.pop(number)()


def _in_forward_context(stage: Any, number: int, module: nn.Module) -> Callable[..., Any]:
    """Honour `register_forward_context`, which is new in torch 2.15."""
    if not getattr(stage, "_forward_contexts", None):
        return module
    info = _stage.PipelineStageInfo(stage_index=stage.stage_index, microbatch_index=number)  # type: ignore[attr-defined]
    return functools.partial(stage._call_with_forward_context, info, module)


def _recomputation(stage: Adapter, schedule: Schedule) -> Recomputation:
    """Find a stage's layers, if the schedule has any of them recompute."""
    grades = [schedule.recompute[layer] for layer in schedule.stages[stage.stage_index]]
    if set(grades) == {"none"}:
        return Recomputation({})
    found = layers_in(stage.core.module, len(grades))
    if found is None:
        raise ValueError(
            f"The schedule has layers of stage {stage.stage_index} recompute, and they cannot be "
            f"told apart in its module. Make that an nn.Sequential of the {len(grades)} layers "
            "that were measured, or fit with recompute=False."
        )
    return Recomputation(dict(zip(found, grades, strict=True)))


def _find_mesh(stages: list[Any], name: MeshName) -> DeviceMesh:
    """Look among the examples' meshes, then ask `get_mesh`, then look among the weights'."""
    for cache in (stage._mesh_cache for stage in stages if hasattr(stage, "_mesh_cache")):
        asked = cache._get_mesh_cb and cache._get_mesh_cb(name[0], None)
        for mesh in (*cache._cache.values(), asked):
            if isinstance(mesh, DeviceMesh) and mesh_name(mesh) == name:
                return mesh
    return find_mesh(name, [stage.core for stage in stages])


def _checked(stages: Any, schedule: object) -> list[Adapter]:
    """Return the stages in order, if they are the ones that the schedule gives this rank."""
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"schedule must be a Schedule from fit, simulate or Schedule.load, not "
            f"{type(schedule).__name__}"
        )
    own = list(stages) if isinstance(stages, Iterable) else [stages]
    if not own or not all(isinstance(stage, Adapter) for stage in own):
        raise TypeError("stages must be stagegrad.pipelining's PipelineStage, or from build_stage")
    own.sort(key=lambda stage: stage.stage_index)
    rank, ranks = own[0].group_rank, own[0].group_size
    if ranks != len(schedule.actions):
        raise ValueError(
            f"The schedule is for {len(schedule.actions)} ranks, and the stages' group has {ranks}."
        )
    count = len(schedule.stages)
    wanted = [index for index, owner in enumerate(schedule.placement) if owner == rank]
    if [(stage.stage_index, stage.num_stages) for stage in own] != [(i, count) for i in wanted]:
        raise ValueError(
            f"The schedule gives rank {rank} stages {wanted} of {count}, and it was handed "
            f"{[stage.stage_index for stage in own]} of {own[0].num_stages}. Build the stages "
            "from schedule.stages and schedule.placement."
        )
    return own
