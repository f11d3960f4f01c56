"""Runs a model without its weights, on copies that are made one layer at a time."""

import contextlib
import functools
import random
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagegrad._partition import operations
from stagegrad._partition.blanks import Blank
from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.gates import Tree
from stagegrad._partition.notes import leaves_of, replaced, tensors_of
from stagegrad._partition.plan import Plan
from stagegrad._partition.replay import Args, Kwargs, Run
from stagegrad._partition.sandbox import Sandbox, seed_torch, stand_in_for
from stagegrad._partition.skeleton import Copies, Skeleton, joined, own_tensors
from stagegrad._partition.stashes import Stashes
from stagegrad._torch import interception
from stagegrad._torch.dispatch import FakeTensor

_PERIOD = 65_521  # of a random weight's values. It is prime, so that the rows differ.
_DIFFERENTIATES = (
    "The model cannot be cut, since its forward pass takes a gradient, as with "
    "torch.autograd.grad, that may go through more than one layer. Take it within one layer, "
    "with respect to a tensor that is made to require grad there. cut_at= makes larger layers."
)


def _unpack(box: list[Tensor]) -> Tensor:
    if not box:  # it was saved by an earlier layer
        raise ValueError(_DIFFERENTIATES)
    return box[0]


class Trial(TorchFunctionMode):
    """A copy of the skeleton, and a mode that gives each call real tensors for its blanks."""

    def __init__(self, skeleton: Skeleton, avoids_zeros: bool = True) -> None:
        super().__init__()
        self.skeleton, self._avoids_zeros = skeleton, avoids_zeros
        self.modules = Copies(skeleton.modules, other=self._attribute).modules
        self.observe: Callable[[str, Args, Kwargs, Any], None] | None = None
        self.on_capture: Callable[[], None] = lambda: None
        self.updated: set[str] = set()  # the tensors that were changed
        self.names: dict[int, str] = {}  # of the copies that there are now, by their ids
        self._values: dict[str, Tensor] = {}
        self._before: dict[str, Tensor] = {}  # of the buffers
        self._saved: list[list[Tensor]] = []
        self._has_one_input = False  # whether a module is running that was given one float tensor
        self._known = skeleton.known_tensors()
        self._captured = {id(tensor): name for name, tensor in reversed(self._known)}

    @contextlib.contextmanager
    def running(self, task: Task) -> Iterator[Stashes]:
        """Set everything up for some runs, which then leave no trace."""
        device = self.skeleton.device
        with (
            Sandbox(device) as sandbox,
            torch.inference_mode(False),
            torch.enable_grad(),
            interception.nothing_compiled(),
            warnings.catch_warnings(),
            self.skeleton.lending(self.modules),
        ):
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            warnings.filterwarnings("ignore", "For backward hooks to be called")
            sandbox.callback(self._let_go)
            seed_torch(device, 0)
            random.seed(0)
            np.random.seed(0)
            for module in self.modules.values():
                for value in vars(module).values():
                    if isinstance(value, torch.Generator):
                        sandbox.callback(value.set_state, value.get_state())
            for module in Stashes(self.modules.values(), task.finish).strangers:
                if has_saved_buffers(module):
                    sandbox.keep(module)
            sandbox.callback((stashes := Stashes(self.modules.values())).restore)
            hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
            with hooks if self.skeleton.takes_hooks else contextlib.nullcontext(), self:
                yield stashes

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operations.name_of(func)
        if name in operations.METADATA or name in operations.PROPERTIES or name == "_base":
            return func(*args, **kwargs)
        if any(
            isinstance(one, Blank) or id(one) in self._captured for one in leaves_of((args, kwargs))
        ):
            args, kwargs = replaced((args, kwargs), self.real)
        result = self._call(func, name, args, kwargs)
        for tensor in operations.written_by(name, args, kwargs):
            if id(tensor) in self.names:
                self.updated.add(self.names[id(tensor)])
        if self.observe is not None:
            self.observe(name, args, kwargs, result)
        return result

    def _call(self, func: Any, name: str, args: Args, kwargs: Kwargs) -> Any:
        """Make a call, even if torch would refuse it because no weight here requires grad."""
        if name in ("register_hook", "retain_grad") and not args[0].requires_grad:
            args = torch.zeros((), requires_grad=True), *args[1:]
        wanted = tensors_of(args[1]) if func is torch.autograd.grad else []
        if all(one.requires_grad for one in wanted):
            return func(*args, **kwargs)
        if not self._has_one_input:  # or the path would stay within the module
            raise ValueError(_DIFFERENTIATES)
        return tuple(map(torch.ones_like, wanted))

    def real(self, tensor: Tensor) -> Tensor:
        """Return the copy of a blank, or of one of the user's weights, or else the tensor."""
        if id(tensor) in self._captured:
            self.on_capture()
            return self._value(self._captured[id(tensor)])
        return (
            self._value(tensor.origin) if isinstance(tensor, Blank) and tensor.is_state else tensor
        )

    def name_of(self, tensor: Tensor) -> str | None:
        """Return the name of the model's tensor that this is the blank or the copy of."""
        is_blank = isinstance(tensor, Blank) and tensor.is_state
        return vars(tensor)["origin"] if is_blank else self.names.get(id(tensor))

    def filled(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a call with real tensors in a module, since a custom kernel is seen by no mode."""
        slots = [
            (joined(inner, key), table, key)
            for inner in (self.skeleton.within(path) if path in self.modules else ())
            for table, key in own_tensors(self.modules[inner])
            if isinstance(table[key], Blank)
        ]
        for name, table, key in slots:
            table[key] = self._value(name)
        floats = sum(
            one.is_floating_point() or one.is_complex() for one in tensors_of(args, kwargs)
        )
        before, self._has_one_input = self._has_one_input, floats <= 1
        try:
            args, kwargs = replaced((args, kwargs), self.real)
            return call(*args, **kwargs)
        finally:
            self._has_one_input = before
            for name, table, key in slots:
                if table[key] is not self._values.get(name):
                    self.updated.add(name)
                table[key] = self.skeleton.blanks[name]

    def next_layer(self) -> None:
        """Free the copies that were not changed, and all that was saved for a backward pass."""
        with interception.without_torch_functions():
            for name, before in self._before.items():
                if not isinstance(before, FakeTensor) and not before.equal(self._values[name]):
                    self.updated.add(name)
        self._values = {name: one for name, one in self._values.items() if name in self.updated}
        self.names = {id(tensor): name for name, tensor in self._values.items()}
        self._before.clear()
        while self._saved:
            self._saved.pop().clear()
        torch.clear_autocast_cache()

    def tree(self, plan: Plan, gated: list[str] | None = None) -> Tree:
        """Return the modules, for a run."""
        paths = sorted(plan.blocks | plan.opaque) if gated is None else gated
        named, hooked = ([(k, self.modules[k]) for k in some] for some in (paths, plan.hooked))
        return Tree(self.modules[""], named, hooked, [], self.skeleton.hooks)

    def _let_go(self) -> None:
        """Free the tensors now, and not when Python next collects cycles."""
        self.observe, self.on_capture = None, lambda: None
        for held in (self._values, self._before, self._saved, self._known):
            held.clear()

    def _pack(self, tensor: Tensor) -> list[Tensor]:
        with interception.without_torch_functions():
            box = [tensor.detach()]
            if tensor.numel() > 1:  # a caller may differentiate the sum of a loss's terms
                self._saved.append(box)
        return box

    def _attribute(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return stand_in_for(tensor.detach(), self.skeleton.device)
        return tensor if tensor.requires_grad or isinstance(tensor, Blank) else tensor.clone()

    def _value(self, name: str) -> Tensor:
        if name not in self._values:
            with interception.without_torch_functions():
                self._values[name] = made = self._made(name)
                if not isinstance(made, nn.Parameter) and made.layout == torch.strided:
                    self._before[name] = made.clone()
            self.names[id(made)] = name
        return self._values[name]

    def _made(self, name: str) -> Tensor:
        blank, source, device = (
            self.skeleton.blanks[name],
            self.skeleton.tensor(name),
            self.skeleton.device,
        )
        is_weight = isinstance(blank, nn.Parameter)
        if source is not None and not source.is_meta and source.shape == blank.shape:
            made = stand_in_for(source, device).requires_grad_(False)
            is_plain = type(made) is nn.Parameter and made.is_floating_point()
            # A path that starts at zero would hide a mistake.
            if not (self._avoids_zeros and is_plain and not made.any()):
                vars(made).update(
                    {k: v for k, v in vars(source).items() if not isinstance(v, Tensor)}
                )
                return made
        made = torch.zeros(blank.shape, dtype=blank.dtype, device=device)
        if made.is_floating_point() and made.numel() and not isinstance(made, FakeTensor):
            _randomise(made, self.skeleton.tied[name], is_weight)
        return nn.Parameter(made, False) if is_weight else made


def _randomise(tensor: Tensor, name: str, is_weight: bool) -> None:
    """Give a tensor values of a usual size, which are the same in every trial."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values = torch.rand(min(tensor.numel(), _PERIOD), generator=generator, device="cpu")
    if is_weight and tensor.dim() > 1:
        values = (2 * values - 1) * (len(tensor) / tensor.numel()) ** 0.5
    else:
        values = (values + 1) / 2
    flat, values = tensor.view(-1), values.to(tensor)
    whole = len(flat) - len(flat) % len(values)
    flat[:whole].view(-1, len(values)).copy_(values)
    flat[whole:] = values[: len(flat) - whole]


def has_saved_buffers(module: nn.Module) -> bool:
    """Whether a module has buffers in its state dict, such as running statistics."""
    saved = module.state_dict(keep_vars=True).values()
    return any(isinstance(one, Tensor) and not isinstance(one, nn.Parameter) for one in saved)


def with_own_inputs(task: Task) -> Task:
    """Return a task whose inputs are copies without gradients."""
    args, kwargs, target = replaced(task[:3], lambda tensor: tensor.detach().clone())
    return task._replace(args=args, kwargs=kwargs, target=target)


class TrialRun(Run):
    """A run on a trial's modules."""

    def __init__(
        self,
        trial: Trial,
        plan: Plan,
        layers: range,
        received: Carried | None,
        task: Task,
        gated: list[str] | None = None,
    ) -> None:
        def enter(layer: int) -> None:
            trial.next_layer()
            task.enter(layer)

        super().__init__(
            plan, trial.tree(plan, gated), layers, received, task._replace(enter=enter)
        )
        self._trial = trial
        self.output: Any = None

    def _is_tracked(self, tensor: Tensor) -> bool:
        is_named = self._trial.name_of(tensor) is not None
        return self._is_state(tensor) if is_named else super()._is_tracked(tensor)

    def _is_state(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or self._trial.name_of(tensor) in self._plan.state

    def _take_call(
        self, path: str, call: Callable[..., Any], args: Args, kwargs: Kwargs, is_opaque: bool
    ) -> Any:
        if is_opaque:
            call = functools.partial(self._trial.filled, path, call)
        return super()._take_call(path, call, args, kwargs, is_opaque)

    def _finish(self, output: Any) -> Any:
        self.output = output
        return super()._finish(output)
