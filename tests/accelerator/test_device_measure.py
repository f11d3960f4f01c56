"""measure on an accelerator: events for time, and the device's allocator for bytes."""

import dataclasses
import re
from unittest import mock

import pytest
import torch
from support.accelerators import backend, on_accelerators, on_simulator
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagegrad._clock import Clock
from stagegrad.schedules import measure

ROWS, WIDTH = 16, 32


class Block(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.checkpointed = checkpointed
        up, down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.inner = nn.Sequential(up, nn.GELU(), down)

    def forward(self, x):
        if self.checkpointed:
            return checkpoint(self.inner, x, use_reentrant=False, preserve_rng_state=False)
        return self.inner(x)


def rows():
    return torch.randn(ROWS, WIDTH, requires_grad=True)


@on_accelerators()
def test_a_model_that_stays_on_the_cpu_holds_as_much_as_it_does_there(device):
    layers = [Block(False), Block(True)]
    there, here = (measure(layers, rows(), device=name, progress=False) for name in (device, "cpu"))
    for got, want in zip(there, here, strict=True):
        assert got.held_after_forward == want.held_after_forward
        assert got.held_after_input == want.held_after_input
        assert all(value > 0 for value in dataclasses.astuple(got)[:8])
    assert all(p.is_cpu and p.grad is None for layer in layers for p in layer.parameters())


@on_accelerators()
def test_the_devices_random_state_is_kept(device):
    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout()).to(device)
    state = backend().get_rng_state()
    measure([layer], rows(), progress=False)
    assert torch.equal(backend().get_rng_state(), state)


@on_simulator()
def test_each_pass_gets_the_time_of_its_own_kernels(device):
    """A kernel takes a millisecond. Beside its matmul, W adds up `.grad`."""
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    with backend().stream(backend().Stream("sim:1")):
        (plain,), (fused,) = (
            measure([layer], rows(), device="sim:1", fuse=fuse, progress=False)
            for fuse in (False, True)
        )
    assert (plain.forward, plain.input_pass, plain.weight_pass) == pytest.approx([1e-3, 1e-3, 2e-3])
    assert fused.weight_pass == pytest.approx(1e-3)


@on_simulator()
def test_the_device_is_kept_busy_while_each_timed_run_is_queued(device):
    log, layer = [], nn.Linear(WIDTH, WIDTH)
    mark = Clock.mark
    with (
        mock.patch.object(backend(), "_sleep", lambda cycles: log.append("D" * (cycles > 0))),
        mock.patch.object(Clock, "mark", lambda clock: log.append("m") or mark(clock)),
    ):
        measure([layer], rows(), device=device, progress=False)
    assert re.fullmatch("(Dm{5,6}){8,}", "".join(log))


@on_simulator()
def test_an_allocator_that_reports_nothing_is_refused(device):
    for effect in (lambda *_: 0, RuntimeError("no statistics")):
        with (
            mock.patch.object(torch.accelerator, "memory_allocated", side_effect=effect),
            pytest.raises(RuntimeError, match="does not report its bytes"),
        ):
            measure([nn.Tanh()], rows(), device=device, progress=False)
