"""One stage's call of a model, for one microbatch.

Note [Record and replay]

Every stage calls the model's own Python from the top, and leaves by an exception where the next
stage begins. Calls that depend on no weight and no random draw, such as those that make masks and
positions, are simply made again. Every other call is recorded on a tape by the stage that it
belongs to, and a later stage replays it: no kernel runs, Python values come from the tape, and a
tensor is either one that was received or a blank, which raises if it is read. A stage's own work
starts where the tape ends.

A module from which nothing escapes but its result is opaque. It is one entry of the tape, and runs
as it would uncut, with no function mode. It stays opaque if tensors escape only through hooks,
which are taped and replayed by themselves. Where the modules do all the work that is taped, as in
most language models, there is no mode at all.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stagegrad._partition import operations
from stagegrad._partition.blanks import ANOTHER_PATH, Blank, CutError, Pending
from stagegrad._partition.blocks import block_behind
from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.draws import Draws
from stagegrad._partition.gates import Gates, Tree
from stagegrad._partition.host_values import HostValues
from stagegrad._partition.notes import leaves_of, replaced, tensors_of
from stagegrad._partition.plan import BlockCall, Plan, TensorName, Use
from stagegrad._partition.signatures import call_layer
from stagegrad._partition.spread.head import giving_logits
from stagegrad._partition.tape import Tape
from stagegrad._torch import interception, modules

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Left(BaseException):
    """Carries a stage's result out of the model, past any `except Exception`."""


