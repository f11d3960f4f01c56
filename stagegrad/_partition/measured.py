"""Each layer of a model as a module of its own, for `measure` and `estimate`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.notes import replaced, tensors_of
from stagegrad._partition.parts import Part
from stagegrad._partition.plan import Plan
from stagegrad._partition.repeats import repeatable_blocks
from stagegrad._partition.replay import Args, Kwargs
from stagegrad._partition.signatures import call_layer
from stagegrad._partition.skeleton import Skeleton
from stagegrad._partition.stashes import Stashes
from stagegrad._partition.trial import Trial, TrialRun, has_saved_buffers, with_own_inputs
from stagegrad._torch.interception import running_checkpoint

# A layer's input and output are in a dict, or `measure` might spread a tuple over its arguments.
Box = dict[str, Any]


def measured_layers(
    skeleton: Skeleton, plan: Plan, sources: Mapping[str, nn.Module], task: Task, recompute: bool
) -> dict[str, Any]:
    """Return the keyword arguments of `measure`. The layers are made of the `sources`."""
    strangers = Stashes(sources.values(), task.finish).strangers
    others = [module for module in strangers if has_saved_buffers(module)]
    if plan.is_chain and plan.members is not None:
        members = [_Member(sources[path]) for path in plan.members]
        given = {"x": {"value": task.args[0]}, "kwargs": task.kwargs, "target": task.target}
        return {"modules": members, **given, "loss_fn": _Loss(task.finish, others)}

    # What the model's hooks gather would otherwise be there for the first step.
    stashes = Stashes(sources.values())
    stashes.of_modules.clear()  # `measure` swaps those
    layers: list[nn.Module] = []
    repeatable = repeatable_blocks(skeleton, plan, task) if recompute else set()
    for layer, (note, call) in enumerate(_recorded(skeleton, plan, task)):
        if call is not None:
            layers.append(_Block(sources[call.path], call, stashes, call.path in repeatable))
        else:
            part = Part(skeleton, lambda: plan, range(layer, layer + 1), sources)
            layers.append(OuterLayer(part, note, task, stashes, others * (layer == plan.count - 1)))
    x = {"value": task.args, "kwargs": task.kwargs}
    return {"modules": layers, "x": x, "loss_fn": _Loss(lambda loss, _: loss, [])}


def _recorded(
    skeleton: Skeleton, plan: Plan, task: Task
) -> list[tuple[str | None, "_BlockCall | None"]]:
    """Return the note that each layer receives, and its block's call if that is all it has."""
    found = []
    trial, received = Trial(skeleton), None
    with trial.running(task) as stashes:
        for layer in range(plan.count - 1):
            run = _Recording(trial, plan, range(layer, layer + 1), received, with_own_inputs(task))
            sent = run.run()
            stashes.restore()
            call = run.lone_block(skeleton, sent)
            if call is not None and not plan.is_chain and not run.can_call_alone():
                call = None
            stashes.restore()
            found.append((None if received is None else received.note, call))
            received = sent._replace(tensors=tuple(map(Tensor.detach, sent.tensors)))
    return [*found, (None if received is None else received.note, None)]


def _boxed(value: Any) -> Box:
    return {"value": value, "nothing": torch.empty(0)}  # `measure` wants a tensor, if none is sent


class _Loss(nn.Module):
    """A module, so that `measure` leaves no trace in the modules that the loss calls."""

    def __init__(self, finish: Callable[[Any, Any], Any], modules: list[nn.Module]) -> None:
        super().__init__()
        self._finish, self.modules_used = [finish], nn.ModuleList(modules)

    def forward(self, box: Box, target: Any) -> Any:
        return self._finish[0](box["value"], target)


