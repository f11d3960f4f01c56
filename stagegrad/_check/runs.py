"""One forward and one backward pass for `check`, on torch's engine or split."""

import contextlib
import functools
import gc
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.jit import optimized_execution  # type: ignore[attr-defined]
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from stagegrad._api.split import Split, needs_gradient
from stagegrad._check.reach import within_reach
from stagegrad._check.report import Outcome, Value
from stagegrad._check.watch import Watch
from stagegrad._engine.arguments import to_list, type_name
from stagegrad._engine.core import REENTRANT
from stagegrad._engine.functions import rule_for
from stagegrad._engine.options import Options
from stagegrad._engine.overrides import unwrap_all
from stagegrad._partition.sandbox import Sandbox, side_buffers
from stagegrad._plan.meter import Meter
from stagegrad._torch.nodes import (
    function_of,
    is_accumulator,
    next_sequence_nr,
    sequence_nr_of,
    slot_metadata,
)
from stagegrad._torch.tensors import (
    dense_parts,
)

SEED = 0x5EED_CAFE

Known: TypeAlias = dict[int, tuple[str, Tensor]]  # the leaves that `fn` refers to, by id


@contextlib.contextmanager
def sandbox_for(fn: Callable[[], object]) -> Iterator[tuple[Sandbox, Known]]:
    """Protect whatever `fn` can be seen to use, for one run from zero gradients."""
    devices = map(torch.device, range(torch.accelerator.device_count()))
    known: Known = {}
    # TorchScript would otherwise rewrite a function after its first calls.
    with Sandbox(*devices) as sandbox, optimized_execution(False), torch.enable_grad():
        for path, found in within_reach(fn):
            if not isinstance(found, Tensor):
                sandbox.keep(found)
            named = [(path, found)] if isinstance(found, Tensor) else found.named_parameters(path)
            for name, tensor in named:
                if tensor.is_leaf and tensor.requires_grad and not is_lazy(tensor):
                    known.setdefault(id(tensor), (name, tensor))
                    sandbox.set_aside(tensor)
        yield sandbox, known


def _entries(values: object, argument: str) -> dict[str, Any]:
    """Return the entries that `split_backward` would not skip, by name."""
    named = {
        f"{argument}[{i}]": entry for i, entry in enumerate(unwrap_all(to_list(values, argument)))
    }
    return {
        name: entry if isinstance(entry, Tensor | GradientEdge) else GradientEdge(*entry)
        for name, entry in named.items()
        if needs_gradient(entry, name)
    }


def _edge(entry: Tensor | GradientEdge) -> GradientEdge:
    return get_gradient_edge(entry) if isinstance(entry, Tensor) else entry


def _random_seed(output: Any) -> Tensor:
    """Ones would hide a fault behind a softmax or a norm, whose outputs have a fixed sum."""
    if isinstance(output, Tensor):
        return torch.randn_like(output)
    described = slot_metadata(output.node)[output.output_nr]
    return torch.randn(described.shape, dtype=described.dtype, device=described.device)


def _walk(roots: list[GradientEdge], stops: list[GradientEdge]) -> list[Any]:
    """Return the nodes that the roots reach, in an order that only the graph decides."""
    ends = {(edge.node, edge.output_nr) for edge in stops}
    nodes: dict[Any, None] = {}
    stack: list[tuple[Any, int]] = [(edge.node, edge.output_nr) for edge in roots]
    while stack:
        node, slot = stack.pop()
        if node is not None and node not in nodes and (node, slot) not in ends:
            nodes[node] = None
            stack += node.next_functions
    return list(nodes)


def _leaves(nodes: list[Any]) -> list[Tensor]:
    return [node.variable for node in nodes if is_accumulator(node)]


def _value(name: str, tensor: Tensor | None) -> Value:
    if tensor is None or tensor.is_meta:
        return Value(name, None)
    tensor = tensor.detach()
    if tensor.is_nested and tensor.layout == torch.strided:
        tensor = tensor.to_padded_tensor(0)
    parts = dense_parts(tensor if tensor.is_nested else tensor.to_dense())
    return Value(name, torch.cat([part.flatten() for part in parts]))


