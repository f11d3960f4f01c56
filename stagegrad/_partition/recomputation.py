"""Has a module recompute its activations in the backward pass, through torch's checkpoint."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stagegrad._partition.notes import tensors_of
from stagegrad._torch import operators
from stagegrad._torch.checkpoints import trimmed_contexts
from stagegrad._torch.interception import running_checkpoint
from stagegrad._torch.modules import CALL, forward_hook_tables, tensor_tables
from stagegrad._torch.tensors import version_of

_GATES = {"forward", CALL}
_RECORDERS = "transformers.utils.output_capturing"


def _keeps_attention(_: Any, operator: Any, /, *args: Any, **kwargs: Any) -> bool:
    # A kernel that is skipped writes to no argument, and draws no numbers, which would change the
    # masks that follow it.
    return operators.is_attention(operator) and not (
        operators.writes(operator) or operators.drops_out(operator, args, kwargs)
    )


def _keeps_matmuls(context: Any, operator: Any, /, *args: Any, **kwargs: Any) -> bool:
    if operators.is_product(operators.schema_name(operator)):
        return not operators.writes(operator)
    return _keeps_attention(context, operator, *args, **kwargs)


# By grade, which operators' results are kept.
_POLICIES = {"cheap": _keeps_matmuls, "matmuls": _keeps_attention, "all": None}


def has_only_recorders(module: nn.Module) -> bool:
    """Whether it has forward hooks, and all are those by which `transformers` gathers outputs.

    They stay on a model, and do nothing once its forward pass has ended.
    """
    hooks = (hook for table in forward_hook_tables(module) for hook in table.values())
    return {getattr(hook, "__module__", None) for hook in hooks} == {_RECORDERS}


class Recomputation:
    """While it is entered, the forward passes of some modules are checkpointed in their grades.

    It takes the place of each module's `forward`, so that a wrapper's hooks run once.
    """

    def __init__(self, grades: Mapping[nn.Module, str]) -> None:
        self._grades = {module: grade for module, grade in grades.items() if grade != "none"}
        self._made: dict[nn.Module, Any] = {}  # kept, since a compiler guards on their identity
        self._before: list[tuple[nn.Module, Any]] = []

    def __enter__(self) -> None:
        for module, grade in self._grades.items():
            if module not in self._made or self._made[module].__wrapped__ != module.forward:
                self._made[module] = _checkpointed(module, grade)
            self._before.append((module, vars(module).get("forward")))
            vars(module)["forward"] = self._made[module]

    def __exit__(self, *_: object) -> None:
        while self._before:
            module, forward = self._before.pop()
            if forward is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = forward


@contextlib.contextmanager
def recomputing(module: nn.Module, grade: str) -> Iterator[None]:
    """The same for one module."""
    with Recomputation({module: grade}):
        yield


def _checkpointed(module: nn.Module, grade: str) -> Callable[..., Any]:
    forward, parts = module.forward, list(module.modules())
    tables = [table for part in parts if isinstance(table := tensor_tables(part)[1], dict)]
    state = [*map(vars, parts), *tables]
    eager: dict[str, Any] = {}
    compiled: dict[str, Any] = {}
    if (policy := _POLICIES[grade]) is not None:
        eager["context_fn"] = functools.partial(trimmed_contexts, policy)
        compiled["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)

    @functools.wraps(forward, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return checkpoint(lambda: forward(*args, **kwargs), use_reentrant=False, **compiled)
        if not torch.is_grad_enabled() or running_checkpoint() is not None:
            return forward(*args, **kwargs)
        # torch keeps the random state of these tensors' devices, and checks them for writes.
        inputs = [one for one in tensors_of(args, kwargs) if not one.is_inference()]
        buffers = [one for table in tables if table for one in tensors_of(table)]
        versions = [*map(version_of, buffers)]
        call = _Repeatable(functools.partial(forward, *args, **kwargs), state)
        result = checkpoint(call, *inputs, use_reentrant=False, **eager)
        if versions != [*map(version_of, buffers)]:
            raise RuntimeError(
                f"The schedule has a {type(module).__name__} recompute, and that has updated a "
                "buffer, which it did not when it was measured. It would do so twice. Plan in the "
                "mode that you train in, or with recompute=False."
            )
        return result

    return checkpointed


class _Repeatable:
    """A call that is repeated with the attributes and buffers that it first met.

    By then a later microbatch may have set others, or the call itself.
    """

    def __init__(self, call: Callable[[], Any], tables: list[dict[str, Any]]) -> None:
        self._call, self._tables = call, tables
        self._first: list[dict[str, Any]] | None = None

    def __call__(self, *_: Tensor) -> Any:
        now = [table.copy() for table in self._tables]
        for held in now:  # these belong to one run of a stage, and would keep its tensors
            for name in _GATES:
                held.pop(name, None)
        if self._first is None:
            self._first = now
            return self._call()
        try:
            self._put(self._first)
            return self._call()
        finally:
            self._put(now)

    def _put(self, contents: list[dict[str, Any]]) -> None:
        for table, held in zip(self._tables, contents, strict=True):
            table.update(held)
            if len(table) > len(held):
                for name in table.keys() - held.keys() - _GATES:
                    del table[name]
