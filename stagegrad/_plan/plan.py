"""Plan: the stages that a pass has left, as a table or a drawing."""

import ast
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from stagegrad._collector import collector_paused
from stagegrad._engine.core import LEAF, Backward
from stagegrad._engine.passes import Pass
from stagegrad._plan import held, table
from stagegrad._plan.dot import Caption, Drawing, digraph, render_svg
from stagegrad._plan.flops import flops_by_stage
from stagegrad._plan.obstacles import find_obstacles
from stagegrad._plan.outline import Outline, OutlinedNode, shape_of
from stagegrad._plan.records import Amounts, Obstacle, PlannedStage
from stagegrad._plan.text import Amount
from stagegrad._torch.nodes import (
    slot_metadata,
)

_MOST_NODES_INLINE = 500
_STRING_KEY = re.compile(r"""\[('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\]""")


class Plan:
    """A snapshot of the stages that a backward pass has left.

    `str(plan)` is a table with a row per stage, followed by each node that keeps
    heavy work from being deferred. A notebook shows the drawing, if Graphviz is
    installed. Making a plan runs nothing, and it keeps no tensor or node alive.
    It is the `plan` of a generator or of a weight pass, and is made in no other way.
    """

    def __init__(self, backward: Pass, target_names: Sequence[str]) -> None:
        self._stages: tuple[PlannedStage, ...] = ()
        self._obstacles: tuple[Obstacle, ...] = ()
        self._saved_now = self._gradients_now = Amount()
        self._drawing: Drawing | None = None
        if backward.core.stages_left:
            # Many small records, with no cycle among them, would set off full collections.
            with collector_paused():
                self._read(backward, target_names)

    @property
    def stages(self) -> Sequence[PlannedStage]:
        """A record for each stage that is left."""
        return self._stages

    @property
    def obstacles(self) -> Sequence[Obstacle]:
        """A record for each kind of node that does a later stage's work."""
        return self._obstacles

    def _read(self, backward: Pass, target_names: Sequence[str]) -> None:
        core, options = backward.core, backward.options
        outline = Outline(core)
        captions = [_caption(core, outlined) for outlined in outline.nodes]
        names = _name_targets(outline, captions, target_names)
        self._saved_now, *saved = held.saved_bytes(
            core, outline, _weights(backward, outline), options.retain_graph
        )
        self._gradients_now, *gradients = held.gradient_bytes(core, outline)
        flops = flops_by_stage(core, outline)
        nodes = Counter(stage for outlined in outline.pending for stage in outlined.runs)
        split = Counter(
            stage for outlined in outline.pending if outlined.splits for stage in outlined.runs
        )
        targets = defaultdict(list)
        for target, name in zip(outline.targets, names, strict=True):
            targets[target.stage].append(name)
        self._stages = tuple(
            PlannedStage(i, tuple(targets[i]), nodes[i], split[i], Amounts(flops[i], *after))
            for i, *after in zip(outline.stages, saved, gradients, strict=True)
        )
        found = find_obstacles(backward, outline)
        self._obstacles = tuple(
            Obstacle(name, *reason, len(group), tuple(sorted({node.first for node in group})))
            for (name, reason), group in found.items()
        )
        blocked = {node.index for group in found.values() for node in group}
        self._drawing = Drawing(outline, captions, names, blocked)

    def to_dot(
        self, names: Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None
    ) -> str:
        """Return Graphviz source that draws the graph, coloured by stage.

        Args:
            names: What to call tensors: a module, its `named_parameters()`, or a
                mapping from name to tensor. Activations may be named too.
        """
        return digraph([]) if self._drawing is None else self._drawing.to_dot(names)

    def __repr__(self) -> str:
        return table.render(self._stages, self._obstacles, self._saved_now, self._gradients_now)

    def _repr_svg_(self) -> str | None:
        """Return the drawing for a notebook, or None to have it show the table."""
        if self._drawing is None or len(self._drawing.nodes) > _MOST_NODES_INLINE:
            return None
        return render_svg(self.to_dot())


def _caption(core: Backward, outlined: OutlinedNode) -> Caption:
    node: Any = core.node(outlined.index)
    shapes = [shape_of(described) for described in slot_metadata(node)]
    texts = ["[ragged]" if shape is None else str(list(shape)) for shape in shapes]
    return Caption(
        node.name(), texts, weakref.ref(node.variable) if outlined.traits & LEAF else None
    )


def _weights(backward: Pass, outline: Outline) -> list[Tensor]:
    """Return the leaves that are parameters, or that a weight pass treats as such."""
    core = backward.core
    nodes: list[Any] = [core.node(index) for index, _ in core.nodes_with(LEAF)]
    weights: list[Tensor] = [n.variable for n in nodes if isinstance(n.variable, Parameter)]
    if backward.options.weight_pass:
        inputs = sum(target.stage == 0 for target in outline.targets)
        weights += [leaf for leaf in core.leaves(inputs) if leaf is not None]
    return weights


def _name_targets(outline: Outline, captions: list[Caption], given: Sequence[str]) -> list[str]:
    names = [_short_name(path) for path in given]
    for target in outline.targets[len(given) :]:
        owner, position = outline.place(target.slot)
        leaf = captions[owner].leaf
        kind = "parameter" if leaf is not None and isinstance(leaf(), Parameter) else "tensor"
        names.append(f"{kind} {captions[owner].shapes[position]}")
    return names


def _short_name(path: str) -> str:
    """Turn `with_respect_to[1]['blocks'][0]['w']` into `blocks[0].w`."""
    if (first := _STRING_KEY.search(path)) is None:
        return path
    try:
        return _STRING_KEY.sub(lambda key: f".{ast.literal_eval(key[1])}", path[first.start() :])[
            1:
        ]
    except (SyntaxError, ValueError):  # a key of another type, whose repr has quotes in it
        return path
