"""The ranks and the device that a pipeline runs on, where the caller has left them open."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from stagegrad.pipelining._runtime.peers import Peers
from stagegrad.schedules._measuring.measure import choose_device


def find_peers(model: nn.Module, x: Any, group: dist.ProcessGroup | None, device: Any) -> Peers:
    """Join the ranks that `torchrun` has started, unless the caller has."""
    place = choose_device(device, [model], x)
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group(dist.get_default_backend_for_device(place))
    if not dist.is_initialized():
        return Peers(None, place)
    if dist.get_rank(group) < 0:
        raise ValueError(
            "This rank is not in the group. Build the Pipeline only on those that are."
        )
    if device is None and place.type == "cpu" and "cpu:" not in dist.get_backend_config(group):
        place = choose_device(torch.accelerator.current_accelerator(), [], x)
    return Peers(group, place)


@contextlib.contextmanager
def as_one_rank() -> Iterator[None]:
    """Let torch's stage be built in a lone process. It asks about its group, and sends nothing.

    Starting a process group instead would make the caller's own `init_process_group` fail.
    """
    if dist.is_initialized():
        yield
    else:
        with mock.patch.multiple(
            dist, get_rank=lambda _: 0, get_world_size=lambda _: 1, get_backend=lambda _: "none"
        ):
            yield
