"""A simulated accelerator, "sim", that reports what would go wrong on a real one.

torch takes its accelerator paths on it: device threads, streams, events and a caching allocator's
rules. Values come from the CPU's kernels. Once loaded it is the process's accelerator for good, so
only the processes of `support.accelerators` load it.

Kernels run at once. Each stream carries a vector clock, which tells what must be over before its
next kernel starts, so a missing wait is reported every time. It has no sparse tensors. It reports:

- race: two kernels that nothing orders touch the same bytes, and one writes. A new block counts as
  written by its last owner.
- early free: a block is freed before its own stream, or one recorded on it, has waited for every
  use, as in CUDACachingAllocator.cpp.
- capture: work escapes a graph, a stream is left unjoined, or a wait crosses the graph's edge.
- deadlock, message: sends and receives cannot pair up in the order in which they were posted, or
  differ in size, as in ProcessGroupNCCL.cpp.
"""

import contextlib
import functools
import importlib
import os

import torch
import torch.distributed as dist
from torch._functorch._aot_autograd import utils as aot_utils

from support.simulator import build, messages

DEVICE = "sim"
BACKEND = "simulated"
REPLAYS_RANDOMNESS = hasattr(aot_utils, "register_graphsafe_rng_device_type")

_ops = torch.ops.simulator


def load():
    """Call before the process's first backward pass, which counts the devices."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.ops.load_library(build.library())
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, importlib.import_module("support.simulator.module"))
    torch.accelerator.current_stream()  # initializes the device
    dist.Backend.register_backend(BACKEND, _new_backend, devices=[DEVICE])
    if dist.is_initialized():
        _ops.add_backend(dist.group.WORLD.boxed())
    if REPLAYS_RANDOMNESS:
        aot_utils.register_graphsafe_rng_device_type(DEVICE)
    if torch.__version__.startswith("2.12."):  # its schedules take every accelerator for CUDA
        torch.random.fork_rng = functools.partial(torch.random.fork_rng, device_type=DEVICE)


def _new_backend(store, rank, size, timeout):
    # A group is the one way to hand a backend to C++ and back without bindings of our own.
    courier = dist.ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    courier._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    _ops.add_backend(courier.boxed())
    return courier._get_backend(torch.device(DEVICE))


def take_faults():
    """Return what has gone wrong on this process's devices since the last call."""
    return _ops.take_faults()


def host_waits():
    """Return how often this process has waited for a device."""
    return _ops.host_waits()


def take_message_faults(group):
    """Return what has gone wrong between a group's ranks. Every rank of the world must call it."""
    logs = [None] * dist.get_world_size()
    dist.all_gather_object(logs, _ops.take_messages(group.boxed()))
    return messages.faults_in([logs[rank] for rank in dist.get_process_group_ranks(group)])


@contextlib.contextmanager
def ignoring(kind, victim=-1):
    """Ignore the call of "wait" or "record_stream" that has this number, and count them all."""
    calls = []
    _ops.sabotage(kind, victim)
    try:
        yield calls
    finally:
        calls += range(_ops.sabotage(kind, -1))
