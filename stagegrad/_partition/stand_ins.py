"""Lets a layer run on copies of its state, so that the real state is never touched."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy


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


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    """Put Python's, numpy's and torch's generators back afterwards."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def seed_torch(device: torch.device, seed: int) -> None:
    """Seed just those of torch's generators that `random_state_kept` puts back."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


class StandIns(contextlib.ExitStack[None]):
    """While it is open, the modules' tensors and containers are copies on the device.

    The modules themselves stay, because a deep copy loses in-place compilation, and its closures
    still refer to the original.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._copies: dict[int, Any] = {}  # by the original's id, so that ties survive
        self._set_aside: set[int] = set()

    def replace(self, modules: Sequence[nn.Module]) -> None:
        """Swap the state of the modules and of all within them."""
        for part in {id(part): part for module in modules for part in module.modules()}.values():
            attributes = vars(part)
            self.callback(attributes.update, dict(attributes))
            self.callback(attributes.clear)
            attributes.update({name: self._copy(value) for name, value in attributes.items()})

    def set_aside(self, leaf: Tensor) -> None:
        """Protect the gradient of a leaf that the layer may have from outside itself."""
        if id(leaf) not in self._set_aside:
            self._set_aside.add(id(leaf))
            self.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._copies.clear()

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, Tensor | dict | list | set | torch.Generator):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, torch.Generator):
            self.callback(value.set_state, value.get_state())
            self._copies[id(value)] = value
            return value
        if isinstance(value, Tensor):
            self._copies[id(value)] = made = stand_in_for(value, self._device)
            # Trainers hang buffers such as `main_grad` on a parameter, and add into them.
            for name, extra in vars(value).items():
                if name not in vars(made):
                    vars(made)[name] = self._copy(extra)
            return made
        if type(value).__module__ not in ("builtins", "collections"):
            return value
        self._copies[id(value)] = container = copy.copy(value)
        if isinstance(container, dict):
            for key, member in container.items():
                container[key] = self._copy(member)
        elif isinstance(container, list):
            container[:] = map(self._copy, container)
        return container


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
