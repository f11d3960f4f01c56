"""Consecutive layers of a model, as a module that a stage can run.

Note [Two trees]

A wrapper must see only the stage's own weights, while the model's Python must find every module
where it was. So a part has two trees of modules. The one that runs is complete, with blanks for
other stages' tensors. `Part.module` has only what the stage owns. A module that the stage owns
whole is the user's own object, in both. One that it owns in part has a copy in each, and the two
share their tables of tensors and hooks, so that what a wrapper does to one holds for the other.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from stagegrad._partition import chain
from stagegrad._partition.blanks import Blank
from stagegrad._partition.calls import Carried, Task
from stagegrad._partition.gates import Tree
from stagegrad._partition.notes import replaced, tensors_of
from stagegrad._partition.plan import Plan
from stagegrad._partition.recomputation import Recomputation
from stagegrad._partition.replay import Run
from stagegrad._partition.signatures import call_layer
from stagegrad._partition.skeleton import Copies, Skeleton, joined, own_tensors, shallow
from stagegrad._partition.spread.head import Head
from stagegrad._partition.spread.logits import SpreadError
from stagegrad._partition.stashes import Stashes
from stagegrad._torch import modules as tables
from stagegrad._torch.interception import never_traced, set_compiler


class Stage(nn.Module):
    """A stage's modules and weights, under the names that they have in the uncut model."""

    set_mode: Callable[[bool], None]

    @never_traced
    def forward(self, inputs: Any, call: Callable[[nn.Module, Any], Any]) -> Any:
        """Run the layers. The tensors are an argument so that a wrapper can cast and hook them."""
        return call(self, inputs)

    def train(self, mode: bool = True) -> Self:
        """Also set the mode of the model's other modules, whose Python the stage runs."""
        for module in self.modules():
            module.training = mode
        self.set_mode(mode)
        return self


class SequentialStage(Stage, nn.Sequential):
    """The same for an `nn.Sequential`, which can be compiled as one graph."""

    def forward(self, inputs: Any, call: Callable[[nn.Module, Any], Any]) -> Any:  # type: ignore[override]
        """Run the layers."""
        return call(self, inputs)


