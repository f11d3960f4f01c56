# cython: boundscheck=False, wraparound=False, cdivision=True
"""Annealing of the order of passes, in sweeps through the step.

A sweep replays the step. Behind its front every pass has its new end; ahead of it every pass has
its tail, the longest path from its start to the end of the step. So the longest path through a
few passes at the front is known exactly, in whichever order they are put, and one sweep can judge
a move at every pass for the price of one replay. A move that shortens that path is taken even off
the critical path, which is what leaves a schedule its slack.

It is for tight memory, where the list scheduler's rules cannot express the best order, and for the
slack. With its steps given to the list scheduler, the benchmark with half the memory is 1.3% slower
(simulated). Of twelve random problems with uneven layers, nine were up to 1.5% slower and three up
to 3.6% faster, which is about as much as a change of seed moves them.

The tails leave out queues on the links, and the moves leave out messages that wait in memory. The
replay counts the first, and an order is kept only once its peaks have been checked.
"""

from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from stagegrad.schedules._search.chain cimport FORWARD, INPUT, WEIGHT, WHOLE, Chain, Choice, Stage
from stagegrad.schedules._search.cutting cimport save
from stagegrad.schedules._search.peaks cimport Peaks
from stagegrad.schedules._search.tools cimport (
    MOST_RANKS,
    Queue,
    Traffic,
    clear,
    clear_traffic,
    draw,
    first_rank,
    first_time,
    never,
    set_time,
    tolerance,
    too_large,
    transmit,
)


cdef enum:
    WIDEST = 12  # the most passes that one move reorders
    CHECKS_APART = 16  # sweeps, unless an order is the best so far
    UNKNOWN = -1
    NONE = 0  # a pass that takes no time, and stands for a missing neighbour


# A whole backward pass is an input pass that does all the work, with an empty weight pass glued on.
cdef struct Pass:
    int64_t arrival  # of its input from another rank, or UNKNOWN
    int64_t tail
    int64_t took
    int64_t change  # in the bytes held
    int64_t needs_free  # of the room, for it to start
    int64_t delay  # until its result reaches `receiver`
    int receiver  # on another rank
    int needs  # the same microbatch's previous pass
    int follows  # the same stage's previous pass of this kind
    short stage
    unsigned char rank
    unsigned char kind  # FORWARD, INPUT or WEIGHT
    bint receives
    bint is_glued


# The longest paths through a few passes.
cdef struct Paths:
    int64_t longest
    int64_t sent  # of those that go on to another rank


