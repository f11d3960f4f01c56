"""One-stage stand-ins for `torch.autograd`'s functions, and the order of its engine."""

import dataclasses
import itertools
import math
import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from stagegrad._api.node_log import logged
from stagegrad._engine.arguments import Place, Roots, Targets, to_list
from stagegrad._engine.core import ArgumentError
from stagegrad._engine.options import Options, graph_flags
from stagegrad._engine.overrides import can_dispatch
from stagegrad._engine.planning import plan
from stagegrad._torch.dispatch import are_transforms_active, map_over_seeds
from stagegrad._torch.nodes import slot_metadata

_cycle_warnings = itertools.count()  # as in torch, only the first is given


def _scalar_roots(roots: Sequence[Any], seeds: Any, argument: str, seed_argument: str) -> Roots:
    """Parse roots as torch does: it drops surplus seeds, and makes one only for a real scalar."""
    if seeds is not None:
        seeds = to_list(seeds, seed_argument)[: len(roots)]
    parsed = Roots.parse(roots, seeds, argument, seed_argument)
    for index, (root, seed) in enumerate(zip(parsed.endpoints, parsed.seeds, strict=True)):
        if seed is not None:
            continue
        if isinstance(root, Tensor):
            outputs = [(root.numel(), root.dtype)] if root.requires_grad else []
        else:
            slots = slot_metadata(root[0])[root[1] :][:1]
            outputs = [(math.prod(slot.shape), slot.dtype) for slot in slots]
        if any(count != 1 or dtype.is_complex for count, dtype in outputs):
            raise RuntimeError(
                f"grad can be implicitly created only for scalar outputs that are real, and "
                f"{parsed.name(index)} is not one. Pass {parsed.seed_name(index)}."
            )
    return parsed


def _targets(inputs: Any, argument: str) -> Targets:
    entries = (
        inputs.items() if isinstance(inputs, Mapping) else enumerate(to_list(inputs, argument))
    )
    return Targets.single_stage(entries, argument)


def _inputs(inputs: Any) -> Targets:
    targets = _targets(inputs, "inputs")
    if not targets.endpoints:
        raise RuntimeError("inputs cannot be empty")
    return targets


def _as_tuple(values: Any, argument: str) -> tuple[Any, ...]:
    return tuple(values.values() if isinstance(values, Mapping) else to_list(values, argument))


