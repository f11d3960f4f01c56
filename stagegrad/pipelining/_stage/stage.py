"""A stage: a function from values to values and a loss term, whose backward pass splits."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from stagegrad._clock import Clock
from stagegrad._engine.core import IN_ORDER
from stagegrad._engine.data_parallel import ddp
from stagegrad._engine.options import Options
from stagegrad._partition.calls import Carried
from stagegrad._torch import ddp as reducer
from stagegrad._torch import fsdp, sharded_state
from stagegrad._torch.dispatch import without_autocast
from stagegrad.pipelining._stage.backlog import Backlog
from stagegrad.pipelining._stage.microbatch import Gradients, Graph, Microbatch
from stagegrad.pipelining._stage.monitor import Figures, Monitor
from stagegrad.pipelining._stage.side_channels import Anchor
from stagegrad.pipelining._stage.summary import StepSummary
from stagegrad.pipelining._stage.timing import MarkedPass, PassHook, PassTimer


class Output(NamedTuple):
    """What a forward pass gives."""

    carried: Carried | None  # to the next stage
    loss: Any = None  # this stage's part of the step's loss: a scalar, or a tree of them


class _Kept(NamedTuple):
    """What a microbatch keeps from F until B."""

    inputs: tuple[Tensor, ...]
    edges: list[Any]  # of each output, or None if it needs no gradient
    loss: Any


class Stage:
    """Consecutive layers of a model, which one rank runs as one.

    Attributes:
        stage_index: The stage's place in the pipeline.
        is_first: Whether it takes the batch.
        is_last: Whether it ends the model.
    """

    def __init__(
        self,
        module: nn.Module,
        index: int,
        count: int,
        device: torch.device,
        *,
        fuse: bool = False,
        hold_limit: int | None = None,
    ) -> None:
        self.stage_index, self.is_first, self.is_last = index, index == 0, index == count - 1
        self.module, clock = module, Clock(device)
        self.passes: list[MarkedPass] = []  # of the latest step
        self.monitor = Monitor(index, clock)
        self.backlog = Backlog(hold_limit, self.monitor)
        self._options = Options(fuse=fuse)
        self._timer = PassTimer(clock)
        self._anchor, self._has_in_order_nodes = Anchor.make(), False
        self._kept: dict[int, _Kept] = {}
        self._microbatches = self._backward_count = 0
        self._has_backward = True

    @property
    def module(self) -> nn.Module:
        """The stage's module. It may be replaced between steps."""
        return self._module

    @module.setter
    def module(self, module: nn.Module) -> None:
        self._module = module
        if isinstance(module, DistributedDataParallel):
            ddp.register(module)

    def summary(self) -> StepSummary | None:
        """Return what the stage did in its last training step, or None before the first."""
        return self.monitor.summary()

    def register_pass_hook(self, hook: PassHook) -> RemovableHandle:
        """Call `hook` after each F, B and W, with a record of the pass and its times.

        While a hook is registered, the stage waits for its stream before and after each pass.
        The handle's `remove()` takes the hook off again.
        """
        return self._timer.register(hook)

    # ---- A step

    def begin_step(self, microbatches: int, *, has_backward: bool) -> None:
        """Start to count and to time a step's passes."""
        self._microbatches, self._backward_count = microbatches, 0
        self._has_backward, self.passes = has_backward, []
        if has_backward:
            self.monitor.figures = Figures(self.passes)

    @contextlib.contextmanager
    def running(self, kind: str, microbatch: int) -> Iterator[None]:
        """Frame a pass, and note its times unless it fails."""
        start = self._timer.mark()
        yield
        # A cached cast would be one node in the graphs of several microbatches.
        torch.clear_autocast_cache()
        self.passes.append(
            MarkedPass(self.stage_index, kind, microbatch, start, self._timer.mark())
        )
        self._timer.report(self.passes[-1])

    def forward(
        self,
        number: int,
        received: Carried | None,
        function: Callable[[nn.Module, Carried | None], Output],
    ) -> Carried | None:
        """Run F as `function(module, received)`, and return its values apart from their graph."""
        module = self._module
        if self._has_backward and fsdp.is_sharded(module):
            fsdp.begin_microbatch(module)
        is_replicated = isinstance(module, DistributedDataParallel)
        with module.no_sync() if is_replicated else contextlib.nullcontext():  # type: ignore[operator]
            carried, loss = function(module, received)
        outputs = carried.tensors if carried else ()
        if self._has_backward:
            edges = [get_gradient_edge(one) if one.requires_grad else None for one in outputs]
            self._kept[number] = _Kept(received.tensors if received else (), edges, loss)
        leaves = (
            one.detach().requires_grad_(one.requires_grad and self._has_backward) for one in outputs
        )
        return carried and Carried(tuple(leaves), carried.note)

    def backward(self, number: int, gradients: Gradients, *, is_whole: bool) -> Gradients:
        """Run B, or all of the backward pass, from a gradient or None for each output."""
        inputs, edges, loss = self._kept.pop(number)
        graph = Graph(edges, gradients, loss, inputs, len(inputs))
        with without_autocast():
            if is_whole:
                found = self.whole_pass(graph)
            else:
                found, microbatch = self.input_pass(graph)
                self.postpone(number, microbatch)
        return tuple(
            torch.zeros_like(one) if gradient is None and one.requires_grad else gradient
            for one, gradient in zip(inputs, found, strict=True)
        )

    def weight_pass(self, number: int, *, reduce: bool = False) -> None:
        """Run W."""
        with without_autocast():
            self.backlog.finish(number, self._module, reduce=reduce or self._is_final(number))

    def reduce(self) -> None:
        """End a step. FSDP2 reduces now, and DDP has done so in the last pass."""
        if fsdp.is_sharded(self._module):
            (sharded_state.reduce if self._has_backward else sharded_state.reshard)(self._module)

    def clear(self) -> None:
        """Free all that is held for microbatches, and discard their pending weight passes."""
        self._kept.clear()
        self.backlog.clear()
        self._backward_count = 0

    def abandon(self) -> None:
        """Leave nothing of a failed step but what it has added to `.grad`."""
        self.clear()
        if isinstance(self._module, nn.Module):  # torch's stage takes any callable
            sharded_state.abandon_step(self._module)
            for part in self._module.modules():
                if isinstance(part, DistributedDataParallel):
                    reducer.abandon_reduction(part)

    # ---- The backward pass over a graph, whoever has kept it

    def _is_final(self, number: int | None = None) -> bool:
        """Whether no other pass of the step has work left. `hold_limit` may have run some early."""
        return self._backward_count == self._microbatches and self.backlog.has_no_other(number)

    def whole_pass(self, graph: Graph, *, reduce: bool = False) -> Gradients:
        """Run B and W as one."""
        self._backward_count += 1
        microbatch = Microbatch(self._module, graph, self._options, whole=True)
        return self.backlog.run(microbatch, graph.inputs, reduce=reduce or self._is_final())

    def input_pass(self, graph: Graph) -> tuple[Gradients, Microbatch]:
        """Run B, and return the inputs' gradients and the pass that is left."""
        self._backward_count += 1
        if self.is_first:
            return (), self._begin_on_first_stage(graph)
        microbatch = self._plan_split(graph)
        self.monitor.look_at(microbatch, self._module, must_be_exact=False)
        gradients = self.backlog.run_input_pass(microbatch, self._module, graph.inputs)
        self.monitor.look_again(microbatch, self._module)
        return gradients, microbatch

    def postpone(self, number: int, microbatch: Microbatch) -> None:
        """Keep what `input_pass` has left, for W."""
        held, kept = microbatch.backward.core.held_bytes, self.monitor.kept
        if not self._runs_input_pass():
            held += kept.by_nodes + kept.by_checkpoints
        elif self.is_first and held:
            held += kept.by_checkpoints
        self.backlog.add(number, microbatch, held)

    def _plan_split(self, graph: Graph, unseen: int = 0) -> Microbatch:
        microbatch = Microbatch(
            self._module,
            graph,
            self._options._replace(accumulates_early=True, hold_limit=self.backlog.room(unseen)),
            whole=not self._runs_input_pass(),
            anchor=self._anchor if self._has_in_order_nodes else None,
        )
        if self._has_in_order_nodes or not microbatch.backward.core.traits & IN_ORDER:
            return microbatch
        self._has_in_order_nodes = True
        microbatch.close()
        return self._plan_split(graph, unseen)

    def _runs_input_pass(self) -> bool:
        """Nobody waits for the first stage, so its B does only what cannot be put off."""
        return not self.is_first or self.backlog.limit is not None or self._has_in_order_nodes

    def _begin_on_first_stage(self, graph: Graph) -> Microbatch:
        has_limit, unseen = self.backlog.limit is not None, self.monitor.kept.by_checkpoints
        microbatch = self._plan_split(graph, unseen)
        self.monitor.look_at(microbatch, self._module, must_be_exact=has_limit)
        if self._runs_input_pass():
            hidden = self.monitor.kept.by_checkpoints
            if has_limit and hidden != unseen:
                microbatch.close()
                microbatch = self._plan_split(graph, hidden)
            self.backlog.run_input_pass(microbatch, self._module, (), hidden)
        return microbatch


def share_warnings(stages: Sequence[Stage], warned: set[str]) -> None:
    """Make a rank's stages warn of each subject once between them."""
    for stage in stages:
        warned |= stage.monitor.warned
        stage.monitor.warned = warned
