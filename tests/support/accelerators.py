"""Runs a test's body on the simulated accelerator, and on CUDA where there is one.

Each has processes of its own, which tests share: the simulated device cannot be unloaded, and a
capture that fails spoils a CUDA context. On the simulated device a test also fails if anything
raced or was freed early.
"""

import contextlib
import functools
import gc
import importlib
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

from support import ranks, simulator

SIMULATED = simulator.DEVICE
_SIMULATOR = pytest.param(SIMULATED, marks=pytest.mark.simulated)

# ---- Processes


@functools.cache
def _processes(device, count):
    # CUDA does not survive a fork.
    return ranks.Ranks(count, "forkserver" if device == SIMULATED else "spawn")


@functools.cache
def _open(device):
    pipelining.schedules._batch_p2p = ranks.GLOO_TRANSPORT  # both devices send raw memory anyway
    if device == SIMULATED:
        simulator.load()
        torch.accelerator.set_device_index(dist.get_rank())
    else:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a rank may start no processes
        torch.cuda.set_device(dist.get_rank())
        torch.backends.cudnn.allow_tf32 = False


def assert_no_faults():
    """Every rank must call this, and does at the end of each test on the simulated device."""
    gc.collect(1)  # frees are checked too
    faults = simulator.take_faults()
    for group in _groups:
        faults += simulator.take_message_faults(group)
    assert not faults, "\n".join(faults)


def _run_checked(device, module, name, arguments):
    _open(device)
    torch.manual_seed(0)
    getattr(importlib.import_module(module), name).__wrapped__(device=device, **arguments)
    if device == SIMULATED:
        assert_no_faults()
    synchronize()


def _on(devices, count):
    def decorate(body):
        @pytest.mark.multiprocess
        @pytest.mark.parametrize("device", devices)
        @functools.wraps(body)
        def test(device, **arguments):
            if device == SIMULATED:
                simulator.build.library()
            call = {"module": body.__module__, "name": body.__name__, "arguments": arguments}
            _processes(device, count).run(_run_checked, {"device": device, **call})

        return test

    return decorate


def _cuda(gpus):
    lacking = pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")
    return pytest.param("cuda", marks=lacking)


def on_accelerators(*, ranks=1, gpus=1):
    """Make a test run on each kind of `device`. Its other parameters must be picklable."""
    return _on([_SIMULATOR, _cuda(max(ranks, gpus))], ranks)


def on_simulator(*, ranks=1):
    """Make a test run on the simulated device alone."""
    return _on([_SIMULATOR], ranks)


def on_cuda():
    """Make a test run on CUDA alone."""
    return _on([_cuda(1)], 1)


# ---- What a body may call


def backend():
    """Return `torch.cuda`, or its simulated counterpart."""
    return getattr(torch, torch.accelerator.current_accelerator().type)


def synchronize(devices=None):
    """Wait for the devices of these numbers, or else for the current one."""
    for index in devices or [None]:
        backend().synchronize(index)


def count_waits(work):
    """Return how often the host waits for the device during `work()`."""
    if backend() is not torch.cuda:
        before = simulator.host_waits()
        work()
        return simulator.host_waits() - before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(one.message) for one in caught)


def stall():
    """Keep the current stream busy for some tens of milliseconds.

    On a real device a missing wait shows only if the awaited stream is behind.
    """
    backend()._sleep(50_000_000)


@contextlib.contextmanager
def forked_to(stream):
    """Work on another stream, after what came before and before what comes next."""
    caller = backend().current_stream()
    stream.wait_stream(caller)
    with backend().stream(stream):
        yield
    caller.wait_stream(stream)


def used_here(tensor):
    """Tell the allocator that the current stream uses a tensor of another, as torch requires."""
    if tensor is not None and not tensor.is_cpu:
        tensor.record_stream(backend().current_stream(tensor.device))
    return tensor


_groups = []


@functools.cache
def device_grid(device, depth):
    """Return this rank's pipeline group and its replicas' mesh, laid out as `ranks.grid` is."""
    layout = ranks.grid(depth).mesh
    name = simulator.BACKEND if device == SIMULATED else "nccl"
    pipeline, replicas = (
        dist.new_subgroups_by_enumeration(members.tolist(), backend=name)[0]
        for members in (layout.t(), layout)
    )
    _groups.extend([pipeline, replicas])
    return pipeline, DeviceMesh.from_group(replicas, device, mesh_dim_names=("dp",))
