"""The ranks and the device that a pipeline runs on, where the caller has left them open."""

import functools
import os
import sys

import torch
import torch.distributed as dist

from stagegrad._torch.releases import since
from stagegrad.pipelining._runtime.peers import Peers


def init_distributed(device: torch.device | str | int | None = None) -> torch.device:
    """Start the default process group if nobody has, and make this rank's device the current one.

    A process that no launcher has started stays alone. `Pipeline` calls this.

    Args:
        device: By default the accelerator, if there is one and the group can use it, or else the
            CPU. Without an index it is the device that the group is bound to, or `LOCAL_RANK`'s.

    Returns:
        This rank's device.
    """
    return _start(device, None)


def find_peers(group: dist.ProcessGroup | None, device: torch.device | str | int | None) -> Peers:
    """Join a pipeline's ranks, and have the first say what they run on."""
    if dist.is_initialized() and dist.get_rank(group) < 0:
        raise ValueError(
            "This rank is not in the group. Build the Pipeline only on those that are."
        )
    peers = Peers(group, _start(device, group))
    if not dist.is_initialized() or dist.get_rank() == 0:
        _announce(peers.device.type, _backend(peers.device.type, group) if peers.size > 1 else None)
    return peers


@functools.cache
def _announce(kind: str, backend: str | None) -> None:
    how = f"over {backend}" if backend else "as one rank"
    print(f"The pipeline runs on {kind}, {how}.", file=sys.stderr, flush=True)


def _start(given: torch.device | str | int | None, group: dist.ProcessGroup | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if given is None:
        given = accelerator if accelerator and _can_use(accelerator.type, group) else "cpu"
    device = torch.device(given)
    if device.type != "cpu":
        if accelerator is None or accelerator.type != device.type:
            raise ValueError(
                f"device is {device}, which is neither the CPU nor an accelerator here"
            )
        if _is_shared(group) and _backend(device.type, group) == "gloo":
            raise ValueError(
                f"The process group has gloo, which cannot send from {device.type}. Let the "
                'pipeline start the group, start it with "nccl", or pass device="cpu".'
            )
        if device.index is None:
            device = torch.device(device.type, _index(device.type, group))
        torch.accelerator.set_device_index(device.index)
    is_launched = dist.is_torchelastic_launched() or int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_launched and not dist.is_initialized():
        backend = dist.get_default_backend_for_device(device)
        if backend == "nccl" and since(2, 15):
            # There "nccl" has one stream, on which a slow message holds up all the others.
            dist.init_process_group("nccl-lazy", device_id=device)
        else:
            dist.init_process_group(backend)
    return device


def _is_shared(group: dist.ProcessGroup | None) -> bool:
    return dist.is_initialized() and dist.get_world_size(group) > 1


def _backend(kind: str, group: dist.ProcessGroup | None) -> str | None:
    pairs = (entry.partition(":")[::2] for entry in dist.get_backend_config(group).split(","))
    return dict(pairs).get(kind)


def _can_use(kind: str, group: dist.ProcessGroup | None) -> bool:
    if dist.is_initialized():
        return not _is_shared(group) or _backend(kind, group) not in (None, "gloo")
    # Two ranks cannot share a device, and MPS has no backend that sends.
    can_send = dist.get_default_backend_for_device(kind) != "gloo"
    return can_send and not _is_crowded()


def _is_crowded() -> bool:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > torch.accelerator.device_count()


def _index(kind: str, group: dist.ProcessGroup | None) -> int:
    for one in (group, dist.group.WORLD) if dist.is_initialized() else ():
        if one is not None and (bound := one.bound_device_id) is not None and bound.type == kind:
            return bound.index
    count = torch.accelerator.device_count()
    if _is_crowded() and (count > 1 or not dist.is_initialized()):
        raise ValueError(
            f"This machine has {os.environ['LOCAL_WORLD_SIZE']} ranks and {count} {kind} devices, "
            'and two ranks cannot share one. Start fewer ranks, or pass device="cpu".'
        )
    # A launcher may show each rank only its own device.
    return dist.get_node_local_rank(torch.accelerator.current_device_index()) % count
