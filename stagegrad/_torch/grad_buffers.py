"""Lets a Function's backward ask for `ctx.input_grad_buffers` inside a stage.

torch raises unless the Function is its engine's current node, and in a stage that is the host
node. There the answer is that no input has a buffer, which every such Function must allow for.
This can go with the first torch that lets us set the current node. None does, through 2.16.
"""

import functools
from typing import Any

from torch.autograd.function import FunctionCtx

from stagegrad._torch.nodes import current_node
from stagegrad._torch.releases import since

_NAME = "input_grad_buffers"
_HOST = "stagegrad::Stage"  # see csrc/exec/task.h


@functools.cache
def answer_in_stages() -> None:
    """Wrap torch's property, which stays as it is outside a stage."""
    if not since(2, 15):
        return
    original = getattr(FunctionCtx, _NAME)

    def buffers(ctx: Any) -> Any:
        if (node := current_node()) is not None and node.name() == _HOST:
            return (None,) * len(ctx.needs_input_grad)
        return original.fget(ctx)

    setattr(FunctionCtx, _NAME, property(buffers, doc=original.__doc__))
