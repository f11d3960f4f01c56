"""The tables in which a module keeps its members and hooks, and the way in which it is called.

Each of these can go with the first torch that makes its name public. None has, through 2.16.
"""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as _module

TENSOR_TABLES = ("_parameters", "_buffers")
TABLES = frozenset(k for k, value in vars(nn.Module()).items() if isinstance(value, dict | set))
HOOK_TABLES = tuple(sorted(name for name in TABLES if "ward" in name))  # forward and backward
STATE_HOOK_TABLES = tuple(sorted(name for name in TABLES if "state_dict" in name))
CALL = "_compiled_call_impl"  # an attribute that, if it is set, takes the module's calls

HookTable = dict[int, Callable[..., Any]]


def child_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict of a module's children, which may hold None or one child twice."""
    return module._modules


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts of a module's own parameters and of its own buffers."""
    return module._parameters, module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Return the set of the names of a module's buffers that no state dict has."""
    return module._non_persistent_buffers_set


def forward_hook_tables(module: nn.Module | None) -> tuple[HookTable, HookTable]:
    """Return the hooks that run before and after a module's forward, or those of all modules."""
    if module is None:
        return _module._global_forward_pre_hooks, _module._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks


def has_call_hooks(module: nn.Module) -> bool:
    """Whether a module has hooks on its forward or its backward pass."""
    tables = *forward_hook_tables(module), module._backward_hooks, module._backward_pre_hooks
    return any(tables)


def count_call_hooks(module: nn.Module | None) -> int:
    """Return how many forward hooks a module has, or how many there are for all modules."""
    return sum(map(len, forward_hook_tables(module)))


def is_compiled(module: nn.Module) -> bool:
    """Whether a module was compiled in place, or is the wrapper of one that was."""
    return vars(module).get(CALL) is not None or is_compile_wrapper(module)


def is_compile_wrapper(module: nn.Module) -> bool:
    """Whether this is what `torch.compile` returns for a module."""
    kind = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return isinstance(module, kind)


def usual_call(module: nn.Module) -> Callable[..., Any]:
    """Return what calling a module does, with its hooks."""
    call: Callable[..., Any] = vars(module).get(CALL) or module._call_impl
    return call


def eager_call(module: nn.Module) -> Callable[..., Any]:
    """Return the same, as if the module had not been compiled."""
    call: Callable[..., Any] = module._call_impl
    return vars(module)["_modules"]["_orig_mod"] if is_compile_wrapper(module) else call


def uncompile(copy: nn.Module) -> None:
    """Cut a shallow copy's links to the compiled code, which would call the original."""
    attributes = vars(copy)
    attributes.pop(CALL, None)
    if is_compile_wrapper(copy):
        attributes["forward"] = copy._modules["_orig_mod"]
        for name in ("_torchdynamo_orig_callable", "_forward"):
            attributes.pop(name, None)


def initialise(module: nn.Module, around: list[nn.Module]) -> None:
    """Give a module's own tensors new values, as the innermost `transformers` model around it does.

    Outside any, do what torch's own layers do when they are made.
    """
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    owner: Any = next((one for one in around if isinstance(one, kind)), None)
    if owner is not None:
        owner._init_weights(module)
    elif reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
        reset()