class CheckedRun:
    """The graph of one call of `fn`, and the leaves that it reaches."""

    def __init__(
        self, fn: Callable[[], Any], sandbox: Sandbox, known: Known, seed: int = SEED
    ) -> None:
        self._known = known
        self._sandbox = sandbox
        self._seed = seed
        self._first_sequence_nr = next_sequence_nr()
        self._forward(fn)
        roots = [_edge(output) for output in self._outputs.values()]
        self._stops = [_edge(entry) for entry in self._inputs.values()]
        self._nodes = _walk(roots, self._stops)
        self._visible = _leaves(self._nodes)
        self._input_leaves = _leaves([edge.node for edge in self._stops])
        retaining = [x for x in self._inputs.values() if isinstance(x, Tensor) and x.retains_grad]
        self._all_nodes = _walk(roots, [])
        sandbox.callback(self._release)
        for leaf in _leaves(self._all_nodes) + retaining:
            sandbox.set_aside(leaf)

        # A reentrant checkpoint shows its leaves only when it recomputes.
        self._hidden: dict[int, dict[int, weakref.ref[Tensor]]] = defaultdict(dict)
        self._function_position = -1
        for position, node in enumerate(self._nodes):
            if function_of(node) is not None:
                hook = node.register_prehook(functools.partial(self._enter_function, position))
                sandbox.callback(hook.remove)
        self._meter = Meter(self._meet_leaf)
        self._outcome = Outcome(
            {name: _value(name, y) for name, y in self._outputs.items() if isinstance(y, Tensor)}
        )

    def _forward(self, fn: Callable[[], Any]) -> None:
        result = fn()
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"fn must return a pair (outputs, inputs), not this {type_name(result)}"
            )
        self._outputs = _entries(result[0], "outputs")
        self._inputs = _entries(result[1], "inputs")
        if not self._outputs:
            raise ValueError(
                "none of the outputs of fn requires grad, so there is nothing to check"
            )
        torch.manual_seed(self._seed)  # a lazy module draws its weights in the first run only
        self._seeds = [_random_seed(output) for output in self._outputs.values()]
        if any(seed.is_meta for seed in self._seeds):
            raise ValueError("check compares values, and meta tensors have none")

    def _release(self) -> None:
        """Free the graph from its roots down. Once walked, torch would free it by recursion."""
        nodes = sorted(self._all_nodes, key=sequence_nr_of)
        for held in (self._outputs, self._inputs, self._stops, self._nodes, self._all_nodes):
            held.clear()
        while nodes:
            nodes.pop()

    def _enter_function(self, position: int, gradients: object) -> None:
        self._function_position = position

    def _meet_leaf(self, leaf: Tensor) -> None:
        self._sandbox.set_aside(leaf)
        seen = self._hidden[self._function_position]
        if id(leaf) not in seen or seen[id(leaf)]() is not leaf:
            seen.pop(id(leaf), None)  # the address of a dead leaf must not decide the order
            seen[id(leaf)] = weakref.ref(leaf)

    def run_unsplit(self, scale: float = 1) -> Outcome:
        """Run torch's engine, and stop the gradient at the inputs as a split does.

        The seeds are multiplied by `scale`.
        """
        seeds = [seed * scale for seed in self._seeds]
        gradients: dict[tuple[Any, int], Tensor | None] = {}
        for node, slot in dict.fromkeys(edge[:2] for edge in self._stops):
            hook = node.register_prehook(functools.partial(_intercept, gradients, node, slot))
            self._sandbox.callback(hook.remove)
        # The engine releases the node that made an input, which `fn` may not have built.
        is_borrowed = any(
            sequence_nr_of(edge.node) < self._first_sequence_nr for edge in self._stops
        )
        functions = filter(None, map(function_of, self._nodes))
        is_reentrant = any(rule_for(f).traits & REENTRANT for f in functions)
        has_history = any(edge.node.next_functions for edge in self._stops)
        ends: Any = [*self._stops, *self._visible] if has_history and not is_reentrant else None
        with self._meter:
            roots = list(self._outputs.values())
            torch.autograd.backward(roots, seeds, retain_graph=is_borrowed, inputs=ends)
        self._outcome.flops = self._meter.flops
        return self._conclude([gradients.get(edge[:2]) for edge in self._stops])

    def run_split(self, between: Callable[[], object] | None = None) -> Outcome:
        """Run the input pass, `between`, and then the weight pass one parameter at a time."""
        try:
            gradients = self._run_stages(between)
        except Exception as error:
            self._outcome.error = error
            self._sandbox.callback(traceback.clear_frames, error.__traceback__)
            return self._outcome
        finally:
            self._outcome.flops = self._meter.flops
        return self._conclude(list(gradients))

    def plan_split(self) -> Split:
        """Return the pass, which the sandbox will close."""
        ends = list(self._outputs.values()), list(self._inputs.values())
        split = Split(*ends, self._seeds, Options())
        self._sandbox.callback(split.backward.close)
        return split

    def _run_stages(self, between: Callable[[], object] | None) -> tuple[Tensor | None, ...]:
        split = self.plan_split()
        watch = Watch(split.backward.core)
        split.backward.core.around = watch.around_node
        self._outcome.changes = watch.changes
        try:
            with watch.around_input_pass(), self._meter:
                gradients, rest = split.run()
        finally:
            self._outcome.flops_in_b = self._meter.flops
        if between is not None:
            try:
                between()
            except BaseException:
                rest.close()
                raise
        with self._meter:
            for _ in rest:
                pass
        return gradients

    def _conclude(self, input_gradients: list[Tensor | None]) -> Outcome:
        values, known = self._outcome.gradients, self._known
        for name, gradient in zip(self._inputs, input_gradients, strict=True):
            values[name] = _value(f"gradient of {name}", gradient)
        for key, leaf in self._weights().items():
            name = known[id(leaf)][0] if id(leaf) in known else f"{key} {list(leaf.shape)}"
            for attribute, gradient in _gradients_of(leaf).items():
                values[f"{key}.{attribute}"] = _value(f"{name}.{attribute}", gradient)
        self._outcome.dtypes = self._meter.dtypes
        return self._outcome

    def _weights(self) -> dict[str, Tensor]:
        """Return the leaves that may have a gradient, by keys that match across runs.

        A new model's leaves match by their place in the graph. Any other that `fn`
        refers to is the same object in both runs.
        """
        placed = {id(leaf): leaf for leaf in (*self._visible, *self._hidden_leaves())}
        others = {key: leaf for key, (_, leaf) in self._known.items() if key not in placed}
        for leaf in self._input_leaves:
            placed.pop(id(leaf), None)
            others.pop(id(leaf), None)
        weights = {f"leaf {position}": leaf for position, leaf in enumerate(placed.values())}
        return weights | {f"object {key}": leaf for key, leaf in others.items()}

    def _hidden_leaves(self) -> list[Tensor]:
        """Return the leaves that operators were given and that got a gradient."""
        seen = [leaf for _, leaves in sorted(self._hidden.items()) for leaf in leaves.values()]
        # The copies that a checkpoint makes of its inputs are leaves too, but they die.
        lasting = {*self._known, *map(id, self._visible + self._input_leaves)}
        if any(not isinstance(r(), Parameter | None) and id(r()) not in lasting for r in seen):
            gc.collect()
        alive = (leaf for reference in seen if (leaf := reference()) is not None)
        return [leaf for leaf in alive if leaf.grad is not None or side_buffers(leaf)]


def _gradients_of(leaf: Tensor) -> dict[str, Tensor | None]:
    """Return a leaf's `.grad` and its side buffers, but no throwaway gradient.

    A layer that adds into `main_grad` returns uninitialised memory, only to make hooks fire.
    Megatron returns zeros instead for a shared weight, which it marks.
    """
    buffers = side_buffers(leaf)
    is_bypassed = any(b.shape == leaf.shape and bool(b.any()) for b in buffers.values())
    if is_bypassed and not getattr(leaf, "zero_out_wgrad", False):
        return {**buffers}
    return {"grad": leaf.grad, **buffers}


def _intercept(
    found: dict[tuple[Any, int], Tensor | None], node: object, slot: int, gradients: Any
) -> tuple[Tensor | None, ...]:
    found[node, slot] = gradients[slot]
    return (*gradients[:slot], None, *gradients[slot + 1 :])
