"""One whole run of a model, which follows each tensor from where it is made to its readers."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stagegrad._partition import operations
from stagegrad._partition.calls import Task
from stagegrad._partition.notes import leaves_of, tensors_of
from stagegrad._partition.plan import BlockCall, Plan, TensorName, Use
from stagegrad._partition.replay import Args, Kwargs
from stagegrad._partition.stashes import Stashes
from stagegrad._partition.trial import Trial, TrialRun
from stagegrad._torch.interception import running_checkpoint
from stagegrad._torch.modules import forward_hook_tables
from stagegrad._torch.tensors import base_of

# A moment is twice the number of blocks that have begun, plus one once the last has returned.
Moment = int


@dataclasses.dataclass(eq=False)
class _Call:
    """A module's call."""

    path: str
    given: set[int]  # the ids of its tensors
    has_hooks: bool
    has_ended: bool = False


@dataclasses.dataclass(eq=False)
class Life:
    """What happens to one tensor."""

    is_tracked: bool  # whether it depends on a weight or on a random draw
    homes: list[_Call]  # the calls in which it was made, and which have not returned it
    reach: int  # the last block that it was made in, or handed on to
    born: Moment
    hooked: str | None  # the innermost module with hooks in which it was made
    read: Moment = -1
    written: Moment = -1
    is_output: bool = False
    names: list[TensorName] = dataclasses.field(default_factory=list)