cdef class Order:
    """An order of a chain's passes. It keeps the best that it has met. It owns the chain."""

    cdef readonly int64_t time  # of the best order
    cdef vector[int] best  # coded passes
    cdef vector[int] present  # coded passes, as of the last check
    cdef readonly Chain chain
    cdef Peaks peaks
    cdef Traffic traffic
    cdef vector[Stage] stages
    cdef vector[int64_t] room
    cdef int ranks
    cdef int microbatches
    cdef int64_t mean_pass
    cdef int64_t bound
    cdef int64_t latest  # the time of the present order
    cdef uint64_t random
    cdef vector[Pass] passes
    cdef vector[int] rows  # rank after rank, each ended by NONE
    cdef vector[int] trace  # the passes as the last sweep met them

    def __init__(self, Chain chain not None, passes, uint64_t seed):
        self.stages, self.room, self.ranks = chain.stages, chain.room, chain.ranks
        self.mean_pass, self.bound, self.random = chain.mean_pass, chain.bound, seed
        self.microbatches = chain.microbatches
        self.chain, self.peaks = chain, Peaks(chain)
        self.trace.resize(3 * chain.size * chain.microbatches)
        self.rows.resize(self._row(self.ranks))
        self._link()
        self._load(passes)
        self.time = self.latest if self._check() else too_large()
        self.best = self.present

    @property
    def fits(self):
        """Whether any order so far has kept to the memory."""
        return self.time < too_large()

    def best_passes(self):
        """Return the coded passes of the best order, rank after rank."""
        return list(self.best)

    def anneal(self, int sweeps, int heat):
        """Sweep while cooling from `heat`, in thousandths of the mean pass."""
        cdef int sweep
        cdef int64_t hot = self.mean_pass * heat // 1000
        with nogil:
            for sweep in range(sweeps):
                if self.time <= self.bound:
                    break
                self._sweep(1 + hot - hot * (sweep + 1) // sweeps)
                if self.latest < self.time:
                    self._keep()
                elif self.chain.has_working_memory and sweep % CHECKS_APART == CHECKS_APART - 1:
                    self._check()

    def loosen(self, int sweeps):
        """Give the best order slack, by moves that lengthen no path."""
        cdef int _sweep
        self._load(self.best_passes())
        with nogil:
            for _sweep in range(sweeps):
                self._sweep(0)
                if self.latest <= self.time:
                    self._keep()

    def lighten(self):
        """Give up the savings that the best order can do without, if it is no slower for that."""
        cdef vector[Choice] kept = self.chain.choices
        cdef int stage
        with nogil:
            # All at once first, and at any price: noise may make recomputing look faster.
            for stage in range(self.chain.size):
                self.chain.choices[stage].level = 0
            self._settle(kept, never())
            for stage in range(self.chain.size - 1, -1, -1):
                kept = self.chain.choices
                while save(self.chain, stage, -1) and self._settle(kept, self.time):
                    kept = self.chain.choices
        self.stages, self.room, self.bound = self.chain.stages, self.chain.room, self.chain.bound
        self._link()
        self._load(self.best_passes())

    cdef bint _settle(self, vector[Choice]& kept, int64_t allowed) noexcept nogil:
        # Keeps the chain's new choices if the best order then fits in time, or else goes back.
        self.chain.refresh()
        if self.chain.shortfall <= 0:
            if self.peaks.excess(self.best.data(), self.best.size()) == 0:
                if self.peaks.time <= allowed:
                    self.time = self.peaks.time
                    return True
        self.chain.choices = kept
        self.chain.refresh()
        return False

    cdef inline int _row(self, int rank) noexcept nogil:
        return 3 * self.microbatches * self.chain.starts[rank] + rank

    cdef inline int _index(self, int stage, int kind, int batch) noexcept nogil:
        return 1 + 3 * (batch * <int>self.stages.size() + stage) + kind

    cdef void _link(self) except *:
        cdef int size = self.stages.size(), batch, stage, kind, index
        cdef Pass* one
        cdef Pass* needed
        self.passes.resize(1 + 3 * size * self.microbatches)
        for batch in range(self.microbatches):
            for stage in range(size):
                for kind in range(3):
                    index = self._index(stage, kind, batch)
                    one = &self.passes[index]
                    one.stage, one.kind, one.rank = stage, kind, self.stages[stage].rank
                    one.follows = self._index(stage, kind, batch - 1) if batch else NONE
                    if kind == FORWARD:
                        one.needs = self._index(stage - 1, FORWARD, batch) if stage else NONE
                    elif kind == INPUT and stage + 1 < size:
                        one.needs = self._index(stage + 1, INPUT, batch)
                    else:
                        one.needs = index - 1
                one = &self.passes[self._index(stage, FORWARD, batch)]
                one.took = self.stages[stage].took[FORWARD]
                one.change = one.needs_free = self.stages[stage].after_forward
        for index in range(1, <int>self.passes.size()):
            one = &self.passes[index]
            needed = &self.passes[one.needs]
            if one.needs != NONE and needed.rank != one.rank:
                one.receives, one.arrival, needed.receiver = True, UNKNOWN, index
                needed.delay = self.stages[min(one.stage, needed.stage)].delay

    cdef void _load(self, passes) except *:
        cdef vector[int] done = vector[int](3 * self.stages.size())
        cdef vector[int] filled = vector[int](self.ranks)
        cdef int code, stage, kind, part, rank, index
        for code in passes:
            stage, kind = code >> 2, code & 3
            if not 0 <= stage < <int>self.stages.size():
                raise ValueError("a pass of no stage")
            rank = self.stages[stage].rank
            for part in range(INPUT if kind == WHOLE else kind, min(kind, <int>WEIGHT) + 1):
                if done[3 * stage + part] == self.microbatches:
                    raise ValueError("a pass too many")
                index = self._index(stage, part, done[3 * stage + part])
                if part == INPUT:
                    self._set_whole(index, kind == WHOLE)
                done[3 * stage + part] += 1
                self.rows[self._row(rank) + filled[rank]] = index
                filled[rank] += 1
        if min(done) != self.microbatches or not self._sweep(UNKNOWN):
            raise ValueError("a pass is missing, or the order deadlocks")

    cdef inline void _set_whole(self, int index, bint whole) noexcept nogil:
        cdef Pass* input_pass = &self.passes[index]
        cdef Pass* weight_pass = input_pass + 1
        cdef Stage* stage = &self.stages[input_pass.stage]
        weight_pass.is_glued = whole
        weight_pass.took = 0 if whole else stage.took[WEIGHT]
        weight_pass.change = weight_pass.needs_free = 0 if whole else -stage.after_input
        input_pass.took = stage.took[WHOLE if whole else INPUT]
        input_pass.change = -stage.after_forward - weight_pass.change
        input_pass.needs_free = input_pass.change if whole else stage.split_needs

    cdef void _keep(self) noexcept nogil:
        if self._check():
            self.time, self.best = self.latest, self.present

    cdef bint _check(self) noexcept nogil:
        # Returns whether the present order keeps to the memory. Ranks that are over get less room.
        cdef Pass* one
        cdef int index
        self.present.clear()
        for index in self.rows:
            one = &self.passes[index]
            if one.is_glued:
                self.present[self.present.size() - 1] = 4 * one.stage + WHOLE
            elif index != NONE:
                self.present.push_back(4 * one.stage + one.kind)
        if not self.chain.has_working_memory:
            return True
        if self.peaks.excess(self.present.data(), self.present.size()) == 0:
            return True
        for index in range(self.ranks):
            self.room[index] = max(self.room[index] - max(0, self.peaks.over[index]), 0)
        return False

    cdef bint _sweep(self, int64_t heat) noexcept nogil:
        # Moves nothing if the heat is UNKNOWN. Returns whether every pass ran.
        cdef int* front[MOST_RANKS]
        cdef int64_t clock[MOST_RANKS]
        cdef int64_t held[MOST_RANKS]
        cdef Queue queue
        cdef Pass* passes = self.passes.data()
        cdef Pass* one
        cdef Pass* other
        cdef Stage* before
        cdef int64_t arrival
        cdef int rank, step, steps = self.trace.size()
        clear(&queue, self.ranks)
        clear_traffic(&self.traffic, self.ranks, self.chain.links)
        for rank in range(self.ranks):
            front[rank], clock[rank], held[rank] = &self.rows[self._row(rank)], 0, 0
            set_time(&queue, rank, _end(&passes[front[rank][0]], 0))
        passes[NONE].arrival = UNKNOWN
        for step in range(steps):
            if first_time(&queue) == never():
                return False
            # The pass that ends first goes first, so that those behind it have their inputs.
            rank = first_rank(&queue)
            if heat != UNKNOWN and not passes[front[rank][0]].is_glued:
                self._move(front[rank], clock[rank], self.room[rank] - held[rank], heat)
            self.trace[step] = front[rank][0]
            one = &passes[front[rank][0]]
            front[rank] += 1
            clock[rank] = max(clock[rank], one.arrival) + one.took
            held[rank] += one.change
            arrival = clock[rank] + one.delay
            if self.chain.queues and one.receiver != NONE:
                before = &self.stages[one.stage - (one.kind == INPUT)]  # the cut
                arrival = before.latency + transmit(
                    &self.traffic, rank, before.links[one.kind], before.transfer, &clock[rank]
                )
            set_time(&queue, rank, _end(&passes[front[rank][0]], clock[rank]))
            if one.receiver != NONE:
                other = &passes[one.receiver]
                other.arrival = arrival
                if front[other.rank][0] == one.receiver:
                    set_time(&queue, other.rank, _end(other, clock[other.rank]))
        self.latest = 0
        for rank in range(self.ranks):
            self.latest, clock[rank] = max(self.latest, clock[rank]), 0
        for step in range(steps - 1, -1, -1):
            one = &passes[self.trace[step]]
            one.tail = one.took + max(clock[one.rank], one.delay + passes[one.receiver].tail)
            clock[one.rank] = one.tail
            one.arrival = -<int64_t>one.receives
        return True

    cdef inline void _move(
        self, int* row, int64_t clock, int64_t free, int64_t heat
    ) noexcept nogil:
        # Proposes to swap the run of passes at the front with the run behind it.
        cdef Pass* passes = self.passes.data()
        cdef int moved[WIDEST]
        cdef uint64_t bits = draw(&self.random)
        cdef int first, width, i, j
        cdef Paths before, after
        if row[1] == row[0] + 1 and passes[row[0]].kind == INPUT and bits & 0x300 == 0:
            if passes[row[0]].stage:
                self._toggle(row, clock, free, heat)
                return
        first = _run_length(passes, row, 1 + (bits & 3 == 0) + (bits & 15 == 0))
        if first == 0:
            return
        width = _run_length(passes, row + first, 1 + (bits & 48 == 0) + (bits & 240 == 0))
        if width == 0:
            return
        for j in range(width):
            moved[j] = row[first + j]
            for i in range(first):
                if passes[moved[j]].needs == row[i] or passes[moved[j]].follows == row[i]:
                    return
        for i in range(first):
            moved[width + i] = row[i]
        width += first
        if not _fits(passes, moved, width, free):
            return
        before = _paths(passes, row, width, clock, passes[row[width]].tail)
        after = _paths(passes, moved, width, clock, passes[row[width]].tail)
        if self._accepts(before, after, heat):
            for i in range(width):
                row[i] = moved[i]
            _mend_tails(passes, row, width)

    cdef void _toggle(self, int* row, int64_t clock, int64_t free, int64_t heat) noexcept nogil:
        # Proposes to split a whole backward pass, or to join one whose halves are neighbours.
        cdef Pass* passes = self.passes.data()
        cdef bint was_whole = passes[row[1]].is_glued
        cdef int64_t tail = passes[row[2]].tail
        cdef Paths before = _paths(passes, row, 2, clock, tail)
        self._set_whole(row[0], not was_whole)
        if _fits(passes, row, 2, free) and self._accepts(
            before, _paths(passes, row, 2, clock, tail), heat
        ):
            _mend_tails(passes, row, 2)
        else:
            self._set_whole(row[0], was_whole)

    cdef inline bint _accepts(self, Paths before, Paths after, int64_t heat) noexcept nogil:
        if heat == 0 and after.longest == before.longest:
            return after.sent <= before.sent
        return (
            after.longest <= before.longest
            or after.longest <= before.longest + tolerance(&self.random, heat)
        )


cdef inline Paths _paths(
    Pass* passes, int* row, int width, int64_t clock, int64_t tail
) noexcept nogil:
    # For these passes in this order, if the next on their rank has this tail.
    cdef Pass* one
    cdef Paths paths = Paths(0, 0)
    cdef int i
    for i in range(width):
        one = &passes[row[i]]
        clock = max(clock, one.arrival) + one.took
        if one.receiver != NONE:
            paths.sent = max(paths.sent, clock + one.delay + passes[one.receiver].tail)
    paths.longest = max(paths.sent, clock + tail)
    return paths


cdef inline int64_t _end(Pass* one, int64_t clock) noexcept nogil:
    return never() if one.arrival == UNKNOWN else max(clock, one.arrival) + one.took


cdef inline int _run_length(Pass* passes, int* row, int count) noexcept nogil:
    # The entries that `count` passes take up, or 0 if one of them lacks its input.
    cdef int length = 0
    while count:
        if passes[row[length]].arrival == UNKNOWN:
            return 0
        length += 1 + passes[row[length + 1]].is_glued
        count -= 1
    return length


cdef inline bint _fits(Pass* passes, int* row, int width, int64_t free) noexcept nogil:
    cdef int i
    for i in range(width):
        if passes[row[i]].needs_free > free:
            return False
        free -= passes[row[i]].change
    return True


cdef inline void _mend_tails(Pass* passes, int* row, int width) noexcept nogil:
    cdef Pass* one
    cdef int i
    for i in range(width - 1, -1, -1):
        one = &passes[row[i]]
        one.tail = one.took + max(passes[row[i + 1]].tail, one.delay + passes[one.receiver].tail)
