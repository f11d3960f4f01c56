"""Has a module recompute its activations in the backward pass, through torch's checkpoint."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stagegrad._partition.notes import tensors_of
from stagegrad._torch import operators
from stagegrad._torch.checkpoints import trimmed_contexts
from stagegrad._torch.interception import running_checkpoint
from stagegrad._torch.modules import tensor_tables
from stagegrad._torch.tensors import version_of


def _keeps_attention(_: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
    # A kernel that is skipped draws no numbers, which would change the masks that follow it.
    return operators.is_attention(operator) and not operators.drops_out(operator, args, kwargs)


def _keeps_matmuls(context: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
    is_product = operators.is_product(operators.schema_name(operator))
    return is_product or _keeps_attention(context, operator, *args, **kwargs)


# By grade, which operators' results are kept.
_POLICIES = {"cheap": _keeps_matmuls, "matmuls": _keeps_attention, "all": None}


def recomputes(grades: Iterable[str]) -> bool:
    """Whether any of these grades recomputes anything."""
    return any(grade != "none" for grade in grades)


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
    forward, tables = module.forward, [tensor_tables(part)[1] for part in module.modules()]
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
        result = checkpoint(
            lambda *_: forward(*args, **kwargs), *inputs, use_reentrant=False, **eager
        )
        if versions != [*map(version_of, buffers)]:
            raise RuntimeError(
                f"The schedule has a {type(module).__name__} recompute, and that has updated a "
                "buffer, which it did not when it was measured. It would do so twice. Plan in the "
                "mode that you train in, or with recompute=False."
            )
        return result

    return checkpointed
