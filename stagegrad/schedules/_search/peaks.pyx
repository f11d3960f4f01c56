# cython: boundscheck=False, wraparound=False, cdivision=True
"""The peaks of an order with its messages, fast enough for the search to check what it keeps.

They are exactly those that lowering and pricing the order give, ties included.
"""

from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from stagegrad.schedules._search.chain cimport FORWARD, INPUT, WEIGHT, WHOLE, Chain, Stage
from stagegrad.schedules._search.tools cimport (
    SENDS_KEPT,
    clear,
    clear_traffic,
    first_rank,
    first_time,
    never,
    set_time,
    too_large,
    transmit,
)


cdef class Peaks:
    """Replays orders of a chain's present cut."""

    def __init__(self, Chain chain not None):
        self.chain = chain
        self.rows.resize(3 * chain.size * chain.microbatches)
        self.arrivals.resize(2 * chain.size * chain.microbatches)

    def time_of(self, vector[int] passes):
        """Return the time of an order of coded passes, or less if it deadlocks."""
        cdef vector[int] done = vector[int](3 * self.chain.size)
        cdef int code, part
        for code in passes:
            if not 0 <= code < 4 * self.chain.size:
                raise ValueError("a pass of no stage")
            part = 3 * (code >> 2) + (INPUT if code & 3 == WHOLE else code & 3)
            done[part] += 1
            if done[part] > self.chain.microbatches:
                raise ValueError("a pass too many")
        with nogil:
            self.excess(passes.data(), passes.size())
        return self.time

    cdef int64_t excess(self, int* passes, int count) noexcept nogil:
        # Returns the bytes by which the ranks are over, in all. Each rank's passes come in order.
        cdef int64_t total = 0
        cdef int rank, i
        cdef Rank* state
        self.time = 0
        self.sent.assign(2 * self.chain.size, 0)
        self.used.assign(2 * self.chain.size, 0)
        clear(&self.queue, self.chain.ranks)
        clear_traffic(&self.traffic, self.chain.ranks, self.chain.links)
        for rank in range(self.chain.ranks):
            state = &self.ranks[rank]
            state.next = &self.rows[3 * self.chain.microbatches * self.chain.starts[rank]]
            state.stop, state.clock, state.held, state.peak = state.next, 0, 0, 0
            for i in range(SENDS_KEPT + 1):
                state.sends[i] = 0
        for i in range(count):
            state = &self.ranks[self.chain.stages[passes[i] >> 2].rank]
            state.stop[0] = passes[i]
            state.stop += 1
        for rank in range(self.chain.ranks):
            self._offer(rank)
        while first_time(&self.queue) != never():
            self._run(first_rank(&self.queue), first_time(&self.queue))
        for rank in range(self.chain.ranks):
            self.over[rank] = self.ranks[rank].peak - self.chain.ceiling[rank]
            total = min(total + max(0, self.over[rank]), too_large())
        return total

    cdef void _offer(self, int rank) noexcept nogil:
        # Queues the rank by the end of its next pass, if that one's input has been sent.
        cdef Rank* state = &self.ranks[rank]
        cdef int64_t start = state.clock
        cdef int index, kind, inbox
        cdef bint receives
        cdef Stage* stage
        if state.next == state.stop:
            set_time(&self.queue, rank, never())
            return
        index, kind = state.next[0] >> 2, state.next[0] & 3
        stage, inbox = &self.chain.stages[index], 2 * index + (kind != FORWARD)
        if kind == FORWARD:
            receives = index > 0 and (stage - 1).sends
        else:
            receives = kind != WEIGHT and stage.sends
        if receives:
            if self.used[inbox] == self.sent[inbox]:
                set_time(&self.queue, rank, never())
                return
            start = max(start, self.arrivals[inbox * self.chain.microbatches + self.used[inbox]])
        set_time(&self.queue, rank, start + stage.took[kind])

    cdef void _run(self, int rank, int64_t end) noexcept nogil:
        cdef Rank* state = &self.ranks[rank]
        cdef int index = state.next[0] >> 2, kind = state.next[0] & 3
        cdef Stage* stage = &self.chain.stages[index]
        cdef int64_t given = (stage - 1).output if index else 0
        cdef bint receives = index > 0 and (stage - 1).sends
        state.next += 1
        state.clock, self.time = end, max(self.time, end)
        state.held -= state.sends[0]
        state.sends[0] = 0
        state.peak = max(state.peak, state.held + stage.rise[kind])
        if kind == FORWARD:
            self.used[2 * index + FORWARD] += 1
            state.held += stage.after_forward - given * receives
            if stage.sends:
                self._send(rank, index, FORWARD)
        elif kind == WEIGHT:
            state.held -= stage.after_input
        else:
            self.used[2 * index + INPUT] += 1
            state.held += stage.after_input * (kind == INPUT) - stage.after_forward
            state.held += given - stage.output
            if receives:
                self._send(rank, index - 1, INPUT)
        if not self.chain.has_working_memory:  # no pass has a rise
            state.peak = max(state.peak, state.held)
        self._offer(rank)

    cdef void _send(self, int rank, int cut, int direction) noexcept nogil:
        cdef Stage* before = &self.chain.stages[cut]
        cdef int index = cut + (direction == FORWARD), inbox = 2 * index + direction, i
        cdef int other = self.chain.stages[index].rank
        cdef Rank* sender = &self.ranks[rank]
        cdef Rank* receiver = &self.ranks[other]
        sender.peak = max(sender.peak, sender.held + before.output)
        if direction == FORWARD:  # a gradient's copy takes its place
            sender.held += before.output
        for i in range(SENDS_KEPT):
            sender.sends[i] = sender.sends[i + 1]
        sender.sends[SENDS_KEPT] = before.output
        receiver.held += before.output
        receiver.peak = max(receiver.peak, receiver.held)
        self.arrivals[inbox * self.chain.microbatches + self.sent[inbox]] = (
            transmit(&self.traffic, rank, before.links[direction], before.transfer, &sender.clock)
            + before.latency
        )
        self.sent[inbox] += 1
        self._offer(other)
