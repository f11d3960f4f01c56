"""The order of a program's messages under the strictest transport, and what it is priced at."""

from itertools import pairwise

import pytest
from support import each
from support.orders import random_schedule

from stagegrad.schedules import Cost, simulate
from stagegrad.schedules.program import Compute, Free, Receive, Send, Wait, lower


def messages(row):
    """Return a rank's messages as (its peer, the value), having checked each value's life."""
    state = {}
    for step in row:
        if isinstance(step, Receive):
            assert state.setdefault(step.value, "posted") == "posted"
        elif isinstance(step, Send):
            assert state[step.value] == "ready"
            state[step.value] = "posted"
        elif isinstance(step, Wait):
            assert state[step.value] == "posted"
            state[step.value] = "ready"
        elif isinstance(step, Free):
            assert state.pop(step.value) == "ready"
        elif isinstance(step, Compute):
            assert step.reads is None or state[step.reads] == "ready"
            state |= {step.writes: "ready"} if step.writes else {}
    assert not state
    return [(step.rank, step.value) for step in row if isinstance(step, Send | Receive)]


@each("late_receives", [False, True])
@each("has_backward", [True, False])
def test_no_deadlock_when_each_message_blocks_both_of_its_ranks(has_backward, late_receives):
    for seed in range(200):
        schedule = random_schedule(seed, 2 + seed % 4, 9, 1 + seed % 5)
        rows = lower(schedule, has_backward=has_backward, late_receives=late_receives).instructions
        for row, actions in zip(rows, schedule.actions, strict=True):
            ran = [f"{s.stage}{s.kind.value}{s.microbatch}" for s in row if isinstance(s, Compute)]
            assert ran == [action for action in actions if has_backward or "F" in action]
        queues = list(map(messages, rows))
        crossings = sum(a != b for a, b in pairwise(schedule.placement))
        assert sum(map(len, queues)) == 2 * crossings * schedule.microbatches * (1 + has_backward)
        while any(queues):
            heads = [(rank, *queue[0]) for rank, queue in enumerate(queues) if queue]
            matched = [rank for rank, peer, value in heads if (peer, rank, value) in heads]
            assert matched, seed
            for rank in matched:
                del queues[rank][0]


def test_a_late_receive_is_never_posted_across_a_pass_that_it_could_follow():
    for seed in range(50):
        for row in lower(random_schedule(seed, 3, 9, 4), late_receives=True).instructions:
            for step, following in pairwise(row):
                if isinstance(step, Receive):
                    assert isinstance(following, Receive | Send) or following == Wait(step.value)


def test_a_schedule_is_lowered_once():
    schedule = random_schedule(0, 2, 4, 2)
    assert lower(schedule) is schedule.program


def test_messages_that_wait_for_a_slow_rank_count_against_it():
    fast, slow = Cost(1, 1, 1, 10, 0, sent=10), Cost(100, 1, 1, 0, 0)
    order = [[f"0{kind}{m}" for kind in "FB" for m in range(5)], []]
    order[1] = [f"1{kind}{m}" for m in range(5) for kind in "FB"]
    # Rank 1 has four inputs waiting, while it copies its first gradient to send it.
    assert simulate([fast, slow], 2, 5, order).memory[1] == 4 * 10 + 2 * 10


def test_an_input_pass_peaks_inside_a_stage():
    shrinks, grows = Cost(1, 1, 1, 100, 0, transient=1), Cost(1, 1, 1, 1, 100)
    layers, cut = [Cost(1, 1, 1, 0, 0), shrinks, grows], [[0], [1, 2]]
    order = [["0F0", "0B0"], ["1F0", "1I0", "1W0"]]
    assert simulate(layers, 2, 1, order, stages=cut).memory[1] == 100 + 100 + 1


def test_messages_queue_on_a_link():
    layers = [Cost(1, 0, 0, 0, 0, sent=10), Cost(0, 0, 0, 0, 0)]
    schedule = simulate(layers, 2, 4, "GPipe", bandwidth=1)
    assert schedule.time == 1 + 4 * 10 + 4 * 10


@each("hop,crossings", [(0, 4), (1, 4), (2, 2)])
def test_each_hop_has_its_own_latency(hop, crossings):
    latency = [float(hop == other) for other in range(3)]
    schedule = simulate([Cost(0, 0, 0, 0, 0)] * 6, 3, 1, "LoopedBFS", latency=latency)
    assert schedule.time == pytest.approx(crossings)
