# cython: boundscheck=False, wraparound=False, cdivision=True
"""A list scheduler, and the search over its rules and over the cut.

Each free rank picks its next pass by a few rules. When memory is short, it pays to let microbatches
in at a steady pace, or in waves, so that none waits while it holds memory. But the runtime holds
nothing back. So passes are picked by a planned clock that has the pace, and judged by one without.

Messages that wait for their pass take memory too, and how many do is known only afterwards. So an
order that is to be kept has its peaks checked, and a rank that is over keeps more room in reserve.
"""

from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libcpp.vector cimport vector

from stagegrad.schedules._search.chain cimport FORWARD, INPUT, WEIGHT, WHOLE, Chain, Choice, Stage
from stagegrad.schedules._search.cutting cimport change
from stagegrad.schedules._search.peaks cimport Peaks
from stagegrad.schedules._search.tools cimport (
    MOST_RANKS,
    Queue,
    Traffic,
    below,
    clear,
    clear_traffic,
    first_rank,
    first_time,
    never,
    set_time,
    time_of,
    tolerance,
    too_large,
    transmit,
)


cdef enum:
    ONE = 256  # the rules are fractions, with this denominator
    FIRST_TRIES = 16  # runs in which to find reserves that keep to the memory
    LATER_TRIES = 2


# The rules for all stages. Each stage's own adjustments follow them in the same vector.
cdef enum:
    RUSH  # how much closer than in a steady flow the microbatches follow each other
    DEPTH  # how much younger a microbatch may be and still go first, by being less far along
    CAP_SLOPE  # a stage's microbatches in flight, to those that would just keep it busy
    CAP_BASE  # further microbatches in flight on every stage
    INPUT_BIAS  # how many microbatches an input pass yields to a forward pass
    FIRST_BIAS  # the same again for the first stage, whose backward pass nobody waits for
    HASTE  # the priority that a pass loses by being one mean pass away
    GAP  # the share of a weight pass that must fit into a gap
    SPLIT  # the share of the microbatches, from the last, whose backward pass is split
    PACE  # the time from one microbatch to the next, to the least that the bound allows
    WAVE  # the microbatches in a wave, to those that every rank has room for
    BUNCH  # how far a wave's microbatches are drawn together
    SHARED_RULES

# How microbatches are let in. The value is the number of shared rules that are tuned.
cpdef enum Style:
    EAGER = PACE
    PACED = WAVE
    WAVES = SHARED_RULES

cdef enum:
    OWN_CAP
    OWN_FORWARD_BIAS
    OWN_INPUT_BIAS
    OWN_SPLIT
    OWN_RULES

