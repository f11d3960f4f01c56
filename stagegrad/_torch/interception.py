"""What it takes to stand between a model's Python and torch, for the length of one call.

Each of these can go with the first torch that makes its name public. None has, through 2.16.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.autograd.function import Function, _SingleLevelFunction
from torch.overrides import TorchFunctionMode

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tensor = TypeVar("_Tensor", bound=Tensor)

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
without_torch_functions: Any = torch._C.DisableTorchFunction
push_mode: Callable[[TorchFunctionMode], None] = torch._C._push_on_torch_function_stack
# Turns on or off the compiling that a caller's `torch.compile` asked for. Returns the old setting.
set_compiler: Callable[[Any], Any] = eval_frame.set_eval_frame


def pop_mode(mode: TorchFunctionMode) -> bool:
    """Take a function mode off the stack if it is the innermost, and say whether it was."""
    depth = torch._C._len_torch_function_stack()
    if depth == 0 or torch._C._get_function_stack_at(depth - 1) is not mode:
        return False
    torch._C._pop_torch_function_stack()
    return True


def running_checkpoint() -> object:
    """Return what tells apart the innermost non-reentrant checkpoint that is running, if any is."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and "checkpoint" in getattr(hooks[0], "__qualname__", "") else None


def tensor_without_memory(
    kind: type[_Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _Tensor:
    """Return an instance of a subclass that handles all of its own operators."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def mark_as_parameter(tensor: Tensor) -> None:
    """Make an instance of a tensor subclass pass for an `nn.Parameter`."""
    vars(tensor)["_is_param"] = True


def never_traced(function: _Function) -> _Function:
    """Have `torch.compile` run a function as it is, and still compile what it calls."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    vars(function)["_torchdynamo_disable"] = True
    return function


def nothing_compiled() -> contextlib.AbstractContextManager[Any]:
    """Run compiled functions eagerly. There are none if the compiler, a slow import, is absent."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


_handlers: dict[int, Callable[..., Any]] = {}  # by thread
_lock = threading.Lock()
# In torch 2.15 `Function.apply` is C++, and no longer calls its base class's.
APPLY_IS_NATIVE = not isinstance(_APPLY := vars(Function)["apply"], classmethod)
_OWNER: Any = Function if APPLY_IS_NATIVE else _SingleLevelFunction


def is_in_unhandled_function() -> bool:
    """Outside any handler, whether a Function is running whose `apply` was looked up earlier."""
    is_inside = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return APPLY_IS_NATIVE and is_inside


def _apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    apply = super(_SingleLevelFunction, kind).apply
    handler = _handlers.get(threading.get_ident())
    if handler is None or kind.__name__ == "_NoopSaveInputs":  # a checkpoint's bookkeeping
        return apply(*args, **kwargs)
    return handler(kind.__name__, apply, args, kwargs)


@contextlib.contextmanager
def functions_handled(handler: Callable[..., Any]) -> Iterator[None]:
    """Give this thread's `Function.apply`, which no mode sees, to `handler(name, apply, ...)`."""
    thread = threading.get_ident()
    with _lock:
        outer, _handlers[thread] = _handlers.get(thread), handler
        _OWNER.apply = classmethod(_apply)
    try:
        yield
    finally:
        with _lock:
            del _handlers[thread]
            if outer is not None:
                _handlers[thread] = outer
            elif not _handlers and APPLY_IS_NATIVE:
                _OWNER.apply = _APPLY
            elif not _handlers:
                del _OWNER.apply