def grad(
    outputs: Place | Sequence[Place],
    inputs: Place | Sequence[Place] | Mapping[str, Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    """Do what `torch.autograd.grad` does, on stagegrad's engine.

    Returns a tuple of gradients, or a dict if `inputs` is one.
    """
    if materialize_grads and allow_unused is False:
        raise ValueError("materialize_grads=True needs allow_unused to be True or None")
    starts, ends = tuple(to_list(outputs, "outputs")), _as_tuple(inputs, "inputs")
    if can_dispatch(starts + ends):
        gradients = handle_torch_function(
            grad,
            starts + ends,
            starts,
            ends,
            grad_outputs=grad_outputs,
            retain_graph=retain_graph,
            create_graph=create_graph,
            only_inputs=only_inputs,
            allow_unused=allow_unused,
            is_grads_batched=is_grads_batched,
            materialize_grads=materialize_grads,
        )
    else:
        if not only_inputs:
            _warn_deprecated("only_inputs is deprecated and ignored: use backward() to accumulate")
        targets = _inputs(inputs if isinstance(inputs, Mapping) else ends)
        retain, create = graph_flags(retain_graph, create_graph)
        options = Options(retain_graph=retain, create_graph=create, mimics_torch=True)
        roots = _scalar_roots(starts, grad_outputs, "outputs", "grad_outputs")
        found = (_run_batched if is_grads_batched else _run)(roots, targets, options)
        gradients = _fill_in(found, targets, options, bool(allow_unused), materialize_grads)
    if isinstance(inputs, Mapping):
        kind = OrderedDict if isinstance(inputs, OrderedDict) else dict
        return kind(zip(inputs, gradients, strict=True))
    return gradients


def _run(roots: Roots, targets: Targets, options: Options) -> tuple[Tensor | None, ...]:
    with logged(roots.endpoints):
        planned = plan(roots, targets, options).seed(roots)
        return tuple(planned.advance(1, collect=not options.accumulate))


def _run_batched(roots: Roots, targets: Targets, options: Options) -> tuple[Tensor | None, ...]:
    for index, (root, seed) in enumerate(zip(roots.endpoints, roots.seeds, strict=True)):
        if not isinstance(root, Tensor) or root.is_nested:
            raise ArgumentError(
                f"is_grads_batched=True needs plain tensors, and {roots.name(index)} is not one"
            )
        if seed is None or seed.dim() == 0 or seed.shape[1:] != root.shape:
            raise ArgumentError(
                f"with is_grads_batched=True, {roots.seed_name(index)} must have a batch "
                f"dimension and then its root's shape, {tuple(root.shape)}"
            )

    def run_all(seeds: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        return _run(dataclasses.replace(roots, seeds=list(seeds)), targets, options)

    gradients: tuple[Tensor | None, ...] = map_over_seeds(run_all, tuple(roots.seeds))
    return gradients


def _fill_in(
    found: Sequence[Tensor | None],
    targets: Targets,
    options: Options,
    allow_unused: bool,
    materialize: bool,
) -> tuple[Tensor | None, ...]:
    """Refuse each missing gradient, or leave it, or make zeros for it."""
    gradients = list(found)
    for index, target in enumerate(targets.endpoints):
        if gradients[index] is not None:
            continue
        if materialize and isinstance(target, Tensor):
            gradients[index] = torch.zeros_like(target, requires_grad=options.create_graph)
        elif materialize:
            raise RuntimeError(
                f"materialize_grads=True cannot make zeros for {targets.name(index)}, which is "
                "an edge. Pass the tensor."
            )
        elif not allow_unused:
            raise RuntimeError(
                f"{targets.name(index)} appears to not have been used in the graph. "
                "Pass allow_unused=True to get None for it."
            )
    return tuple(gradients)


def backward(
    tensors: Place | Sequence[Place],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Tensor | Sequence[Tensor | None] | None = None,
    inputs: Place | Sequence[Place] | Mapping[str, Tensor] | None = None,
) -> None:
    """Do what `torch.autograd.backward` does, on stagegrad's engine."""
    if are_transforms_active():
        raise RuntimeError(
            "backward() cannot be called inside a torch.func transform. Use torch.func.grad or "
            "torch.func.vjp, or call it outside."
        )
    if grad_variables is not None:
        _warn_deprecated("grad_variables is deprecated: pass grad_tensors")
        if grad_tensors is not None:
            raise RuntimeError("grad_tensors and grad_variables were both given: pass grad_tensors")
        grad_tensors = grad_variables
    starts = tuple(to_list(tensors, "tensors"))
    ends = None if inputs is None else _as_tuple(inputs, "inputs")
    if can_dispatch(involved := starts + (ends or ())):
        flags: dict[str, Any] = {"retain_graph": retain_graph, "create_graph": create_graph}
        handle_torch_function(
            backward, involved, starts, grad_tensors=grad_tensors, inputs=ends, **flags
        )
        return
    roots = _scalar_roots(starts, grad_tensors, "tensors", "grad_tensors")
    if inputs is None:
        targets = Targets.staged([...], "inputs")
    else:
        targets = _inputs(inputs if isinstance(inputs, Mapping) else ends)
    retain, create = graph_flags(retain_graph, create_graph)
    options = Options(
        accumulate=True,
        retain_graph=retain,
        create_graph=create,
        allow_reentrant=inputs is None,
        mimics_torch=True,
    )
    for target in targets.endpoints:
        if isinstance(target, Tensor) and not target.is_leaf:
            target.retain_grad()
    if create and (torch.is_warn_always_enabled() or not next(_cycle_warnings)):
        warnings.warn(
            "backward() with create_graph=True makes a reference cycle between each parameter and "
            "its gradient, which can leak memory. Use grad(), or set each .grad to None after use.",
            stacklevel=2,
        )
    _run(roots, targets, options)


def _warn_deprecated(message: str) -> None:
    warnings.warn(message, FutureWarning, stacklevel=3)


def gradient_execution_order(roots: Place | Sequence[Place], targets: Sequence[Place]) -> list[int]:
    """Return the indices of `targets` in the order an ordinary backward finishes them.

    Stages in that order defer the least. Targets that no root reaches come last.
    Nothing is run.
    """
    unseeded = plan(Roots.parse(roots, None, "roots", ""), _targets(targets, "targets"), Options())
    nodes, slots, _, records, _ = unseeded.core.records()
    unseeded.close()
    turns = nodes["turn"][slots["node"][records["slot"]]].tolist()
    return sorted(range(len(turns)), key=lambda index: (turns[index] < 0, turns[index]))
