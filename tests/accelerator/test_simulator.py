"""The simulated device reports what is wrong, and only that."""

import pytest
import torch
import torch.distributed as dist
from support import each, leaf, leaves, simulator
from support.accelerators import (
    assert_no_faults,
    backend,
    device_grid,
    forked_to,
    on_simulator,
    synchronize,
    used_here,
)
from support.simulator.messages import faults_in
from two_streams import read, side_stream, two_layers

from stagegrad import split_backward


def kinds_of(faults):
    return {fault.partition(":")[0] for fault in faults}


def assert_found(*kinds):
    faults = simulator.take_faults()
    assert kinds_of(faults) == set(kinds), faults


def weight_pass(device):
    """It waits twice: the side stream for the caller's, and then the other way round."""
    x, w1, w2 = leaves(3, device=device)
    _, rest = split_backward(two_layers(x, w1, w2, side_stream(device)), x)
    w1.grad = torch.zeros_like(w1)
    return lambda: (rest.finish(), read(w1.grad))


def input_pass(device):
    """A gradient goes from the side stream to the caller's, and is freed there."""
    x = leaf(device=device)
    hidden = x * 2
    with forked_to(side_stream(device)):
        output = used_here(hidden) * 3
    return lambda: split_backward(output, x)


def faults_for_each_dropped(kind, scene, device):
    def run(victim):
        work = scene(device)
        with simulator.ignoring(kind, victim) as calls:
            work()
        synchronize()
        return calls, kinds_of(simulator.take_faults())

    calls, faults = run(-1)
    assert not faults
    return [run(victim)[1] for victim in calls]


@on_simulator()
def test_a_stage_that_drops_its_fork_or_its_join_races(device):
    fork, join = faults_for_each_dropped("wait", weight_pass, device)
    assert "race" in fork and "race" in join


@each(("kind", "fault"), [("wait", "race"), ("record_stream", "early free")])
@on_simulator()
def test_a_gradient_that_changes_streams_without_a_call_is_caught(device, kind, fault):
    assert any(fault in found for found in faults_for_each_dropped(kind, input_pass, device))


@on_simulator()
def test_a_fault_fails_the_test_that_it_happens_in(device):
    with backend().stream(backend().Stream()):
        written = torch.ones(2, device=device)
    written + 1
    with pytest.raises(AssertionError, match="race: aten::add reads on stream 0"):
        assert_no_faults()
    synchronize()


@each("order", ["none", "wait", "event", "host", "item"])
@on_simulator()
def test_each_way_to_order_two_streams(device, order):
    tensor, side = torch.ones(2, device=device), backend().Stream()
    if order == "wait":
        side.wait_stream(backend().current_stream())
    elif order == "event":
        side.wait_event(backend().current_stream().record_event())
    elif order == "host":
        synchronize()
    elif order == "item":
        tensor[0].item()
    with backend().stream(side):
        tensor.mul_(2)
    assert_found(*["race"] * (order == "none"))
    synchronize()


@on_simulator()
def test_reads_and_separate_parts_do_not_race(device):
    tensor, side = torch.ones(4, device=device), backend().Stream()
    side.wait_stream(backend().current_stream())
    tensor[:1].mul_(2), tensor[2:].sum()
    with backend().stream(side):
        tensor[1:2].mul_(2), tensor[2:].sum()
    synchronize()
    assert_found()


@each("care", ["none", "record_stream", "wait"])
@on_simulator()
def test_a_block_that_another_stream_reads_is_freed_early(device, care):
    tensor, side = torch.ones(2, device=device), backend().Stream()
    side.wait_stream(backend().current_stream())
    with backend().stream(side):
        tensor.sum()
    if care == "record_stream":
        tensor.record_stream(side)
    elif care == "wait":
        backend().current_stream().wait_stream(side)
    del tensor
    assert_found(*["early free"] * (care == "none"))


@on_simulator()
def test_a_new_block_may_still_be_in_use_by_its_last_owner(device):
    torch.ones(2, device=device)
    fresh = torch.empty(2, device=device)
    with backend().stream(backend().Stream()):
        fresh.zero_()
    assert_found("race")
    synchronize()


@each("mistake", ["outside", "unjoined", "host", "old event"])
@on_simulator()
def test_what_spoils_a_capture(device, mistake):
    tensor, graph = torch.ones(2, device=device), backend().CUDAGraph()
    origin, side = backend().Stream(), backend().Stream()
    synchronize()
    with backend().stream(origin):
        graph.capture_begin()
        if mistake == "unjoined":
            side.wait_stream(origin)
        if mistake == "old event":
            origin.wait_stream(side)
        with backend().stream(side if mistake in ("outside", "unjoined") else origin):
            tensor.cpu() if mistake == "host" else tensor.mul_(2)
        graph.capture_end()
    assert_found("capture")
    synchronize()
    assert tensor.tolist() == [1, 1]  # nothing has run yet


@each("waits", [False, True])
@on_simulator(ranks=2)
def test_collectives_and_messages_run_on_streams_of_their_own(device, waits):
    group, rank = device_grid(device, 2)[0], dist.get_rank()
    tensor = torch.full([2], rank + 1.0, device=device)
    for post in (
        lambda: dist.all_reduce(tensor, group=group, async_op=True),
        lambda: (dist.irecv if rank else dist.isend)(tensor, 1 - rank, group),
    ):
        work = post()
        if waits:
            work.wait()
        tensor.mul_(2)
        assert_found(*["race"] * (not waits))
        work.wait()
    assert not waits or tensor.tolist() == [12, 12]


@on_simulator(ranks=2)
def test_messages_match_by_order_and_carry_raw_memory(device):
    group, matrix = device_grid(device, 2)[0], torch.arange(4.0, device=device).view(2, 2)
    if dist.get_rank() == 0:
        for tag, tensor in (1, matrix.t()), (0, matrix * 2):
            dist.isend(tensor, 1, group, tag)  # the second is freed while it is being sent
    else:
        first, second = torch.empty_like(matrix), torch.empty_like(matrix)
        dist.recv(first, 0, group, tag=0)
        dist.recv(second, 0, group, tag=1)
        assert first.equal(matrix) and second.equal(matrix * 2)


@on_simulator(ranks=2)
def test_ranks_that_both_send_first_deadlock_unless_they_batch(device):
    group, peer = device_grid(device, 2)[0], 1 - dist.get_rank()
    sent, received = torch.ones(2, device=device), torch.ones(2, device=device)
    ops = [dist.P2POp(dist.isend, sent, peer, group), dist.P2POp(dist.irecv, received, peer, group)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert not simulator.take_message_faults(group)
    for work in [op.op(op.tensor, peer, group) for op in ops]:
        work.wait()
    assert kinds_of(simulator.take_message_faults(group)) == {"deadlock"}


@on_simulator(ranks=2)
def test_a_shared_device_and_the_dtypes_that_nccl_lacks_are_refused(device):
    group = dist.new_group(backend=simulator.BACKEND)
    with pytest.raises(RuntimeError, match="two ranks are on one device"):
        dist.all_reduce(torch.ones(1, device=f"{device}:0"), group=group)
    group = dist.new_group(backend=simulator.BACKEND)
    with pytest.raises(TypeError, match="NCCL has no Short"):
        dist.all_reduce(torch.ones(1, dtype=torch.int16, device=device), group=group)


def test_a_message_must_fill_its_buffer():
    assert not faults_in([[1, 1, True, 8], [1, 0, False, 8]])
    assert kinds_of(faults_in([[1, 1, True, 8], [1, 0, False, 16]])) == {"message"}