# For each shared rule: its lowest value, its first and its highest.
cdef int[SHARED_RULES][3] RANGES = [
    [0, 5 * ONE // 8, ONE],
    [0, ONE, 3 * ONE],
    [ONE // 4, 2 * ONE, 3 * ONE],
    [-ONE, 2 * ONE, 3 * ONE],
    [-4 * ONE, 0, 4 * ONE],
    [-ONE, 0, 8 * ONE],
    [ONE, 16 * ONE, 32 * ONE],
    [0, ONE // 4, 5 * ONE // 4],
    [0, ONE, ONE],
    [ONE // 2, ONE, 7 * ONE // 4],
    [ONE // 2, ONE, 3 * ONE // 2],
    [ONE // 4, ONE, ONE],
]


cdef struct Moment:
    int64_t planned
    int64_t actual


# One stage during a run.
cdef struct Progress:
    int done[3]  # passes so far, by kind
    int cap
    int most_in_flight
    int first_split
    int64_t priority[2]  # of microbatch 0's forward and input passes; lower goes first
    Moment* arrivals[2]  # by microbatch, of their inputs


cdef class Greedy:
    """Tunes the rules by which each free rank picks its next pass. It changes the chain's cut."""

    cdef readonly Chain chain
    cdef readonly int64_t time  # of the best order so far
    cdef readonly int64_t steps  # the work done so far, by which the search is bounded
    cdef int64_t score
    cdef int style
    cdef vector[int] rules
    cdef vector[int64_t] reserves  # per rank, for messages that wait
    cdef int64_t tries[2]  # of other rules, and of other cuts
    cdef int64_t gains[2]
    cdef uint64_t random
    cdef Peaks peaks

    cdef vector[Progress] progress
    cdef vector[Moment] arrivals
    cdef vector[int64_t] ages  # each microbatch's part of a priority
    cdef vector[int] trace
    cdef int traced
    cdef int64_t haste
    cdef int64_t finish
    cdef int64_t at_least  # what the step will take, by the work that one rank has left
    cdef Moment clock[MOST_RANKS]
    cdef int64_t work_left[MOST_RANKS]
    cdef int64_t held[MOST_RANKS]
    cdef int64_t most_held[MOST_RANKS]
    cdef int64_t room[MOST_RANKS]  # less the reserve
    cdef Traffic planned_traffic
    cdef Traffic actual_traffic
    cdef Queue queue

    def __init__(self, Chain chain not None, Style style, uint64_t seed):
        if chain.shortfall > 0:
            raise ValueError("not even one microbatch fits")
        self.chain, self.style, self.random = chain, style, seed
        self.ages.resize(chain.microbatches)
        self.progress.resize(chain.size)
        self.arrivals.resize(2 * chain.size * chain.microbatches)
        self.trace.resize(3 * chain.size * chain.microbatches)
        self.rules = [RANGES[rule][1] for rule in range(SHARED_RULES)]
        self.rules.resize(SHARED_RULES + OWN_RULES * chain.size)
        if style == PACED:
            self.rules[RUSH] = 0
        self.reserves.resize(chain.ranks)
        self.peaks = Peaks(chain)
        self.score = self._evaluate(never(), FIRST_TRIES)
        self.time = self.finish

    def passes(self):
        """Return the coded passes of the best order, as they start."""
        self._run(never())
        return [self.trace[i] for i in range(self.traced)]

    def learn(self, Greedy other not None):
        """Take over another's rules, if they do better here. Its stages' own need the same cut."""
        cdef vector[int] own = self.rules
        cdef vector[int64_t] own_reserves = self.reserves
        cdef int64_t tried
        self.rules = other.rules
        if other.chain.cut != self.chain.cut:
            self.rules.resize(SHARED_RULES)
        self.rules.resize(own.size())
        with nogil:
            tried = self._evaluate(self.score, LATER_TRIES)
        if tried < self.score:
            self.score, self.time = tried, self.finish
        else:
            self.rules, self.reserves = own, own_reserves

    def improve(self, int64_t steps, bint afresh):
        """Try changes for `steps`. With `afresh`, the first half draw shared rules anew."""
        cdef vector[int] kept = self.rules, best = self.rules
        cdef vector[Choice] kept_cut = self.chain.choices, best_cut = self.chain.choices
        cdef vector[int64_t] kept_reserves = self.reserves, best_reserves = self.reserves
        cdef int64_t score = self.score, tried, allowed, heat = self.chain.mean_pass // 4
        cdef int64_t stop = self.steps + steps, left
        cdef int rule
        cdef bint recut
        with nogil:
            while self.steps < stop:
                recut, left = False, (stop - self.steps) * ONE // steps
                if afresh and 2 * left > ONE:
                    for rule in range(self.style):
                        if below(&self.random, 2):
                            self._redraw(rule)
                    self.reserves.assign(self.chain.ranks, 0)
                elif below(&self.random, ONE) < self._share_of_cuts() and self._recut(score):
                    recut = True
                else:
                    self._change()
                    while below(&self.random, 3) == 0:
                        self._change()
                if self.chain.has_working_memory and below(&self.random, 4) == 0:
                    self._lower_reserves()
                allowed = score + tolerance(&self.random, heat * left // ONE)
                tried = self._evaluate(allowed, LATER_TRIES)
                self.tries[recut] += 1
                self.gains[recut] += tried < score
                if tried > allowed:
                    self.rules, self.reserves = kept, kept_reserves
                    if recut:
                        self.chain.choices = kept_cut
                        self.chain.refresh()
                    continue
                score, kept, kept_cut = tried, self.rules, self.chain.choices
                kept_reserves = self.reserves
                if score < self.score:
                    self.score, self.time = score, self.finish
                    best, best_cut, best_reserves = kept, kept_cut, kept_reserves
            self.rules, self.chain.choices, self.reserves = best, best_cut, best_reserves
            self.chain.refresh()

    cdef int _share_of_cuts(self) noexcept nogil:
        # Fine layers offer many cuts, which are a waste of steps where the first was the best.
        cdef int64_t rules = ONE * ONE * (self.gains[0] + 1) // (self.tries[0] + 8) + 1
        cdef int64_t cuts = ONE * ONE * (self.gains[1] + 1) // (self.tries[1] + 8)
        return max(ONE // 16, min(ONE * cuts // (cuts + rules), 3 * ONE // 4))

    cdef int64_t _evaluate(self, int64_t allowed, int tries) noexcept nogil:
        # As `_run`, but an order that exceeds the memory scores worse than any that does not.
        cdef int64_t score, excess
        while True:
            score = self._run(allowed)
            if score > allowed or not self.chain.has_working_memory:
                return score
            self.steps += 2 * self.traced
            excess = self.peaks.excess(self.trace.data(), self.traced)
            if excess == 0:
                return score
            tries -= 1
            if tries == 0:
                self.finish = too_large()
                return too_large() + excess
            self._raise_reserves()

    cdef void _raise_reserves(self) noexcept nogil:
        cdef Progress* first = &self.progress[0]
        cdef int* own = self.rules.data() + SHARED_RULES
        cdef bint is_flooded = False
        cdef int rank
        for rank in range(self.chain.ranks):
            if self.peaks.over[rank] > 0:
                self.reserves[rank] = (
                    self.chain.room[rank] - self.most_held[rank] + self.peaks.over[rank]
                )
                is_flooded |= self.room[rank] == self.chain.needed[rank]
        if is_flooded:  # a rank can hold no less, so fewer microbatches must be let in
            own[OWN_CAP] -= ONE * (first.cap - max(1, 3 * first.most_in_flight // 4))

    cdef void _lower_reserves(self) noexcept nogil:
        cdef int rank, chosen = below(&self.random, self.chain.ranks + 1)
        for rank in range(self.chain.ranks):
            if chosen == rank or chosen == self.chain.ranks:
                self.reserves[rank] = self.reserves[rank] // 4 * below(&self.random, 4)

    cdef bint _recut(self, int64_t score) noexcept nogil:
        # Looks for a nearby cut that its bound does not rule out.
        cdef vector[Choice] before = self.chain.choices
        cdef int _attempt
        for _attempt in range(8):
            if not change(self.chain, &self.random):
                continue
            if below(&self.random, 2):
                change(self.chain, &self.random)
            self.chain.refresh()
            self.steps += 2 * self.chain.size + self.chain.layers.size() // 8
            if self.chain.bound < min(score, self.time):
                return True
            self.chain.choices = before
        self.chain.refresh()
        return False

    cdef void _redraw(self, int rule) noexcept nogil:
        cdef int lowest = RANGES[rule][0], highest = RANGES[rule][2]
        self.rules[rule] = lowest + below(&self.random, highest - lowest + 1)
        if rule == SPLIT and below(&self.random, 2):
            self.rules[rule] = ONE
        if rule == RUSH and below(&self.random, 4) == 0:
            self.rules[rule] = 0

    cdef void _change(self) noexcept nogil:
        cdef int rule, step, first, last, stage
        cdef int sign = 2 * below(&self.random, 2) - 1
        if below(&self.random, 5) < 2:
            rule = below(&self.random, self.style)
            step = (RANGES[rule][2] - RANGES[rule][0]) >> (1 + below(&self.random, 5))
            step = sign * (1 + below(&self.random, step))
            self.rules[rule] = max(RANGES[rule][0], min(RANGES[rule][2], self.rules[rule] + step))
            return
        rule = below(&self.random, OWN_RULES)
        step = sign * (ONE // 4 + below(&self.random, ONE if rule == OWN_CAP else 2 * ONE))
        first = last = below(&self.random, self.chain.size)
        if below(&self.random, 2):
            last = below(&self.random, self.chain.size)
        for stage in range(min(first, last), max(first, last) + 1):
            self.rules[SHARED_RULES + OWN_RULES * stage + rule] += step

    cdef void _reset(self) noexcept nogil:
        cdef int index, count = self.chain.microbatches
        cdef int64_t period = self.chain.busiest, life
        cdef int* rules = self.rules.data()
        cdef int* own
        cdef Stage* stage
        cdef Progress* progress
        # At the most, one follows another by a single pass, as in a step of few microbatches.
        cdef int64_t passes = 3 * self.chain.size // self.chain.ranks
        period = 1 + period * ONE // (ONE + rules[RUSH] * rules[RUSH] * (passes - 1) // ONE)
        for index in range(self.chain.size):
            stage, progress = &self.chain.stages[index], &self.progress[index]
            own = rules + SHARED_RULES + OWN_RULES * index
            life = stage.input_start + stage.took[INPUT] - stage.forward_start
            life = min(life * ONE // period, count * ONE) * rules[CAP_SLOPE] // ONE
            progress.done[FORWARD] = progress.done[INPUT] = progress.done[WEIGHT] = 0
            progress.most_in_flight = 0
            progress.cap = max(1, (life + rules[CAP_BASE] + own[OWN_CAP]) // ONE)
            progress.first_split = count - (count * rules[SPLIT] + 2 * own[OWN_SPLIT]) // ONE
            progress.priority[FORWARD] = (
                stage.forward_start * rules[DEPTH] // period + own[OWN_FORWARD_BIAS]
            )
            progress.priority[INPUT] = (
                stage.input_start * rules[DEPTH] // period + own[OWN_INPUT_BIAS] + rules[INPUT_BIAS]
            )
            progress.arrivals[FORWARD] = &self.arrivals[2 * index * count]
            progress.arrivals[INPUT] = progress.arrivals[FORWARD] + count
        self.progress[0].first_split = count
        self.progress[0].priority[INPUT] += rules[FIRST_BIAS]
        self.haste = self.chain.mean_pass // rules[HASTE] + 1
        self.traced = self.at_least = 0
        clear(&self.queue, self.chain.ranks)
        for index in range(self.chain.ranks):
            self.clock[index], self.held[index], self.work_left[index] = Moment(0, 0), 0, 0
            self.most_held[index] = 0
            self.room[index] = max(
                self.chain.room[index] - self.reserves[index], self.chain.needed[index]
            )
        clear_traffic(&self.planned_traffic, self.chain.ranks, self.chain.links)
        clear_traffic(&self.actual_traffic, self.chain.ranks, self.chain.links)
        for index in range(self.chain.size):
            stage = &self.chain.stages[index]
            self.work_left[stage.rank] += count * (stage.took[FORWARD] + stage.took[WHOLE])
        self._release()
        set_time(&self.queue, self.chain.stages[0].rank, 0)

    cdef void _release(self) noexcept nogil:
        # Sets when each microbatch may enter the first stage.
        cdef int64_t count = self.chain.microbatches, waves = count, pace = 0, wave, batch, leader
        if self.style != EAGER:
            pace = (self.chain.bound - self.chain.round_trip) // max(1, count - 1)
            pace = max(pace, self.chain.busiest) * self.rules[PACE] // ONE
        if self.style == WAVES:
            wave = (self.chain.capacity * self.rules[WAVE] + ONE // 2) // ONE
            waves = (count - 1) // wave + 1
        for batch in range(count):
            leader = (batch * waves // count * count + waves - 1) // waves
            self.ages[batch] = batch * ONE - (batch - leader) * self.rules[BUNCH]
            self.progress[0].arrivals[FORWARD][batch].planned = self.ages[batch] * pace // ONE

    cdef int64_t _run(self, int64_t allowed) noexcept nogil:
        # Returns the step's time, with a little of every rank's, to tell equal steps apart.
        # Gives up once that is unlikely to be within what is allowed.
        cdef int64_t total = 0
        cdef int rank
        self._reset()
        while first_time(&self.queue) != never():
            self._decide(first_rank(&self.queue), first_time(&self.queue))
            if self.at_least > allowed + self.chain.busiest // 4:
                return never()
        self.finish = 0
        for rank in range(self.chain.ranks):
            self.finish = max(self.finish, self.clock[rank].actual)
            total += self.clock[rank].actual
        return self.finish + (total // self.chain.ranks - self.finish) // 8

    cdef inline void _decide(self, int rank, int64_t now) noexcept nogil:
        cdef int* local = &self.chain.local[self.chain.starts[rank]]
        cdef int laps = self.chain.starts[rank + 1] - self.chain.starts[rank]
        cdef int lap, index, batch, chosen = -1, kind = FORWARD, filler = -1
        cdef int oldest = self.chain.microbatches, last = self.chain.size - 1
        cdef int64_t key, lowest = INT64_MAX, wait, gap = 0, free
        cdef Progress* progress
        cdef Stage* stage
        self.steps += laps + 2
        for lap in range(laps):
            index = local[lap]
            progress = &self.progress[index]
            batch = progress.done[INPUT]
            if progress.done[WEIGHT] < min(batch, oldest):
                filler, oldest = index, progress.done[WEIGHT]
            if batch < (progress.done[FORWARD] if index == last else progress[1].done[INPUT]):
                wait = max(0, progress.arrivals[INPUT][batch].planned - now)
                key = (self.ages[batch] + progress.priority[INPUT]) * self.haste + wait
                if key < lowest:
                    lowest, chosen, kind, gap = key, index, INPUT, wait
            batch = progress.done[FORWARD]
            if batch - progress.done[INPUT] < progress.cap and batch < (
                (progress - 1).done[FORWARD] if index else self.chain.microbatches
            ):
                wait = max(0, progress.arrivals[FORWARD][batch].planned - now)
                key = (self.ages[batch] + progress.priority[FORWARD]) * self.haste + wait
                if key < lowest and self._is_safe(rank, index):
                    lowest, chosen, kind, gap = key, index, FORWARD, wait
        if chosen < 0:
            if filler < 0:
                set_time(&self.queue, rank, never())
            else:
                self._start(filler, WEIGHT)
            return

        stage, progress = &self.chain.stages[chosen], &self.progress[chosen]
        batch, free = progress.done[kind], self.room[rank] - self.held[rank]
        if kind == FORWARD and stage.after_forward > free:
            self._start(filler, WEIGHT)  # there is one, or the pass would not be safe
            return
        if kind == INPUT and (batch < progress.first_split or stage.split_needs > free):
            if progress.done[WEIGHT] < batch:  # a stage sums its gradients in order
                self._start(chosen, WEIGHT)
                return
            kind = WHOLE
        if gap == 0:
            self._start(chosen, kind)
        elif filler >= 0 and gap * ONE >= self.chain.stages[filler].took[WEIGHT] * self.rules[GAP]:
            self._start(filler, WEIGHT)
        else:
            set_time(&self.queue, rank, now + gap)

    cdef inline bint _is_safe(self, int rank, int entered) noexcept nogil:
        # Whether, after one more forward pass, the microbatches could still finish oldest first.
        # Otherwise young ones could fill a rank that an old one has yet to come back to.
        cdef int* local = &self.chain.local[self.chain.starts[rank]]
        cdef int laps = self.chain.starts[rank + 1] - self.chain.starts[rank]
        cdef int lap, other, index, oldest, begun
        cdef int64_t needed, size = self.chain.stages[entered].after_forward
        cdef Progress* progress
        if self.held[rank] + size + self.chain.needed[rank] <= self.room[rank]:
            return True
        for lap in range(laps):
            oldest, needed = self.progress[local[lap]].done[INPUT], 0
            if lap and oldest == self.progress[local[lap - 1]].done[INPUT]:
                continue
            self.steps += laps // 3
            for other in range(laps):
                index = local[other]
                progress = &self.progress[index]
                begun = progress.done[FORWARD] + (index == entered)
                size = self.chain.stages[index].after_forward
                if begun > oldest:
                    needed += size * (begun - max(oldest, progress.done[INPUT]))
                else:  # room for the oldest, which has yet to come
                    needed += size
            if needed > self.room[rank]:
                return False
        return True

    cdef inline void _start(self, int index, int kind) noexcept nogil:
        cdef Stage* stage = &self.chain.stages[index]
        cdef Progress* progress = &self.progress[index]
        cdef int rank = stage.rank, awaited = FORWARD if kind == FORWARD else INPUT
        cdef Moment end = self.clock[rank], arrival
        if kind != WEIGHT:
            arrival = progress.arrivals[awaited][progress.done[awaited]]
            end = Moment(max(end.planned, arrival.planned), max(end.actual, arrival.actual))
        end = self.clock[rank] = _later(end, stage.took[kind])
        set_time(&self.queue, rank, end.planned)
        self.work_left[rank] -= stage.took[kind] - (self.chain.overhead if kind == INPUT else 0)
        self.at_least = end.actual + self.work_left[rank]
        self.trace[self.traced] = 4 * index + kind
        self.traced += 1
        if kind == FORWARD:
            self.held[rank] += stage.after_forward
            if index + 1 < self.chain.size:
                self._send(rank, index + 1, FORWARD, progress.done[FORWARD])
            progress.done[FORWARD] += 1
            progress.most_in_flight = max(
                progress.most_in_flight, progress.done[FORWARD] - progress.done[INPUT]
            )
        if kind == INPUT or kind == WHOLE:
            self.held[rank] += stage.after_input - stage.after_forward
            if index:
                self._send(rank, index - 1, INPUT, progress.done[INPUT])
            progress.done[INPUT] += 1
        if kind == WEIGHT or kind == WHOLE:
            self.held[rank] -= stage.after_input
            progress.done[WEIGHT] += 1
        self.most_held[rank] = max(self.most_held[rank], self.held[rank])

    cdef inline void _send(self, int sender, int index, int kind, int batch) noexcept nogil:
        cdef Stage* before = &self.chain.stages[index - (kind == FORWARD)]  # the cut
        cdef int rank = self.chain.stages[index].rank, link = before.links[kind]
        cdef Moment* clock = &self.clock[sender]
        cdef Moment arrival = clock[0]
        cdef int64_t wake
        if self.chain.queues and before.sends:
            arrival = Moment(
                transmit(&self.planned_traffic, sender, link, before.transfer, &clock.planned),
                transmit(&self.actual_traffic, sender, link, before.transfer, &clock.actual),
            )
            set_time(&self.queue, sender, clock.planned)
        arrival = self.progress[index].arrivals[kind][batch] = _later(arrival, before.latency)
        wake = max(arrival.planned, self.clock[rank].planned)
        if wake < time_of(&self.queue, rank):
            set_time(&self.queue, rank, wake)


cdef inline Moment _later(Moment moment, int64_t ticks) noexcept nogil:
    return Moment(moment.planned + ticks, moment.actual + ticks)
