"""Undoes what a trial run of a module changes: buffers, gradients and random state."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stagegrad._torch import sharded_state
from stagegrad._torch.tensors import buffer_table, dense_parts


@contextlib.contextmanager
def leaving_no_trace(module: object, device: torch.device) -> Iterator[None]:
    """Put a module and the random generators back as they were."""
    with contextlib.ExitStack() as undo:
        _keep_random_state(undo, torch.device(device))
        if isinstance(module, nn.Module):
            undo.enter_context(sharded_state.gradients_set_aside(module))
            for part in module.modules():
                _keep_module(undo, part)
        yield


def _keep_random_state(undo: contextlib.ExitStack, device: torch.device) -> None:
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if device.type not in ("cpu", "meta"):
        backend = torch.get_device_module(device)
        undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def _keep_module(undo: contextlib.ExitStack, module: nn.Module) -> None:
    if any(map(is_lazy, (*module.parameters(recurse=False), *module.buffers(recurse=False)))):
        # Its own hook, which runs before this one, makes its tensors. They are to stay.
        undo.enter_context(module.register_forward_pre_hook(lambda *_: _keep_module(undo, module)))
        return
    attributes = dict(vars(module))
    for value in attributes.values():
        if isinstance(value, torch.Generator):
            undo.callback(value.set_state, value.get_state())
    unregistered = [v for v in attributes.values() if isinstance(v, Tensor) and not v.requires_grad]
    if isinstance(table := buffer_table(module), dict):  # a scripted module has a stand-in
        undo.callback(_put_back, module, dict(table), attributes, bool(table or unregistered))
    for buffer in (*module.buffers(recurse=False), *unregistered):
        if type(buffer) is Tensor:
            undo.callback(setattr, buffer, "data", buffer.data)  # it may be resized or rebound
        for part in dense_parts(buffer):
            if not part.is_meta:
                storage = part.untyped_storage()
                undo.callback(_refill, storage, storage.clone())


def _put_back(
    module: nn.Module,
    buffers: dict[str, Tensor | None],
    attributes: dict[str, Any],
    had_state: bool,
) -> None:
    table = buffer_table(module)
    if had_state or table:
        # Attributes may describe the buffers, as the length of a cached table does.
        vars(module).clear()
        vars(module).update(attributes)
        table.clear()
        table.update(buffers)


def _refill(storage: torch.UntypedStorage, values: Any) -> None:
    """Write beneath the tensors, which may be expanded, or saved by a graph that is still due."""
    if storage.nbytes() != values.nbytes():
        storage.resize_(values.nbytes())
    storage.copy_(values)
