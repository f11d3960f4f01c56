"""What stands for the tensors and the values that a stage does not have."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from stagegrad._torch.interception import NO_TORCH_FUNCTION, tensor_without_memory

ANOTHER_PATH = (
    "The model or the loss has taken a path that it did not take for the example. Build the "
    "pipeline with an example that takes it, in the mode that you train in."
)


class CutError(RuntimeError):
    """A stage needs something that it does not have."""


class Blank(Tensor):
    """Another stage's tensor. It has a shape, a dtype and a device, and reading it raises."""

    __torch_function__ = NO_TORCH_FUNCTION
    origin: str  # a weight's name, or the call that made the tensor
    is_state = False  # whether it is one of the model's parameters or buffers

    @classmethod
    def make(
        cls, origin: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "Blank":
        """Return a new one."""
        blank = tensor_without_memory(cls, shape, dtype, device)
        blank.origin = origin
        return blank

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # a checkpoint saves its inputs so
            return cls.make(args[0].origin, args[0].shape, args[0].dtype, args[0].device)
        given = [*args, *(kwargs or {}).values()]
        members = (one for arg in given for one in (arg if isinstance(arg, list) else [arg]))
        next(one for one in members if isinstance(one, Blank)).refuse()

    def refuse(self) -> NoReturn:
        """Raise the error for reading it."""
        what = self.origin if self.is_state else f"the result of {self.origin}"
        raise CutError(f"A stage reads {what}, which another stage has. {ANOTHER_PATH}")

    def data_ptr(self) -> NoReturn:
        """Keep a custom kernel from reading address zero."""
        self.refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Blank({self.origin}, shape={tuple(self.shape)})"


class Pending(Tensor):
    """A tensor that is never computed. Each stage makes its own, so the cutter looks past it."""

    def refuse(self, reader: str) -> NoReturn:
        """Raise the error for a call that needs its values."""
        raise NotImplementedError


class Unsent:
    """An object that an earlier stage got from a tensor, and that no note can hold."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CutError(
            f"The code between the blocks uses a {self._kind} that it got from a tensor, and that "
            "cannot pass between stages. Move that code into a block."
        )

    __getattr__ = __bool__ = __iter__ = __getitem__ = __call__ = __array__ = _refuse
