# cython: boundscheck=False, wraparound=False, cdivision=True
"""The costs of a cut, a bound on its step, and the search for a good cut."""

from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint64_t
from libcpp.vector cimport vector

from stagegrad.schedules._search.tools cimport MOST_LINKS, MOST_RANKS, SENDS_KEPT, below, tolerance


cpdef enum Aim:
    FAST = 0  # the lowest bound
    EVEN = 1  # a low bound, with stages that are alike
    LEAN = 2  # the least memory


cdef int64_t TOO_LARGE = 1LL << 56  # more than the score of any cut that fits


cdef class Chain:
    """A cut of the layers into stages whose ranks are fixed."""

    def __init__(
        self,
        layers,
        owners,
        links,
        counts,
        limits,
        device_limits,
        int microbatches,
        int64_t overhead,
        *,
        bint has_working_memory,
        bint is_fixed,
    ):
        cdef Layer layer = Layer(0, 0, 0, 0, 0, 0, 0, 0, 0)
        cdef Stage* stage
        self.ranks, self.size = len(limits), len(owners)
        if not 0 < self.ranks <= MOST_RANKS or 2 * self.size > MOST_LINKS or microbatches < 1:
            raise ValueError("the ranks, the stages or the microbatches are out of range")
        if set(owners) != set(range(self.ranks)) or len(device_limits) != self.ranks:
            raise ValueError("every rank must have a stage, and both limits")
        if len(counts) != self.size or min(counts) < 1 or sum(counts) != len(layers):
            raise ValueError("the counts must share out all the layers")
        self.microbatches, self.overhead = microbatches, overhead
        self.has_working_memory, self.is_fixed = has_working_memory, is_fixed
        self.limits, self.device_limits, self.counts = limits, device_limits, counts
        for row in layers:
            layer.transient, layer.sent = row.transient, row.sent
            self.layers.push_back(layer)
            layer.forward += row.forward
            layer.input_pass += row.input_pass
            layer.weight_pass += row.weight_pass
            layer.after_forward += row.after_forward
            layer.after_input += row.after_input
            layer.resident += row.resident
            layer.weights += row.weights
        self.layers.push_back(layer)
        self.local = sorted(range(self.size), key=owners.__getitem__)
        self.starts.push_back(0)
        for rank in range(self.ranks):
            self.starts.push_back(self.starts.back() + owners.count(rank))
        self.stages.resize(self.size)
        numbers = {}  # of the links, by sender and receiver
        for index, rank in enumerate(owners):
            stage = &self.stages[index]
            stage.rank, stage.sends = rank, index + 1 < self.size and owners[index + 1] != rank
            if stage.sends:
                stage.latency, stage.ticks_per_byte = links[index]
                stage.links[FORWARD] = numbers.setdefault((rank, owners[index + 1]), len(numbers))
                stage.links[INPUT] = numbers.setdefault((owners[index + 1], rank), len(numbers))
        self.links = len(numbers)
        self.link_load.resize(self.links)
        self.ceiling.resize(self.ranks)
        self.room.resize(self.ranks)
        self.needed.resize(self.ranks)
        self.refresh()

    @property
    def cut(self):
        """The number of layers in each stage."""
        return tuple(self.counts)

    def improve(self, int aim, int steps, uint64_t seed):
        """Anneal the cut, and keep the best that is met."""
        cdef uint64_t random = seed
        cdef vector[int] kept = self.counts, best = self.counts
        cdef int64_t score = self._score(aim), lowest = score, tried, heat
        cdef int step, layers = self.layers.size() - 1
        # A fraction of what one layer adds to a rank.
        if aim == LEAN:
            heat = self.layers[layers].resident + self.layers[layers].weights
            heat = (heat + self.layers[layers].after_forward) // layers // 4
        else:
            heat = self.busiest * self.ranks * self.microbatches // layers // 32
        heat = min(heat, INT64_MAX // (steps + 256))
        with nogil:
            for step in range(steps if layers > self.size > 1 and not self.is_fixed else 0):
                if not self.shift(&random):
                    continue
                if below(&random, 3) == 0:
                    self.shift(&random)
                self.refresh()
                tried = self._score(aim)
                if tried > score + tolerance(&random, heat * (steps - step) // steps):
                    self.counts = kept
                    continue
                score, kept = tried, self.counts
                if score < lowest:
                    lowest, best = score, self.counts
            self.counts = best
            self.refresh()

    cdef int64_t _score(self, int aim) noexcept nogil:
        cdef int64_t uneven = 0, work
        cdef int stage
        if aim == LEAN:
            return self.shortfall
        if self.shortfall > 0:
            return TOO_LARGE + self.shortfall
        if aim == EVEN:
            for stage in range(self.size):
                work = self.stages[stage].took[FORWARD] + self.stages[stage].took[WHOLE]
                uneven += <int64_t>(<double>work * work / (self.mean_pass + 1))
            uneven = uneven // self.size * self.microbatches * (self.size // self.ranks) // 16
        return self.bound + self.spread + uneven

    cdef bint shift(self, uint64_t* random) noexcept nogil:
        # Gives layers of one stage to another: a neighbour, one on its rank, or any.
        cdef int giver = below(random, self.size), taker, moved = 1
        cdef int way = below(random, 4), rank = self.stages[giver].rank
        cdef int laps = self.starts[rank + 1] - self.starts[rank]
        if self.is_fixed:
            return False
        if way == 0:
            taker = giver + 2 * below(random, 2) - 1
        elif way == 1 and laps > 1:
            taker = self.local[self.starts[rank] + below(random, laps)]
        else:
            taker = below(random, self.size)
        if taker == giver or not 0 <= taker < self.size or self.counts[giver] == 1:
            return False
        if below(random, 4) == 0:
            moved += below(random, self.counts[giver] - 1)
        self.counts[giver] -= moved
        self.counts[taker] += moved
        return True

    cdef void refresh(self) noexcept nogil:
        cdef int64_t own[MOST_RANKS]
        cdef int64_t needed, work, total = 0
        cdef int rank, place
        cdef Stage* stage
        self._add_up_times()
        self._add_up_sizes()
        self.shortfall, self.bound, self.spread, self.busiest = INT64_MIN, 0, 0, 1
        self.capacity = self.ranks
        for rank in range(self.ranks):
            needed = work = 0
            for place in range(self.starts[rank], self.starts[rank + 1]):
                stage = &self.stages[self.local[place]]
                needed += stage.after_forward
                work += stage.took[FORWARD] + stage.took[WHOLE]
            self.needed[rank] = needed
            self.shortfall = max(self.shortfall, needed - self.room[rank])
            if needed:
                self.capacity = min(self.capacity, self.room[rank] // needed)
            self.busiest = max(self.busiest, work)
            total += work
        self.mean_pass = total // (3 * self.size) + 1
        if self.shortfall > 0:
            self.bound = INT64_MAX
            return
        for rank in range(self.ranks):
            own[rank] = self._rank_bound(rank)
            self.bound = max(self.bound, own[rank])
        for work in self.link_load:
            self.bound = max(self.bound, self.microbatches * work)
        for rank in range(self.ranks):
            self.spread += <int64_t>(<double>own[rank] * own[rank] / (self.bound + 1))
        self.spread = (self.spread // self.ranks + self.bound) // 4

    cdef void _add_up_sizes(self) noexcept nogil:
        # As `stage_sizes` in _stages.py.
        cdef int64_t weights[MOST_RANKS]
        cdef int64_t given = 0, copied, peak, growth, whole_peak, input_peak
        cdef int index, rank
        cdef Stage* stage
        cdef Layer* first = &self.layers[0]
        cdef Layer* stop
        cdef Layer* layer
        for rank in range(self.ranks):
            self.ceiling[rank] = weights[rank] = 0
        for index in range(self.size):
            stage, stop, layer = &self.stages[index], first + self.counts[index], first
            self.ceiling[stage.rank] -= stop.resident - first.resident
            weights[stage.rank] += stop.weights - first.weights
            copied = given if first[1].after_forward - first.after_forward < first.sent else 0
            stage.after_forward = stop.after_forward - first.after_forward + copied
            stage.after_input = stop.after_input - first.after_input + given
            whole_peak = input_peak = stage.rise[WEIGHT] = 0
            while self.has_working_memory and layer != stop:
                peak = layer[1].after_forward - first.after_forward + copied + layer.transient
                growth = layer[1].after_input - layer.after_input
                growth -= layer[1].after_forward - layer.after_forward + copied * (layer == first)
                whole_peak = max(whole_peak, peak)
                peak += max(0, growth) + stop.after_input - layer[1].after_input
                input_peak = max(input_peak, peak)
                stage.rise[WEIGHT] = max(stage.rise[WEIGHT], layer.transient)
                layer += 1
            stage.rise[FORWARD] = whole_peak
            stage.rise[INPUT] = input_peak - stage.after_forward
            stage.rise[WHOLE] = whole_peak - stage.after_forward
            if index and (stage - 1).sends:
                stage.after_forward += given
            stage.split_needs = stage.after_input - stage.after_forward
            given = stage.output = (stop - 1).sent if index + 1 < self.size else 0
            first = stop
        for rank in range(self.ranks):
            self.ceiling[rank] += min(self.limits[rank], self.device_limits[rank] - weights[rank])
            self.room[rank] = self.ceiling[rank]
            if self.has_working_memory:
                self._set_aside(rank)

    cdef void _set_aside(self, int rank) noexcept nogil:
        # Leaves room for the sends that are kept, one gradient, and a pass or one more send.
        # With one microbatch at a time that is enough, whatever the times are.
        cdef int64_t message = 0, gradient = 0, working = 0
        cdef int place
        cdef Stage* stage
        for place in range(self.starts[rank], self.starts[rank + 1]):
            stage = &self.stages[self.local[place]]
            if stage.sends:
                message = max(message, stage.output)
            if self.local[place] and (stage - 1).sends:
                message = max(message, (stage - 1).output)
            gradient = max(gradient, stage.output)
            working = max(working, stage.rise[WHOLE], message)
        self.room[rank] -= SENDS_KEPT * message + gradient + working
        for place in range(self.starts[rank], self.starts[rank + 1]):
            stage = &self.stages[self.local[place]]
            stage.split_needs = max(stage.split_needs, stage.rise[INPUT] - working)

    cdef void _add_up_times(self) noexcept nogil:
        cdef int64_t clock = 0
        cdef int index
        cdef Stage* stage
        cdef Layer* first = &self.layers[0]
        cdef Layer* stop
        self.queues = False
        for index in range(self.links):
            self.link_load[index] = 0
        for index in range(self.size):
            stage, stop = &self.stages[index], first + self.counts[index]
            stage.took[FORWARD] = stop.forward - first.forward + self.overhead
            stage.took[INPUT] = stop.input_pass - first.input_pass + self.overhead
            stage.took[WEIGHT] = stop.weight_pass - first.weight_pass + self.overhead
            stage.took[WHOLE] = stage.took[INPUT] + stage.took[WEIGHT] - self.overhead
            stage.transfer = <int64_t>((stop - 1).sent * stage.ticks_per_byte)
            stage.delay = stage.transfer + stage.latency
            if stage.transfer:
                self.queues = True
                self.link_load[stage.links[FORWARD]] += stage.transfer
                self.link_load[stage.links[INPUT]] += stage.transfer
            stage.forward_start = clock
            clock += stage.took[FORWARD] + stage.delay
            first = stop
        # Nobody waits for the first stage, so its backward pass is always whole.
        stage = &self.stages[0]
        stage.took[INPUT], stage.took[WEIGHT] = stage.took[WHOLE], 0
        for index in range(self.size - 1, -1, -1):
            stage = &self.stages[index]
            stage.input_start = clock + stage.delay
            clock = stage.input_start + stage.took[INPUT]
        self.round_trip = clock

    cdef int64_t _rank_bound(self, int rank) noexcept nogil:
        cdef int64_t count = self.microbatches, room = self.room[rank]
        cdef int64_t work = 0, urgent = 0, early = 0, forwards = 0, occupied = 0, bound = 0
        cdef int64_t life, done, fitting
        cdef int place
        cdef Stage* stage = NULL
        for place in range(self.starts[rank + 1] - 1, self.starts[rank] - 1, -1):
            stage = &self.stages[self.local[place]]
            done = stage.input_start + stage.took[INPUT]
            life = done - stage.forward_start
            work += stage.took[FORWARD] + stage.took[WHOLE]
            urgent += stage.took[FORWARD] + stage.took[INPUT]
            forwards += count * stage.took[FORWARD]
            # This stage and the rank's later ones cannot start before the first input comes,
            # and the last gradient has yet to reach the first stage.
            bound = max(bound, stage.forward_start + count * work)
            bound = max(bound, stage.forward_start + count * urgent + self.round_trip - done)
            bound = max(bound, self.round_trip + (count - 1) * stage.took[INPUT])
            bound = max(bound, self.round_trip + (count - 1) * stage.transfer)
            if stage.after_forward == 0:
                early = INT64_MAX
                continue
            fitting = min(room // stage.after_forward, count)
            bound = max(bound, self.round_trip + (count - 1) // fitting * life)
            occupied += <int64_t>(<double>stage.after_forward / room * life)
            early = max(early, <int64_t>min(
                <double>room / stage.after_forward * stage.took[FORWARD], <double>TOO_LARGE
            ))
        # Little's law: what the microbatches hold, times how long, must fit under the limit.
        bound = max(bound, stage.forward_start + count * occupied)
        # Until the first gradient comes, the rank can only run the forward passes that fit.
        stage = &self.stages[self.local[self.starts[rank + 1] - 1]]
        return max(bound, stage.input_start + count * work - min(early, forwards))