class _Member(nn.Module):
    """A member of an `nn.Sequential`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.costs_as = layer

    def forward(self, box: Box, **kwargs: Any) -> Box:
        return {"value": call_layer(self.costs_as, box["value"], kwargs)}


class OuterLayer(nn.Module):
    """A layer that is more than a block, which runs as its stage would."""

    may_recompute = False

    def __init__(
        self, part: Part, note: str | None, task: Task, stashes: Stashes, others: list[nn.Module]
    ) -> None:
        super().__init__()
        self.stage, self.modules_used = part.module, nn.ModuleList(others)
        self._part, self._note, self._task, self._stashes = part, note, task, stashes
        self.first = str(part.layers.start)  # so that no other passes for its like

    def forward(self, box: Box) -> Box:
        if (note := self._note) is None:
            received, task = None, self._task._replace(args=box["value"], kwargs=box["kwargs"])
        else:
            received, task = Carried(box["value"], note), self._task
        result = self._part.run(self.stage, received, task)
        self._stashes.restore()
        return _boxed(result.tensors if isinstance(result, Carried) else result)


class _Place(NamedTuple):
    """Where a tensor comes from."""

    is_result: bool  # of the block, or else it was received
    number: int


class _BlockCall(NamedTuple):
    path: str
    arguments: tuple[Args, Kwargs]
    received: dict[int, int]  # the arguments that are, by their ids
    sent: list[_Place | Tensor]  # a tensor stands for one that the code around the block makes
    has_grad: bool


class _Block(nn.Module):
    """A block alone. The masks and positions that a stage makes once are given to it."""

    def __init__(
        self, block: nn.Module, call: _BlockCall, stashes: Stashes, may_recompute: bool
    ) -> None:
        super().__init__()
        self.may_recompute = may_recompute
        self.costs_as, self._call, self._stashes = block, [call], stashes

    def forward(self, box: Box) -> Box:
        (call,), received = self._call, box["value"]

        def argument(tensor: Tensor) -> Tensor:
            return received[call.received[id(tensor)]] if id(tensor) in call.received else tensor

        args, kwargs = replaced(call.arguments, argument)
        with torch.set_grad_enabled(call.has_grad):
            results = tensors_of(self.costs_as(*args, **kwargs))
        self._stashes.restore()
        taken = {one.number for one in call.sent if isinstance(one, _Place) and one.is_result}
        others = [one for index, one in enumerate(results) if index not in taken]
        sent = (
            (results if one.is_result else received)[one.number]
            if isinstance(one, _Place)
            else _MadeFrom.apply(one, *others, *results[:1])  # type: ignore[no-untyped-call]
            for one in call.sent
        )
        return _boxed(tuple(sent))


class _MadeFrom(torch.autograd.Function):
    """A tensor with given values, whose backward pass leads through others."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, *sources: Tensor) -> Tensor:
        ctx.forms = [(one.shape, one.dtype, one.device) for one in sources]
        return values.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        made = (
            torch.ones(shape, dtype=dtype, device=device) if is_needed else None
            for (shape, dtype, device), is_needed in zip(
                ctx.forms, ctx.needs_input_grad[1:], strict=True
            )
        )
        return None, *made


class _Recording(TrialRun):
    """One layer's run, which notes how its block is called."""

    _call: tuple[str, tuple[Args, Kwargs], Any, bool] | None = None

    def _take_call(
        self, path: str, call: Callable[..., Any], args: Args, kwargs: Kwargs, is_opaque: bool
    ) -> Any:
        is_own = not self.tape.is_replaying and not self._depth and path in self._plan.blocks
        has_grad = torch.is_grad_enabled()
        result = super()._take_call(path, call, args, kwargs, is_opaque)
        # A checkpoint around a block changes what the layer holds, so it is measured with it.
        if is_own and getattr(call, "__name__", "") != "apply" and running_checkpoint() is None:
            self._call = path, (args, kwargs), result, has_grad
        return result

    def can_call_alone(self) -> bool:
        """Whether the block runs without the code around it, which may set up what hooks use."""
        assert self._call is not None
        path, (args, kwargs), *_ = self._call
        try:
            self._trial.filled(path, self._trial.modules[path], *args, **kwargs)
        except Exception:
            return False
        return True

    def lone_block(self, skeleton: Skeleton, sent: Carried) -> _BlockCall | None:
        """Return the block's call, unless the layer has weights beside the block's."""
        if self._call is None or self._received is None or self._plan.captures:
            return None
        path, arguments, result, has_grad = self._call
        inside, layer = set(skeleton.tensors_within(path)), self._layers.start
        for name, users in self._plan.users.items():
            is_weight = isinstance(skeleton.blanks[name], nn.Parameter)
            if is_weight and layer in users and name not in inside:
                return None
        slot_of = self.tape.slot_of
        slots = {slot: index for index, slot in enumerate(self.tape.received_slots)}
        places = {slot: _Place(False, index) for slot, index in slots.items()}
        for index, tensor in enumerate(tensors_of(result)):
            if (slot := slot_of(tensor)) is not None:
                places[slot] = _Place(True, index)
        received: dict[int, int] = {}

        def kept(tensor: Tensor) -> Tensor:
            if (slot := slot_of(tensor)) not in slots:
                return self._trial.real(tensor).detach()
            tensor = torch.empty(0)  # only marks the place
            received[id(tensor)] = slots[slot]
            return tensor

        found = [places.get(slot_of(tensor), tensor.detach()) for tensor in sent.tensors]
        return _BlockCall(path, replaced(arguments, kept), received, found, has_grad)
