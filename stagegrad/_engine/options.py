"""How one backward pass differs from another."""

from typing import NamedTuple

from stagegrad._engine.arguments import to_flag


class Options(NamedTuple):
    """How a pass differs from one that only returns the gradients of its targets."""

    accumulate: bool = False  # leaf targets go through their AccumulateGrad
    weight_pass: bool = False  # the graph ends at the targets; other leaves get a stage each
    retain_graph: bool = False
    create_graph: bool = False
    split: str = "auto"
    fuse: bool = False
    allow_reentrant: bool = False  # checkpoints may accumulate into leaves that are not targets
    seeds_are_stable: bool = False  # the caller leaves seeds and inputs alone until the end
    mimics_torch: bool = False  # for one of torch's functions: it runs at once, and as torch's does
    hold_limit: int | None = None  # the most bytes that may wait after the first stage
    accumulates_early: bool = False  # a leaf's gradient that is known early does not wait

    @property
    def fills_grads(self) -> bool:
        """Whether some leaves' gradients go into their `.grad`."""
        return self.accumulate or self.weight_pass


def graph_flags(retain_graph: object, create_graph: object) -> tuple[bool, bool]:
    """Check the two arguments that mean what they do in torch, and return both."""
    create = to_flag(create_graph, "create_graph")
    return create if retain_graph is None else to_flag(retain_graph, "retain_graph"), create