class Survey(TrialRun):
    """Its attributes are the findings. `known` fixes the blocks, for a second task."""

    def __init__(self, trial: Trial, plan: Plan, task: Task, known: Plan | None) -> None:
        gated = [path for path in trial.modules if path]
        super().__init__(trial, plan, range(1), None, task, gated)
        self._known, self._records, self._now = known, True, 0
        self._lives: Any = WeakIdKeyDictionary()
        self._stack: list[_Call] = []
        self._inputs = set(map(id, tensors_of(task[:3])))
        self._stashes, self._holding = Stashes([]), set[int]()
        self._after_module: Moment | None = None  # when one was last called between blocks
        self._checkpoint: object = None  # in which the last call was taped
        trial.observe, trial.on_capture = self._observe, self._note_capture

        self.blocks: list[BlockCall] = []
        self.lives: list[Life] = []  # of the tensors that are tracked or written to
        self.calls: dict[str, set[Moment]] = collections.defaultdict(set)
        self.reads: dict[str, set[Moment]] = collections.defaultdict(set)  # of the model's tensors
        self.bare_reads: set[str] = set()  # by a call that is an entry of the tape itself
        self.repeated_reads: set[str] = set()  # by a call that later stages make again
        self.bare: set[Moment] = set()  # when a call that is no module's has to be taped
        self.value_reads: set[Moment] = set()
        self.leaky: set[str] = set()
        self.hooked: set[str] = set()  # the modules through whose hooks a tensor may have leaked
        self.changed: set[str] = set()  # the modules whose attributes were
        self.kept: list[tuple[str, str]] = []  # those attributes that hold a tracked tensor
        self.strangers: dict[int, Tensor] = {}  # from elsewhere, and in need of a gradient
        self.shares_checkpoint = ""  # a block that begins within one
        self.checkpointed_after: set[Moment] = set()  # when a block has ended within one
        self.is_chain = True
        self.captures = self.clears = self.writes_inputs = False

    def survey(self) -> Any:
        """Run the task, and return its result."""
        self._stashes = Stashes(self._trial.modules.values())
        result = self.run()
        self._trial.next_layer()
        later = Stashes(self._trial.modules.values())
        still = {id(one.container) for one in later if self._holds(one.contents().values())}
        self.clears = not self._holding <= still
        paths = {id(vars(module)): path for path, module in self._trial.modules.items()}
        changed = (id(stash.container) for stash in self._stashes if stash.changes())
        self.changed = {paths[one] for one in changed if one in paths}
        for stash in self._stashes:
            if (path := paths.get(id(stash.container))) is not None:
                kept = (name for name, value in stash.changes().items() if self._holds([value]))
                self.kept += ((path, name) for name in kept)
        return result

    def _holds(self, values: Any) -> bool:
        lives = map(self._lives.get, tensors_of(list(values)))
        return any(life is not None and life.is_tracked for life in lives)

    def _note_stashes(self) -> None:
        gained = (stash for stash in self._stashes if self._holds(stash.changes().values()))
        self._holding |= {id(stash.container) for stash in gained}

    def _note_capture(self) -> None:
        self.captures, self.is_chain = True, False
        self.leaky.update(call.path for call in self._stack)

    # The layers.

    def _reach(self, layer: int, given: list[Any]) -> None:
        pass

    def _begin_member(self, index: int, value: Any) -> None:
        codec = self._plan.codec
        codec.unsent.clear()
        codec.encode(value, lambda one: 0 if isinstance(one, Tensor) else None)
        self.is_chain &= index == 0 or not codec.unsent
        super()._begin_member(index, value)

    def _begin_block(self, block: BlockCall, given: list[Any]) -> None:
        if self._known is not None and block not in self._known.numbers:
            return
        self._trial.next_layer()
        self._note_checkpoint(block[0])
        self._block, self._labels = block, {}
        self.blocks.append(block)
        if len(self.blocks).bit_count() == 1:  # often enough, and it looks at every container
            self._note_stashes()
        self._now = 2 * len(self.blocks)
        for life in map(self._lives.get, tensors_of(given)):
            if life is not None and life.reach == len(self.blocks) - 1:
                life.reach += 1

    def _note_checkpoint(self, path: str) -> None:
        """Note a cut within a checkpoint, which would recompute what another stage has."""
        if self._checkpoint is not None and self._checkpoint is running_checkpoint():
            self.shares_checkpoint = self.shares_checkpoint or path

    def _record(self, label: str, given: list[Any], result: Any, written: list[Tensor]) -> None:
        if self._now % 2 and self._checkpoint is running_checkpoint() is not None:
            self.checkpointed_after.add(self._now)
        self._checkpoint = running_checkpoint()
        super()._record(label, given, result, written)

    def _end_block(self, block: BlockCall, result: Any) -> None:
        if block == self._block:
            self._trial.next_layer()
            self._now |= 1

    def _finish(self, output: Any) -> Any:
        self._note_stashes()
        self._now |= 1
        for tensor in tensors_of(output):
            if (life := self._lives.get(tensor)) is not None:
                life.is_output = True
                self._look_at(life)
        return super()._finish(output)

    # The modules.

    def _take_call(
        self, path: str, call: Callable[..., Any], args: Args, kwargs: Kwargs, is_opaque: bool
    ) -> Any:
        if path in self._trial.modules:
            call = functools.partial(self._watched, path, call)
        return super()._take_call(path, call, args, kwargs, is_opaque)

    def _watched(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.calls[path].add(self._now)
        has_hooks = any(forward_hook_tables(self._trial.modules[path]))
        self._stack.append(record := _Call(path, set(map(id, tensors_of(args, kwargs))), has_hooks))
        try:
            result = call(*args, **kwargs)
        finally:
            self._stack.pop().has_ended = True
        for life in map(self._lives.get, tensors_of(result)):
            if life is not None and record in life.homes:
                life.homes.remove(record)
        return result

    def _opaque(self, path: str, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if path not in self._trial.modules:
            self._note_bare()
        elif self._now % 2:
            self._after_module = self._now
        for tensor in tensors_of(args, kwargs):
            self._read(tensor)
        self._plan.codec.unsent.clear()
        result = super()._opaque(path, call, args, kwargs)
        if self._plan.codec.unsent:
            self.leaky.add(path)
        return result

    def _note_bare(self) -> None:
        """Note a taped call. After the final block only the first matters: it ends the stage."""
        self.bare.add(self._now if self._after_module == self._now else self._now & ~1)

    # The tensors.

    def _with_template(self, args: Args, place: int) -> Args:
        changed = super()._with_template(args, place)
        if changed is not args:
            self._note_bare()
        return changed

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        is_property = not self._depth and operations.name_of(func) in operations.PROPERTIES
        if is_property and self._is_tracked(args[0]):
            self._note_bare()
        return super().__torch_function__(func, types, args, kwargs)

    def _use_of(self, tensor: Tensor, name: TensorName) -> Use:
        life = self._lives.get(tensor)
        if life is None or not life.is_tracked:
            life = self._born(tensor, True)
        life.names.append(name)
        life.homes.clear()  # what is on the tape has not escaped it
        return Use(0, 0, False)

    def _born(self, tensor: Tensor, is_tracked: bool) -> Life:
        hooked = next((call.path for call in reversed(self._stack) if call.has_hooks), None)
        life = Life(is_tracked, list(self._stack), len(self.blocks), self._now, hooked)
        self._lives[tensor] = life
        if is_tracked:
            self.lives.append(life)
        return life

    def _read(self, tensor: Tensor) -> bool:
        """Note that a tensor is read now, and return whether it is tracked."""
        if (name := self._trial.name_of(tensor)) is not None:
            self.reads[name].add(self._now)
            return isinstance(tensor, nn.Parameter) or name in self._plan.state
        life = self._lives.get(tensor)
        if life is None:
            life = self._born(tensor, False)
            life.born = -1  # it was there before
            if tensor.requires_grad:
                self.strangers[id(tensor)] = tensor
        if not life.is_tracked:  # it may be a view of one that has been written to since
            life = self._lives.get(base_of(tensor), life)
        if life.is_tracked:
            life.read = self._now
            self._look_at(life)
        return bool(life.is_tracked) or isinstance(tensor, nn.Parameter)

    def _look_at(self, life: Life) -> None:
        if life.is_tracked:
            if homes := {call.path for call in life.homes if call.has_ended}:
                self.leaky |= homes
                self.hooked.update(
                    [life.hooked] if life.hooked and homes & self._plan.opaque else ()
                )
            self.is_chain &= life.reach == len(self.blocks)

    def _observe(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        given = [one for one in leaves_of((args, kwargs)) if isinstance(one, Tensor)]
        lends = self._depth and operations.TEMPLATES.get(name) == 0
        is_tracked = any([self._read(one) for one in given]) and not lends  # noqa: C419
        is_tracked |= operations.runs_once(name)
        if not self._depth:
            names = {one for one in map(self._trial.name_of, given) if one is not None}
            (self.bare_reads if is_tracked else self.repeated_reads).update(names)
            if is_tracked:
                self._note_bare()
        # Whether a mask masks anything changes no shape that is sent.
        is_flag = name == "__bool__" and not is_tracked and not self._plan.is_sequential
        if operations.reads_values(name, given, result) and not is_flag:
            self.value_reads.add(self._now)
        for tensor in operations.written_by(name, args, kwargs):
            for one in {id(one): one for one in (tensor, base_of(tensor))}.values():
                self._write(one, is_tracked)
        for tensor in tensors_of(result):
            if tensor not in self._lives and id(tensor) not in self._trial.names:
                self._born(tensor, is_tracked)

    def _write(self, tensor: Tensor, is_tracked: bool) -> None:
        if (name := self._trial.names.get(id(tensor))) is not None:
            self._trial.updated.add(name)
            return
        self.writes_inputs |= id(tensor) in self._inputs
        life = self._lives.get(tensor)
        if life is None or not life.is_tracked:
            # No tape knows of it, so a stage that skips these calls would keep its old values.
            self.leaky.update(call.path for call in self._stack if id(tensor) in call.given)
            if is_tracked:
                life = self._born(tensor, True)
        if life is not None:
            life.written = self._now
            self.lives.append(life)