class Run(TorchFunctionMode):
    """See Note [Record and replay]."""

    def __init__(
        self, plan: Plan, tree: Tree, layers: range, received: Carried | None, task: Task
    ) -> None:
        super().__init__()
        self._plan, self._tree, self._layers, self._task = plan, tree, layers, task
        self._received, self.tape = received, Tape(plan, received)
        self._records = layers.stop < plan.count
        self.wants_outputs = not torch.is_grad_enabled()
        self._layer = -1  # until this stage's own work starts
        self._depth = 0  # of calls that are kept off the tape
        self._block: BlockCall | None = None
        self._block_calls: dict[str, int] = {}
        self._labels: dict[str, int] = {}  # how often each was taped since the block began
        self._is_past_blocks = False
        self._compiler: Any = None
        self._given: list[Any] | None = None  # the arguments of the opaque call that is running
        self._hooks: dict[str, Callable[..., Any]] = {}
        self._host = None if task.host_copies is None else HostValues(task.host_copies)
        self._draws = Draws(self.tape.random_states) if plan.draws else None

    def run(self, has_mode: bool = True, compiler: Any = None) -> Any:
        """Return what is to be sent, or the task's result.

        `compiler` is what a `torch.compile` around the stage had set. It gets the opaque modules.
        """
        if self._received is not None and self.tape.layer >= self._layers.stop:
            return self._received  # the model has skipped all of this stage's blocks
        self._compiler, plan, layers = compiler, self._plan, self._layers
        # The code between the slices of an output layer is taped by the stages that they span.
        has_mode |= layers.start > plan.tail or plan.tail < layers.stop < plan.count
        gates = Gates(self._plan, self._tree, self._module, self._shared_hook, self._local_hook)
        self._hooks = gates.hooks
        try:
            with contextlib.closing(gates), interception.functions_handled(self._function):
                if self._received is None:
                    self._reach(0, [])
                self._resume()
                no_mode = contextlib.nullcontext()
                form = giving_logits(self._task.wants_logits) if plan.slices else no_mode
                with form, self._host or no_mode, self if has_mode else no_mode:
                    output = self._call_model()
                if not plan.slices:  # which the loss may be yet to call
                    self._reach_last(output)
                with self if not plan.is_chain or (plan.slices and has_mode) else no_mode:
                    result = self._finish(output)
                if plan.slices:
                    self._reach_last(result)
        except _Left as left:
            return left.args[0]
        for tensor in tensors_of(result):
            if isinstance(tensor, Blank):
                tensor.refuse()
        return result

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._depth or (name := operations.name_of(func)) in operations.METADATA:
            return func(*args, **kwargs)
        if self._plan.slices and args and isinstance(args[0], Pending):
            return func(*args, **kwargs)  # every stage goes on to the slices, which are taped
        if captured := self._tree.captured:
            args, kwargs = replaced((args, kwargs), lambda one: captured.get(id(one), one))
        if name in operations.TEMPLATES:
            args = self._with_template(args, operations.TEMPLATES[name])
        given = leaves_of((args, kwargs))
        tracked = [one for one in given if isinstance(one, Tensor) and self._is_tracked(one)]
        if not tracked and not operations.runs_once(name):
            return func(*args, **kwargs)
        if self.tape.is_replaying:
            return self._replay(name, given)
        if name not in operations.PROPERTIES:
            weights = (one.origin for one in tracked if isinstance(one, Blank) and one.is_state)
            self._before_call(given, *(self._plan.users.get(one, ()) for one in weights))
        result = func(*args, **kwargs)
        if self._records:
            if isinstance(result, Tensor):
                result = self._no_state(result)
            written = operations.written_by(name, args, kwargs)
            self._record(name, given, result, [t for t in written if not self._is_tracked(t)])
        return result

    def _call_model(self) -> Any:
        task, root = self._task, self._tree.root
        if not self._plan.is_sequential:
            return root(*task.args, **task.kwargs)
        (value,) = task.args
        for index, member in enumerate(modules.child_table(root).values()):
            if self._plan.members is not None:
                with self._off_the_tape():
                    self._begin_member(index, value)
            value = call_layer(member, value, task.kwargs)
        return value

    def _finish(self, output: Any) -> Any:
        return self._task.finish(output, self._task.target)

    def _is_tracked(self, tensor: Tensor) -> bool:
        """Whether a tensor depends on a weight or on a random draw."""
        if self.tape.slot_of(tensor) is not None:
            return True
        return self._is_state(tensor) or self.tape.knows(tensor) or isinstance(tensor, Blank)

    def _is_state(self, tensor: Tensor) -> bool:
        is_weight = type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)
        return is_weight or id(tensor) in self._tree.state

    def _no_state(self, result: Tensor) -> Tensor:
        """Keep a weight itself off the tape, if a call such as `to` returns it."""
        return result.view_as(result) if self._is_state(result) else result

    def _with_template(self, args: Args, place: int) -> Args:
        """Replace a tensor that only lends its form, so that the call need not be taped."""
        if len(args) <= place or not isinstance(one := args[place], Tensor):
            return args
        is_dense = type(one) in (Tensor, nn.Parameter, Blank) and one.layout == torch.strided
        if not is_dense or one.is_nested or not self._is_tracked(one):
            return args
        template = torch.empty((), dtype=one.dtype, device=one.device).expand(one.shape)
        return *args[:place], template, *args[place + 1 :]

    # Where the layers begin.

    def _begin_member(self, index: int, value: Any) -> None:
        self._begin_block((str(index), 0), leaves_of([value]))

    def _begin_block(self, block: BlockCall, given: list[Any]) -> None:
        if (number := self._plan.numbers.get(block)) is not None:
            self._block, self._labels = block, {}
            self._reach(number, given)
            self._resume()

    def _reach_last(self, value: Any) -> None:
        self._reach(self._plan.count - 1, leaves_of([value]))
        if self.tape.is_replaying:
            raise CutError(f"The model has returned early on one stage. {ANOTHER_PATH}")

    def _before_call(self, given: list[Any], *users: Iterable[int]) -> None:
        """Move on to the tail after the blocks, or to one that has the call's weights."""
        if interception.is_in_unhandled_function():
            raise ValueError(
                "The code around the model's blocks calls an autograd Function through an alias of "
                "its apply, which this torch hides. Write MyFunction.apply(...) where it is called."
            )
        layer = self._plan.tail if self._is_past_blocks else 0
        self._reach(max([layer, *(min(layers, default=0) for layers in users)]), given)

    def _reach(self, layer: int, given: list[Any]) -> None:
        if self.tape.is_replaying:
            return
        if self._draws is not None:
            self._draws.end()
        if (layer := max(layer, self.tape.layer)) <= self._layer:
            return
        if layer >= self._layers.stop:
            sent = self.tape.carried(layer, self._layers.stop, given, self.wants_outputs)
            if self._plan.state:  # the next microbatch may change a buffer while it is being sent
                sent = replaced(sent, lambda one: one if one.requires_grad else one.clone())
            raise _Left(sent)
        self._layer = layer
        self._task.enter(layer)

    # Modules and autograd Functions.

    def _module(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._take_call(path, call, args, kwargs, path in self._plan.opaque)

    def _function(self, name: str, apply: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        given = () if self._depth else leaves_of((args, kwargs))
        for one in args if self._plan.slices else ():
            if isinstance(one, Pending):  # its backward would never run
                one.refuse(f"the autograd Function {name}")
        # A function among the arguments may read weights.
        if not any(
            self._is_tracked(one) if isinstance(one, Tensor) else callable(one) for one in given
        ):
            return apply(*args, **kwargs)
        # A reentrant checkpoint has no graph inside, so the cut has to go around it.
        path = block_behind(args[0], self._tree.gated, self._plan.blocks) if args else None
        return self._take_call(path or name, apply, args, kwargs, True)

    def _take_call(
        self, path: str, call: Callable[..., Any], args: Args, kwargs: Kwargs, is_opaque: bool
    ) -> Any:
        if self._depth:
            return call(*args, **kwargs)
        block = None
        if self._plan.members is None and path in self._plan.blocks:
            block = path, self._block_calls.get(path, 0)
            self._block_calls[path] = block[1] + 1
            if self.tape.is_replaying:
                self._begin_block(block, [])
            else:
                with self._off_the_tape():
                    self._begin_block(block, leaves_of((args, kwargs)))
        result = self._opaque(path, call, args, kwargs) if is_opaque else call(*args, **kwargs)
        if block is not None:
            self._end_block(block, result)
        return result

    def _end_block(self, block: BlockCall, result: Any) -> None:
        self._is_past_blocks |= block == self._plan.final

    def _opaque(self, path: str, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self.tape.is_replaying:
            while self._hooks and (hook := self._hooks.get(label := self.tape.next_label)):
                hook(*self._replay(label, (args, kwargs)))
            return self._replay(path, (args, kwargs))
        given = leaves_of((args, kwargs))
        popped = [mode for mode in (self, self._host) if mode and interception.pop_mode(mode)]
        self._depth += 1
        try:
            self._before_call(given, self._plan.calls.get(path, ()))
            for one in given:
                if isinstance(one, Blank) and not one.is_state:
                    one.refuse()
                if isinstance(one, Tensor) and not self._is_state(one):
                    self.tape.knows(one)
            self._given = given
            before = interception.set_compiler(
                self._compiler if path in self._plan.compiled else None
            )
            try:
                result = call(*args, **kwargs)
            finally:
                interception.set_compiler(before)
            if self._records:
                result = replaced(result, self._no_state)
                self._record(path, given, result, [])
            return result
        finally:
            self._depth, self._given = self._depth - 1, None
            for mode in reversed(popped):
                interception.push_mode(mode)

    def _record(self, label: str, given: list[Any], result: Any, written: list[Tensor]) -> None:
        earlier = self._labels[label] = self._labels.get(label, -1) + 1

        def use_of(tensor: Tensor, place: int) -> Use:
            return self._use_of(tensor, (self._block, label, earlier, place))

        self.tape.record(label, given, result, written, use_of)
        if label not in operations.PROPERTIES:
            self._resume()

    def _replay(self, label: str, arguments: Any) -> Any:
        self._depth += 1
        try:
            result = self.tape.replay(label, arguments)
        finally:
            self._depth -= 1
        if self._draws is not None and label not in operations.PROPERTIES:
            self._resume()
        return result

    def _resume(self) -> None:
        """Go back to the model's own Python."""
        if self._draws is not None:
            self._draws.begin(f"{self.tape.place} {self._block}")

    def _use_of(self, tensor: Tensor, name: TensorName) -> Use:
        """Return what the trial showed. What it never made goes along for as long as it lives."""
        return self._plan.uses.get(name) or Use(self._plan.count, self._plan.count, False)

    @contextlib.contextmanager
    def _off_the_tape(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    # Hooks.

    def _shared_hook(self, label: str, hook: Callable[..., Any], module: Any, *given: Any) -> Any:
        """Tape a hook inside an opaque module, so that what it gathers is there on later stages."""
        if not self._records or self._given is None:
            return hook(module, *given)
        given = replaced(given, self._no_state)
        self._record(label, self._given, given, [])
        inside, self._depth, self._given = (self._depth, self._given), 0, None
        try:
            with self:
                result = hook(module, *given)
            self._reach(0, [])
        finally:
            self._depth, self._given = inside
        return result

    def _local_hook(
        self, hook: Callable[..., Any], is_after: bool, is_outer: bool, *given: Any
    ) -> Any:
        """Run a hook that other ranks may lack, such as FSDP's, as if it were not there."""
        if self._depth:
            return hook(*given)
        if self.tape.is_replaying and not is_outer:
            return None
        with self._off_the_tape():
            result = hook(*given)
            before = tensors_of(given[-1] if is_after else given[1:])
            for old, new in zip(before, tensors_of(result), strict=False):
                if new is not old and (slot := self.tape.slot_of(old)) is not None:
                    self.tape.assign(new, slot, is_sent=is_after)
        return result
