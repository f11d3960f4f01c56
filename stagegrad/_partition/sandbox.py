"""Undoes a trial run: its random numbers, its gradients and its changes to modules."""

import contextlib
import copy
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from stagegrad._torch.tensors import buffer_table, dense_parts

_PLAIN_MODULES = ("builtins", "collections")


class Sandbox(contextlib.ExitStack[bool | None]):
    """On exit, puts back the random state of the host and the devices, and all that it was shown.

    A module is protected in one of two ways. `keep` lets it run on its own tensors, so it may be
    sharded, scripted or lazy. `stand_in` gives it copies, so it may be on any device, or on none.
    """

    def __init__(self, *devices: torch.device) -> None:
        super().__init__()
        self._devices = devices
        self._copies: dict[int, Any] = {}  # by the original's id, so that ties survive
        self._storages: set[torch.UntypedStorage] = set()
        self._leaves: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __enter__(self) -> "Sandbox":
        self.callback(self._copies.clear)
        self.callback(self._storages.clear)
        self.enter_context(random_state_kept(*self._devices))
        return self

    def keep(self, module: nn.Module) -> None:
        """Note the buffers and generators of a module, and of all within it."""
        for part in module.modules():
            self._keep_own(part)

    def stand_in(self, *modules: nn.Module) -> None:
        """Swap the modules' tensors and containers for copies on the sandbox's device.

        The modules themselves stay, because a deep copy loses in-place compilation, and its
        closures still refer to the original.
        """
        for part in dict.fromkeys(part for module in modules for part in module.modules()):
            attributes = dict(vars(part))
            self.callback(_refill_table, vars(part), attributes)
            vars(part).update({name: self._copy(value) for name, value in attributes.items()})

    def set_aside(self, leaf: Tensor) -> None:
        """Start a leaf's gradients from zero, without keeping the leaf alive."""
        if id(leaf) in self._leaves:
            return
        self._leaves[id(leaf)] = leaf
        grad = leaf.grad
        self.callback(_put_back_gradients, weakref.ref(leaf), grad, _gradient_attributes(leaf))
        for buffer in side_buffers(leaf).values():
            self._keep_values(buffer)
            buffer.data.zero_()
        if grad is not None:
            self._keep_values(grad)  # DDP writes to it through its buckets
            leaf.grad = torch.zeros_like(grad)

    def leaves(self) -> list[Tensor]:
        """Return the leaves that were set aside, and are still alive."""
        return list(self._leaves.values())

    def _keep_own(self, module: nn.Module) -> None:
        buffers = list(module.buffers(recurse=False))
        if any(map(is_lazy, (*module.parameters(recurse=False), *buffers))):
            # Its own hook, which runs before this one, makes its tensors. They are to stay.
            self.enter_context(module.register_forward_pre_hook(lambda *_: self._keep_own(module)))
            return
        attributes = dict(vars(module))
        for value in attributes.values():
            if isinstance(value, torch.Generator):
                self.callback(value.set_state, value.get_state())
            elif isinstance(value, Tensor) and not value.requires_grad:
                buffers.append(value)
        table = dict(buffer_table(module).items())  # TorchScript's is no dict
        self.callback(_put_back_buffers, module, table, attributes, bool(table or buffers))
        for buffer in buffers:
            if type(buffer) is Tensor:
                self.callback(setattr, buffer, "data", buffer.data)  # it may be resized or rebound
            self._keep_values(buffer)

    def _keep_values(self, tensor: Tensor) -> None:
        for part in dense_parts(tensor):
            if not part.is_meta and (storage := part.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                self.callback(_refill_storage, storage, _bytes_of(storage).clone())

    def _copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, torch.Generator):
            self.callback(value.set_state, value.get_state())
        elif isinstance(value, Tensor):
            self._copies[id(value)] = made = stand_in_for(value, self._devices[0])
            # Trainers hang buffers such as `main_grad` on a parameter, and add into them.
            vars(made).update(
                {name: self._copy(v) for name, v in vars(value).items() if name not in vars(made)}
            )
        elif isinstance(value, dict | list | set) and type(value).__module__ in _PLAIN_MODULES:
            self._copies[id(value)] = container = copy.copy(value)
            if isinstance(container, dict):
                for key, member in container.items():
                    container[key] = self._copy(member)
            elif isinstance(container, list):
                container[:] = map(self._copy, container)
        return self._copies.get(id(value), value)


