"""One planned backward pass, and the observers that follow its stages."""

import functools
import logging
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor
from torch.autograd import Function

from stagegrad._engine.arguments import Endpoint, Roots
from stagegrad._engine.contexts import Restored, Restorer
from stagegrad._engine.core import ArgumentError, Backward
from stagegrad._engine.options import Options
from stagegrad._torch.nodes import is_accumulator

_log = logging.getLogger("stagegrad")


class Observer:
    """Follows a pass from stage to stage. An error that it raises fails the pass."""

    def before(self, core: Backward, last: int) -> None:
        """Prepare for the stages from `core.next_stage` to `last`, which run as one."""

    def after(self, core: Backward) -> None:
        """React to stages that ran without an error. After the last, `core` is closed."""

    def met_nested_pass(self, traits: int) -> None:
        """React to a node's own backward pass, whose nodes together have these traits."""

    def abandon(self) -> None:
        """Let go of a pass that is closed, with or without stages left."""

    @property
    def withholds_gradients(self) -> bool:
        """Whether it changes `.grad` at the end of the pass, so that none is final before."""
        return False


class Pass:
    """A planned backward pass. `planning.plan` makes one."""

    __slots__ = ("core", "functions", "observers", "options")

    def __init__(
        self, core: Backward, options: Options, functions: Collection[type[Function]]
    ) -> None:
        self.core = core
        self.options = options
        self.functions = functions  # the classes of its Python nodes
        self.observers: list[Observer] = []

    def mark_inputs(self, inputs: Iterable[Endpoint]) -> None:
        """Have later stages read copies of these, since the caller may receive into them again."""
        if self.options.seeds_are_stable:
            return
        for entry in inputs:
            if isinstance(entry, tuple):
                node: Any = entry[0]
                self.core.mark_input(node.variable if is_accumulator(node) else None)
            else:
                self.core.mark_input(entry)

    def seed(self, roots: Roots, restorer: Restorer | None = None) -> "Pass":
        """Check all the seeds, then start each on its way."""
        core = self.core
        pairs = list(enumerate(zip(roots.endpoints, roots.seeds, strict=True)))
        around = None if restorer is None else functools.partial(Restored, restorer)
        try:
            for index, (root, seed) in pairs:
                if fault := core.seed_fault(index, root, seed):
                    raise ArgumentError(f"{roots.seed_name(index)} is wrong: {fault}")
            for index, (root, seed) in pairs:
                core.seed(index, root, seed, around)
        except BaseException:
            core.close()
            raise
        if around is not None:
            core.around = functools.partial(around, None)
        return self

    def advance(self, stages: int, *, collect: bool = True) -> list[Tensor | None]:
        """Run the next `stages` stages as one, and return their targets' gradients."""
        core = self.core
        # The core refuses a second caller, and the observers must not hear of it.
        if (self.observers or _log.isEnabledFor(logging.DEBUG)) and not core.is_running:
            return self._advance_observed(stages, collect)
        return core.advance(stages, collect, None)

    def _advance_observed(self, stages: int, collect: bool) -> list[Tensor | None]:
        core = self.core
        last = core.next_stage + stages - 1
        trace = _tracer(last)
        try:
            for observer in self.observers:
                observer.before(core, last)
            gradients = core.advance(stages, collect, trace)
            for observer in self.observers:
                observer.after(core)
        except BaseException:
            if not core.is_running:
                self.close()
            raise
        if trace is not None:
            trace("yield", f"{len(gradients)} gradient(s)")
        return gradients

    def close(self) -> None:
        """Free everything, and run nothing more."""
        self.core.close()
        while self.observers:
            self.observers.pop().abandon()


def _tracer(stage: int) -> Callable[[str, str], None] | None:
    if not _log.isEnabledFor(logging.DEBUG):
        return None
    return functools.partial(_log.debug, "stage %d: %s %s", stage)
