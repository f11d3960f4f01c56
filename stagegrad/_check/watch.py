"""Catches a node that changes a tensor which a later stage reads."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from torch import Tensor

from stagegrad._engine.core import BUILTIN, LEAF, Backward
from stagegrad._plan.outline import Outline, saved_uses
from stagegrad._torch.dispatch import without_dispatch_modes
from stagegrad._torch.tensors import (
    dense_parts,
    version_of,
)


class Change(NamedTuple):
    """Something that was done to a tensor before a later stage had read it."""

    node: str  # who did it
    action: str
    tensor: str

    def __str__(self) -> str:
        return f"{self.node} {self.action} {self.tensor}"


class _Mark:
    """A plain tensor, and how it was."""

    def __init__(self, tensor: Tensor, reader: int, description: str) -> None:
        self.tensor, self.reader, self.description = tensor, reader, description
        self._version = version_of(tensor)
        self.address = tensor.data_ptr()
        self._values = tensor.detach().clone()

    def change(self) -> str | None:
        if not _has_memory(self.tensor):
            return "freed the storage of"
        if version_of(self.tensor) != self._version:
            return "modified in place"
        if self.tensor.data_ptr() != self.address:
            return "replaced the storage of"
        return None if _same_values(self.tensor.detach(), self._values) else "overwrote"


def _has_memory(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = int(tensor.storage_offset()) + sum((size - 1) * stride for size, stride in steps)
    return last * tensor.element_size() < tensor.untyped_storage().nbytes()


class Watch:
    """Compares what later stages read, before and after each run of Python code."""

    def __init__(self, core: Backward) -> None:
        self._core = core
        self._builtin = {index for index, _ in core.nodes_with(BUILTIN | LEAF)}
        self._spoilt: dict[tuple[int, int], _Mark] = {}  # by reader and address
        self.changes: list[Change] = []

    def around_node(self, sequence_nr: int | None, last: bool) -> AbstractContextManager[None]:
        """Return the context for one run of a node."""
        core, index = self._core, self._core.running_node
        self._refuse_freed_memory(index)
        name = core.function(index).name()
        if index not in self._builtin:
            return self._over(name)
        return self._over(f"a hook on {name}") if core.has_hooks(index) else nullcontext()

    def around_input_pass(self) -> AbstractContextManager[None]:
        """Return a context for the inputs' hooks, which run outside any node's."""
        return self._over("a hook on an input", by_alias=True)

    @contextmanager
    def _over(self, suspect: str, *, by_alias: bool = False) -> Iterator[None]:
        """Blame `suspect` for each change in this context that nobody inside is blamed for."""
        with without_dispatch_modes():
            marks = list(self._mark_later_reads(by_alias))
        try:
            yield
        finally:
            with without_dispatch_modes():
                self._blame(suspect, marks)

    def _blame(self, suspect: str, marks: list[_Mark]) -> None:
        for mark in marks:
            key = mark.reader, mark.address
            if key not in self._spoilt and (action := mark.change()):
                self._spoilt[key] = mark
                self.changes.append(Change(suspect, action, mark.description))

    def _refuse_freed_memory(self, index: int) -> None:
        """A kernel that reads freed memory may crash the process."""
        for mark in self._spoilt.values():
            if mark.reader == index and not _has_memory(mark.tensor):
                raise RuntimeError(f"stopped before reading {mark.description}, which is freed")

    def _mark_later_reads(self, by_alias: bool) -> Iterator[_Mark]:
        core = self._core
        outline = Outline(core)
        for outlined in outline.pending:
            if outlined.runs[-1] <= core.next_stage:
                continue
            uses = (use for use in saved_uses(core, outlined) if use.read > core.next_stage)
            reads: list[tuple[Tensor | None, str]] = [(u.tensor, "tensor saved by") for u in uses]
            # A node's hooks may change its own gradients.
            if not (core.is_running and outlined.index == core.running_node):
                slots = outline.fed_slots(outlined)
                reads += [(core.gradient(slot), "gradient that waits for") for slot in slots]
            name = core.function(outlined.index).name()
            for tensor, role in reads:
                for part in () if tensor is None else filter(_has_memory, dense_parts(tensor)):
                    # Once a matmul has run, it holds an alias that `.data = ...` cannot reach.
                    watched = part.detach() if by_alias else part
                    yield _Mark(watched, outlined.index, f"a {list(part.shape)} {role} {name}")


def _same_values(a: Tensor, b: Tensor) -> bool:
    """Whether two plain tensors are equal, counting NaN as equal to itself."""
    if a.shape != b.shape:
        return False
    return a.is_meta or bool(((a == b) | ((a != a) & (b != b))).all())