@contextlib.contextmanager
def leaving_no_trace(module: object, device: torch.device) -> Iterator[None]:
    """Let a module run on its own tensors and from no gradients, even if it is sharded."""
    from stagegrad._torch import sharded_state  # it imports FSDP, which `check` does not need

    with Sandbox(torch.device(device)) as sandbox:
        if isinstance(module, nn.Module):
            sandbox.enter_context(sharded_state.gradients_set_aside(module))
            sandbox.keep(module)
        yield


@contextlib.contextmanager
def random_state_kept(*devices: torch.device) -> Iterator[None]:
    """Put Python's, numpy's and torch's generators back afterwards."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def seed_torch(device: torch.device, seed: int) -> None:
    """Seed just those of torch's generators that `random_state_kept` puts back."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def check_can_stand_in(module: nn.Module, name: str) -> None:
    """Refuse a module whose state cannot be swapped for copies."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    for part in module.modules():
        if isinstance(part, (DistributedDataParallel, *sharded)):
            raise ValueError(
                f"{name} is wrapped for data parallelism, and running it would start collectives. "
                "Measure the layers first, and wrap the stages afterwards."
            )
        if isinstance(part, torch.jit.ScriptModule) and part.state_dict():
            raise ValueError(
                f"{name} holds TorchScript, which hides its state. Measure the original module."
            )
    if any(map(is_lazy, [*module.parameters(), *module.buffers()])):
        raise ValueError(f"{name} has lazy parameters. Run it once before measuring.")


def stand_in_for(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a copy on the device, with random values if the tensor has none."""
    is_parameter = isinstance(tensor, nn.Parameter)
    if not tensor.is_meta:
        # A tensor that is kept on the CPU beside an accelerator's, such as a seed, stays.
        stays = tensor.is_cpu and tensor.dim() == 0 and not is_parameter
        made = tensor.detach().to("cpu" if stays else device, copy=True)
    elif tensor.is_floating_point():
        made = torch.empty_like(tensor, device=device, requires_grad=False)
        made.uniform_(-0.03 if is_parameter else 0.5, 0.03 if is_parameter else 1.0)
    else:
        made = torch.zeros_like(tensor, device=device, requires_grad=False)
    if is_parameter:
        return nn.Parameter(made, tensor.requires_grad)
    return made.requires_grad_(tensor.requires_grad)


def side_buffers(leaf: Tensor) -> dict[str, Tensor]:
    """Return attributes such as `main_grad`, into which a trainer adds gradients itself."""
    return {name: v for name, v in _gradient_attributes(leaf).items() if isinstance(v, Tensor)}


def _gradient_attributes(leaf: Tensor) -> dict[str, Any]:
    """Return the side buffers, set or not, and flags such as `grad_added_to_main_grad`."""
    items = vars(leaf).items()
    return {name: v for name, v in items if "grad" in name and isinstance(v, Tensor | bool | None)}


def _put_back_gradients(
    reference: "weakref.ref[Tensor]", grad: Tensor | None, attributes: dict[str, Any]
) -> None:
    if (leaf := reference()) is not None:
        leaf.grad = grad
        for name in _gradient_attributes(leaf):
            delattr(leaf, name)
        vars(leaf).update(attributes)


def _put_back_buffers(
    module: nn.Module, buffers: dict[str, Any], attributes: dict[str, Any], had_state: bool
) -> None:
    table = buffer_table(module)
    if not isinstance(table, dict):
        for name, buffer in buffers.items():
            table[name] = buffer
    elif had_state or table:
        # Attributes may describe the buffers, as the length of a cached table does. Those of a
        # module without buffers stay, since wrappers such as DDP set themselves up in a first run.
        _refill_table(vars(module), attributes)
        _refill_table(table, buffers)


def _refill_table(table: dict[str, Any], entries: dict[str, Any]) -> None:
    table.clear()
    table.update(entries)


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _refill_storage(storage: torch.UntypedStorage, values: Tensor) -> None:
    """Write beneath the tensors, which may be expanded, or saved by a graph that is still due."""
    if storage.nbytes() != len(values):
        storage.resize_(len(values))
    if not torch.equal(_bytes_of(storage), values):  # the memory may be read-only
        _bytes_of(storage).copy_(values)