class Part:
    """See Note [Two trees].

    Args:
        skeleton: The model's.
        plan: Gives the plan for the current step.
        layers: The stage's.
        sources: The modules from which the stage's own are taken.
        change: Gives the tensor that the stage uses for one of theirs.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        plan: Callable[[], Plan],
        layers: range,
        sources: Mapping[str, nn.Module],
        change: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> None:
        self._skeleton, self._plan, self.layers = skeleton, plan, layers
        self._own = {name for name, users in plan().users.items() if not users.isdisjoint(layers)}
        self.whole = self._whole(plan())  # the modules in which the stage owns everything

        def is_unchanged(path: str) -> bool:
            slots = (slot for one in skeleton.within(path) for slot in own_tensors(sources[one]))
            return all(change(table[key]) is table[key] for table, key in slots)

        def tensor(name: str, source: Tensor) -> Tensor:
            return change(source) if name in self._own else skeleton.blanks[name]

        kept = {path: sources[path] for path in self.whole if is_unchanged(path)}
        self.copies = Copies(sources, tensor, kept)
        self._shown: dict[str, nn.Module | None] = {}
        self._twins: dict[str, nn.Module] = {}  # the partial ones among the former
        self._show("")
        self.module = self._stage(plan())
        self._trees: tuple[Plan, Tree, dict[str, nn.Module]] | None = None

    def run(self, module: nn.Module, received: Carried | None, task: Task) -> Any:
        """Return what is to be sent, or from the last part the task's result."""
        plan = self._plan()
        if plan.writes_inputs:  # another stage of this rank may be given the same tensors
            args, kwargs = replaced((task.args, task.kwargs), Tensor.clone)
            task = task._replace(args=args, kwargs=kwargs)
        if plan.is_chain and plan.members is not None:
            return self._run_members(plan, module, received, task)
        call = _Replay(self, received, task)
        result = module((received.tensors if received else (), task.args, task.kwargs), call)
        return result if call.note is None else Carried(tuple(result), call.note)

    def recomputation(self, grades: Sequence[str]) -> Recomputation:
        """Return what has the stage's blocks recompute, given a grade for each layer."""
        plan = self._plan()
        numbered = ((n, path) for (path, _), n in plan.numbers.items() if path not in plan.slices)
        blocks = enumerate(plan.members) if plan.members else numbered
        modules = self.copies.modules
        return Recomputation({modules[path]: grades[n] for n, path in blocks if n in self.layers})

    def tensor(self, name: str) -> Tensor:
        """Return what the stage has now under one of the model's names, after any wrapper."""
        path, _, key = name.rpartition(".")
        found: Tensor = getattr(self._module_at(path), key, None)  # type: ignore[assignment]
        if found is None:
            found = getattr(self.copies.modules[path], key)
        return found

    def owns(self, name: str) -> bool:
        """Whether the stage has the tensor of this name."""
        return name in self._own

    def share_buffers(self, name: str, module: nn.Module) -> None:
        """Use the table of a module with the same buffers, since a forward pass may replace one."""
        if (twin := self._twins.get(name)) is not None:
            ours, theirs = (tables.tensor_tables(one)[1] for one in (twin, module))
            if ours.keys() == theirs.keys():
                vars(twin)[tables.TENSOR_TABLES[1]] = theirs
                self._link()

    def settle(self) -> None:
        """Take up the modules that a wrapper has put in place of the stage's own."""
        for path, twin in self._twins.items():
            if isinstance(twin, Head) and tables.has_call_hooks(twin):
                raise SpreadError(
                    f"wrap has put hooks on {path}, whose slices run only after its call",
                    "Wrap each slice in it, or the whole stage",
                )
            running = tables.child_table(self.copies.modules[path])
            for key, child in tables.child_table(twin).items():
                inner = self._skeleton.first.get(joined(path, key))
                if child is None or inner is None or child is self._shown[inner]:
                    continue
                if inner in self._twins:
                    raise ValueError(
                        f"wrap has replaced {inner}, which is spread over several stages. Wrap the "
                        "blocks in it, or the whole stage."
                    )
                running[key] = child
        self._trees = None

    # Building.

    def _whole(self, plan: Plan) -> set[str]:
        whole: set[str] = set()
        for path in self._skeleton.modules:
            if path not in whole and path not in plan.outer:
                names = self._skeleton.tensors_within(path)
                is_called = not plan.calls.get(path, set()).isdisjoint(self.layers)
                if self._own.issuperset(names) and (names or is_called):
                    whole.update(self._skeleton.within(path))
        return whole

    def _show(self, path: str) -> nn.Module | None:
        """Return what stands for a module in `Part.module`, if the stage owns any of it."""
        if path in self._shown:
            return self._shown[path]
        running = self.copies.modules[path]
        self._shown[path] = running if path in self.whole else None
        if path in self.whole:
            return running
        children = {
            key: None if child is None else self._show(self._skeleton.path_of(child))
            for key, child in tables.child_table(self._skeleton.modules[path]).items()
        }
        slots = {joined(path, key): (table, key) for table, key in own_tensors(running)}
        if path and self._own.isdisjoint(slots) and all(one is None for one in children.values()):
            return None
        blanks = {
            key: table.pop(key) for name, (table, key) in slots.items() if name not in self._own
        }
        twin = self._shown[path] = self._twins[path] = shallow(running)
        vars(running).update(blanks)
        vars(twin).update(dict.fromkeys(blanks))
        if isinstance(twin, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            children = {key: child for key, child in children.items() if child is not None}
        tables.child_table(twin).clear()
        tables.child_table(twin).update(children)
        vars(twin).update({name: vars(running)[name] for name in tables.HOOK_TABLES})
        return twin

    def _stage(self, plan: Plan) -> Stage:
        stage, root = SequentialStage() if plan.is_sequential else Stage(), self._twins[""]
        stage.set_mode, stage.training = self._skeleton.train, root.training
        members = tables.TABLES.difference(tables.HOOK_TABLES, tables.STATE_HOOK_TABLES)
        vars(stage).update({name: vars(root)[name] for name in members})
        self._twins[""] = stage
        self._keys = list(tables.child_table(self._skeleton.modules[""]))
        if plan.members is not None:  # a module that is several members shows as the stage's own
            own = {plan.members[layer] for layer in self.layers}
            for index, path in enumerate(plan.members):
                if path in own and index not in self.layers:
                    del tables.child_table(stage)[self._keys[index]]
        self._link()
        return stage

    def _link(self) -> None:
        """Share the tables of tensors, of which measuring swaps the ones that it can see."""
        for path, twin in self._twins.items():
            running = vars(self.copies.modules[path])
            for name in tables.TENSOR_TABLES:
                running[name] = vars(twin)[name]

    # Running.

    def _run_members(
        self, plan: Plan, module: nn.Module, received: Carried | None, task: Task
    ) -> Any:
        if received is not None and self.layers.start in plan.writers:
            received = received._replace(tensors=tuple(map(Tensor.clone, received.tensors)))
        value = task.args[0] if received is None else chain.unpacked(plan, received)
        members = tuple((layer, self._keys[layer]) for layer in self.layers)
        value = module((value, task.kwargs), _Members(members, task.enter))
        if self.layers.stop < plan.count:
            return chain.packed(plan, value)
        # If the loss starts to read what another stage has, it finds a blank.
        with self._skeleton.lending(self._trees_for(plan)[1]):
            return task.finish(value, task.target)

    def replay(self, received: Carried | None, task: Task, compiler: Any) -> Any:
        """Call the model, from within `Part.module`."""
        plan = self._plan()
        tree, lent = self._trees_for(plan)
        self._link()
        if plan.state or plan.captures:
            known = self._skeleton.known_tensors() if plan.captures else ()
            tree = tree._replace(
                state={id(self.tensor(name)) for name in plan.state},
                captured={id(tensor): self.tensor(name) for name, tensor in known},
            )
        run = Run(plan, tree, self.layers, received, task)
        with self._skeleton.lending(lent), contextlib.ExitStack() as undo:
            if plan.clears and self.layers.stop < plan.count:  # the last stage would have done so
                stashes = Stashes(self.copies.modules[path] for path in plan.replayed)
                undo.callback(stashes.restore, functools.partial(_is_of, run))
            return run.run(plan.needs_mode or not plan.is_exact, compiler)

    def _trees_for(self, plan: Plan) -> tuple[Tree, dict[str, nn.Module]]:
        """Return the modules for a run, and the copies that stand in for the user's meanwhile."""
        if self._trees is None or self._trees[0] is not plan:
            self._trees = plan, *self._find_trees(plan)
            for path, name in plan.kept:  # a replay does not set these
                if path in self.copies.made and path not in self.whole and path not in plan.outer:
                    blank = Blank.make(joined(path, name), (), torch.float32, plan.device)
                    vars(self.copies.made[path])[name] = blank
        return self._trees[1:]

    def _find_trees(self, plan: Plan) -> tuple[Tree, dict[str, nn.Module]]:
        modules, gated, opened = self.copies.modules, {}, {}
        for name, path in self._skeleton.first.items():
            if path in plan.opaque or path in plan.open:
                called = self._module_at(name)
                if path in plan.blocks or path in plan.opaque:
                    gated[called] = path
                if path in plan.open:
                    opened.update({called: path, modules[path]: path})
        gates, hosts = ([(path, one) for one, path in found.items()] for found in (gated, opened))
        hooked = [(path, modules[path]) for path in plan.hooked]
        lent = plan.replayed | self._twins.keys() | self.whole | {path for path, _ in plan.kept}
        lent -= {""} if plan.is_chain and plan.members is not None else set()
        copies = {k: modules[k] for k in lent if modules[k] is not self._skeleton.original(k)}
        return Tree(modules[""], gates, hooked, hosts, self._skeleton.hooks), copies

    def _module_at(self, name: str) -> nn.Module:
        """Return what the model's Python calls by this name, which may be a wrapper."""
        found = self.copies.modules[""]
        for key in name.split(".") if name else ():
            children = tables.child_table(found)
            if key not in children and len(children) == 1:  # a wrapper
                children = tables.child_table(*children.values())
            if key not in children:
                return self.copies.modules[self._skeleton.first[name]]
            found = children[key]
        return found


def _is_of(run: Run, value: Any) -> bool:
    return any(run.tape.slot_of(tensor) is not None for tensor in tensors_of(value))


class _Members:
    """A stage's call of some members of an `nn.Sequential`: no mode, and no tape."""

    def __init__(self, members: tuple[tuple[int, str], ...], enter: Callable[[int], None]) -> None:
        self._members, self._enter = members, enter

    def __call__(self, stage: nn.Module, inputs: Any) -> Any:
        value, kwargs = inputs
        for layer, key in self._members:
            if not torch.compiler.is_compiling():
                self._enter(layer)
            value = call_layer(tables.child_table(stage)[key], value, kwargs)
        return value


class _Replay:
    """A stage's call of the model. A wrapper sees only the tensors that go in and come out."""

    def __init__(self, part: Part, received: Carried | None, task: Task) -> None:
        self._part, self._received, self._task = part, received, task
        self.note: str | None = None

    @never_traced
    def __call__(self, stage: nn.Module, inputs: Any) -> Any:
        compiler = set_compiler(None)
        try:
            tensors, args, kwargs = inputs
            received = self._received and self._received._replace(tensors=tuple(tensors))
            task = self._task._replace(args=tuple(args), kwargs=kwargs)
            result = self._part.replay(received, task, compiler)
        finally:
            set_compiler(compiler)
        if isinstance(result, Carried):
            self.note, result = result.note, result.tensors
        return result
