"""Looks at a pass that has yet to run: what F has kept, and which work cannot wait for W.

This takes Python's time for each node, so a stage does it only when its graph has changed.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stagegrad._engine.core import DEFERS, HEAVY, LEAF, PYTHON, REENTRANT, TWO_PART, WRAPS_PYTHON
from stagegrad._engine.passes import Pass
from stagegrad._plan.obstacles import find_obstacles
from stagegrad._plan.outline import NEVER, Outline, OutlinedNode
from stagegrad._plan.records import Obstacle
from stagegrad._torch import checkpoints
from stagegrad._torch.tensors import dense_parts, storage_id


class Kept(NamedTuple):
    """The bytes that a forward pass has kept for the backward pass, but for weights."""

    by_nodes: int = 0
    by_checkpoints: int = 0  # in addition. The engine does not count these
    may_recompute: bool = False


class Diagnosis(NamedTuple):
    """How well a pass splits."""

    obstacles: tuple[Obstacle, ...] = ()
    deferrable_share: float | None = None


def measure_kept(backward: Pass, module: nn.Module) -> Kept:
    """Count what the graph holds. It must not have begun to run."""
    core = backward.core
    indices = range(len(core.records()[0]))
    saved = [core.saved(index) for index in indices]
    leaves: list[Any] = [core.node(index) for index, _ in core.nodes_with(LEAF)]
    weights = [leaf.variable for leaf in leaves if isinstance(leaf.variable, nn.Parameter)]
    free = _blocks([*weights, *module.parameters(), *module.buffers()])
    hiding = [core.function(i) for i in indices if any(tensor is None for tensor in saved[i])]
    hidden = _blocks(checkpoints.kept_tensors(hiding))
    plain = _blocks(tensor for tensors in saved for tensor in tensors if tensor is not None)
    # The engine takes any leaf that gets a gradient for a weight, and does not count it.
    watched = checkpoints.watched_tensors(hiding)
    plain |= _blocks(one for one in watched if not (one.is_leaf and one.requires_grad))
    return Kept(
        sum(size for key, size in plain.items() if key not in free),
        sum(size for key, size in hidden.items() if key not in free and key not in plain),
        bool(hidden) or any(not traits & DEFERS for _, traits in core.nodes_with(TWO_PART)),
    )


def _blocks(tensors: Iterable[Tensor]) -> dict[int, int]:
    """Return bytes by storage. A microbatch that is a view of the batch counts for itself."""
    blocks: dict[int, int] = {}
    for part in (part for tensor in tensors if not is_lazy(tensor) for part in dense_parts(tensor)):
        storage = part.untyped_storage()
        size = blocks.get(storage_id(storage), 0) + part.numel() * part.element_size()
        blocks[storage_id(storage)] = min(size, storage.nbytes())
    return blocks


def diagnose(backward: Pass, module: nn.Module) -> Diagnosis:
    """Find the obstacles, and weigh them by the matrices whose gradients they compute.

    A compiled region or a Function does not show its FLOPs. But those of a weight's matmul
    are in proportion to the weight's size.
    """
    core, outline = backward.core, Outline(backward.core)
    found = find_obstacles(backward, outline)
    obstacles = tuple(
        Obstacle(name, *reason, len(group), tuple(sorted({node.first for node in group})))
        for (name, reason), group in found.items()
    )
    whole = [node for group in found.values() for node in group if node.first == 0]
    multiplying = [node for node in outline.nodes if _may_multiply(node)]
    sizes = {
        index: _matrix_size(core.node(index).variable)  # type: ignore[attr-defined]
        for index, _ in core.nodes_with(LEAF)
    }
    early = sum(sizes[index] for index in _weights_of(whole, outline))
    total = sum(sizes[index] for index in _weights_of([*whole, *multiplying], outline))
    if any(node.traits & REENTRANT for node in whole):  # its weights are not in the graph
        shown = sum(sizes[index] for index in _weights_of(outline.nodes, outline))
        hidden = max(0, sum(map(_matrix_size, module.parameters())) - shown)
        early, total = early + hidden, total + hidden
    return Diagnosis(obstacles, 1 - early / total if total else None)


def _may_multiply(node: OutlinedNode) -> bool:
    return bool(node.traits & (HEAVY | PYTHON | WRAPS_PYTHON))


def _matrix_size(weight: Tensor) -> int:
    is_trained = weight.requires_grad and not is_lazy(weight)
    return weight.numel() if is_trained and weight.dim() > 1 else 0


def _weights_of(nodes: Iterable[OutlinedNode], outline: Outline) -> set[int]:
    """Return the leaves that are due in W, and that these nodes feed with no matmul between."""
    queue, seen = list(nodes), set()
    while queue:
        for edge in queue.pop().edges:
            if edge.slot >= 0 and 0 < edge.due < NEVER:
                fed = outline.nodes[outline.owners[edge.slot]]
                if fed.index not in seen and not fed.traits & (HEAVY | TWO_PART):
                    seen.add(fed.index)
                    queue.append(fed)
    return {index for index in seen if outline.nodes[index].traits & LEAF}
