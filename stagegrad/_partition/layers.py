"""A model as a chain of layers, whatever its Python does."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagegrad._partition.blanks import ANOTHER_PATH
from stagegrad._partition.calls import Task
from stagegrad._partition.measured import measured_layers
from stagegrad._partition.notes import replaced
from stagegrad._partition.parts import Part
from stagegrad._partition.plan import Plan
from stagegrad._partition.planning import Planner
from stagegrad._partition.sandbox import check_can_stand_in
from stagegrad._partition.skeleton import Copies, Skeleton, hollow, joined, own_tensors
from stagegrad._partition.spread.head import Head, heads_of, named_modules
from stagegrad._partition.spread.logits import SpreadError
from stagegrad._partition.trial import Trial, TrialRun
from stagegrad._torch.modules import has_call_hooks, initialise


def cut_model(
    model: nn.Module,
    example: Task,
    device: torch.device,
    cut_at: Iterable[str] | None = None,
    planned: int | None = None,
    slices: int = 0,
) -> "Layers":
    """Return a model's layers, or raise a ValueError that names the cause and the way out.

    `cut_at` names the modules before which a layer begins, in place of the repeated blocks.
    `planned` is the number of layers in a given schedule, which may leave a vision tower uncut.
    With `slices`, the output layer and its cross-entropy are spread over that many layers.
    """
    check_can_stand_in(model, "The model")
    if cut_at is not None:
        is_list = isinstance(cut_at, Iterable) and not isinstance(cut_at, str)
        cut_at = list(cut_at) if is_list else [None]  # type: ignore[list-item]
        if not all(isinstance(name, str) for name in cut_at):
            raise TypeError("cut_at must be a list of the names of modules")
        names = {name for name, _ in model.named_modules(remove_duplicate=False)} - {""}
        if not cut_at or (unknown := [name for name in cut_at if name not in names]):
            found = f"{unknown[0]!r}, which is not in named_modules()" if cut_at else "no module"
            raise ValueError(f"cut_at names {found}")
    elif isinstance(model, nn.Sequential) and not len(model):
        raise ValueError("The nn.Sequential is empty")
    if not slices:
        return Layers(model, example, device, cut_at, planned)
    refusals = []
    try:
        for head in heads_of(model, slices, device):
            try:
                return Layers(model, example, device, cut_at, planned, head)
            except SpreadError as error:
                refusals.append(error)
    except SpreadError as error:
        refusals.append(error)
    raise refusals[0]


class _Kind(NamedTuple):
    """What may send a model down another path: its mode, and which options are on."""

    training: bool
    options: frozenset[str]

    def covers(self, other: "_Kind") -> bool:
        return self.training >= other.training and self.options >= other.options


class Layers:
    """A model's layers. After `settle`, only a `Part` keeps any of the model's tensors alive.

    Attributes:
        count: The number of layers.
        unspread: The same without the further slices of a spread output layer.
        outside: The tensors that the loss has a gradient for, and that are not the model's.
        head: What takes the place of a spread output layer, until `settle`.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Task,
        device: torch.device,
        cut_at: Sequence[str] | None,
        planned: int | None,
        head: Head | None = None,
    ) -> None:
        self.head = head
        self._originals = dict(named_modules(model, head))  # until the parts are taken
        self._skeleton = Skeleton(model, device, head)
        self._planner = Planner(self._skeleton, cut_at)
        plan = self._planner.plan(example)
        if planned not in (None, plan.count) and self._planner.narrow(plan, planned):
            plan = self._planner.plan(example)
        self._first = self._plan = plan
        self._plans = {self._kind(example, True): self._plan}
        self._plan.is_exact = True
        self._parts: list[range] = []
        self._followed = self._plan.replayed
        self.count, self.outside = self._plan.count, self._plan.outside
        self.unspread = self._plan.tail + 1

    @property
    def varies(self) -> bool:
        """Whether a cut's shapes or note may depend on values, and not only on shapes."""
        return self._plan.varies

    @property
    def replayed(self) -> frozenset[str]:
        """The modules whose Python or hooks the current step replays."""
        return self._plan.open | self._plan.hooked

    def modules(self) -> dict[str, nn.Module]:
        """Return the modules that are cut, under all their names. Only until `settle`."""
        return {name: self._originals[path] for name, path in self._skeleton.first.items()}

    def tensors(self) -> dict[str, Tensor]:
        """Return their parameters and buffers in the same way."""
        return {
            joined(name, key): table[key]
            for name, module in self.modules().items()
            for table, key in own_tensors(module)
        }

    @property
    def is_spread(self) -> bool:
        """Whether the output layer is."""
        return bool(self._skeleton.slices)

    def users_of(self, name: str) -> Collection[int]:
        """Return the layers that need the model's parameter or buffer of this name."""
        return self._first.users[self._skeleton.first_name(name)]

    def first_name(self, name: str) -> str:
        """Return the name by which a `Part` knows a tensor, whose module may have several."""
        return self._skeleton.first_name(name)

    def hollow(self, name: str) -> nn.Module:
        """Return a module of the type and with the settings of this one, and with no members."""
        return hollow(self._skeleton.modules[self._skeleton.first[name]])

    def trial(self, task: Task) -> Any:
        """Run the whole model once, on copies of its weights, and return the task's result."""
        self._skeleton.follow(self._skeleton.modules, self._plan.outer)
        if self._plan.writes_inputs:
            task = task._replace(args=replaced(task.args, Tensor.clone))
            task = task._replace(kwargs=replaced(task.kwargs, Tensor.clone))
        trial = Trial(self._skeleton, avoids_zeros=False)
        with trial.running(task):
            return TrialRun(trial, self._plan, range(self.count), None, task).run(has_mode=False)

    def for_measuring(self, task: Task, recompute: bool = False) -> dict[str, Any]:
        """Return the keyword arguments of `measure`, but for `recompute`."""
        self._skeleton.follow(self._skeleton.modules, self._plan.outer)
        self.refresh(task)
        # The user's own modules may be compiled, but a wrapper may since have sharded them.
        sources = self._originals or Copies(self._skeleton.modules, self._unsharded).modules
        return measured_layers(self._skeleton, self._plan, sources, task, recompute)

    def part(
        self, layers: range, change: Callable[[Tensor], Tensor] = lambda tensor: tensor
    ) -> Part:
        """Return consecutive layers. `change` gives the tensor to use for one of the model's."""
        self._check_state(self._first, layers)
        self._parts.append(layers)
        self._skeleton.note_tensors()
        part = Part(self._skeleton, lambda: self._plan, layers, self._originals, change)
        own = part.whole & part.copies.made.keys()
        self._skeleton.add_follower(part.copies, own)
        self._followed |= own
        return part

    def settle(self) -> None:
        """Let go of the model, and take all that was done to the parts for a wrapper's work."""
        self._originals, self.head = {}, None
        self._skeleton.settle()

    def refresh(self, task: Task | None = None, has_loss: bool = True) -> None:
        """Follow what the user has changed on the model, or raise naming what cannot be followed.

        A task with options that no earlier one had, or the first in training mode, is tried out.
        """
        skeleton, outer = self._skeleton, self._first.outer
        if (name := skeleton.replaced(outer)) is not None and self._parts:
            raise RuntimeError(
                f"The model's {name} has been added, removed or replaced since the pipeline was "
                "built. Build the pipeline again."
            )
        skeleton.follow(self._followed, outer)
        if self._first.is_sequential and has_call_hooks(skeleton.modules[""]):
            raise RuntimeError(
                "The nn.Sequential has gained a hook since the pipeline was built. Put the hook on "
                "one of its layers, or build the pipeline again."
            )
        if task is None:
            return
        kind = self._kind(task, has_loss)
        tried = (
            kind if kind in self._plans else next((k for k in self._plans if k.covers(kind)), None)
        )
        if tried is None:
            skeleton.follow(skeleton.modules, outer)
            plan = self._planner.plan(task, self._first)
            for layers in self._parts:
                self._check_state(plan, layers)
            if not set(self.outside).issuperset(plan.outside):
                raise ValueError(
                    f"The loss trains a tensor that is not the model's. {ANOTHER_PATH}"
                )
            self._plans[tried := kind] = plan
            self._followed |= plan.replayed
        self._plan = self._plans[tried]
        self._plan.is_exact = tried == kind

    def initialise(self, name: str, module: Any) -> None:
        """Give a module's own tensors the values that a new one has, where that is known."""
        names = name.split(".")
        paths = (self._skeleton.first[".".join(names[:n])] for n in range(len(names), -1, -1))
        initialise(module, [self._originals[path] for path in paths])

    def _check_state(self, plan: Plan, layers: range) -> None:
        for name in sorted(plan.updated):
            users = sorted(self._first.users[name])
            if 0 < sum(layer in layers for layer in users) < len(users):
                raise ValueError(
                    f"{name} changes in the forward pass, and layers {users[0]} and {users[-1]} "
                    "both have it, so its copies on two stages would differ. Give each layer its "
                    "own, and build the pipeline in the mode that you train in."
                )

    def _unsharded(self, name: str, blank: Tensor) -> Tensor:
        """Return a tensor as the model had it, or else its like on the meta device."""
        path, _, key = name.rpartition(".")
        before, now = self._skeleton.tensor(name), getattr(self._skeleton.original(path), key, None)
        if before is not None and id(before) == id(now):
            return before
        made = torch.empty(blank.shape, dtype=blank.dtype, device="meta")
        if not isinstance(blank, nn.Parameter):
            return made if before is None else before
        known = next((one for one in (now, before) if one is not None), None)
        return nn.Parameter(
            made, self._skeleton.trained[name] if known is None else known.requires_grad
        )

    def _kind(self, task: Task, has_loss: bool) -> _Kind:
        root = self._skeleton.modules[""]
        settings = getattr(getattr(root, "config", None), "__dict__", {})
        options = [name for name, on in task.kwargs.items() if on is not None and on is not False]
        options += [f"config.{name}" for name, value in settings.items() if value is True]
        options += [*map(str, range(len(task.args))), *["the loss"] * has_loss]
        options += ["whole logits"] * (task.wants_logits and self.is_spread)
        return _Kind(root.training, frozenset(options))
