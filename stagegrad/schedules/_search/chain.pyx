# cython: boundscheck=False, wraparound=False, cdivision=True
"""The costs of a cut, a bound on its step, and the search for a good cut.

A cut includes what each stage recomputes. A saving takes one layer to its next leaner grade, and
a stage takes a share of its layers' savings, those that cost the least time for each byte. The
share stays with the stage when layers come and go, since it suits that stage's place in the step.
"""

from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint64_t
from libcpp.vector cimport vector

from stagegrad.schedules._search.tools cimport MOST_LINKS, MOST_RANKS, SENDS_KEPT, below, tolerance


cpdef enum Aim:
    FAST = 0  # the lowest bound
    EVEN = 1  # a low bound, with stages that are alike
    LEAN = 2  # the least memory


cdef enum:
    FULL = 4096  # the level that takes every saving. No stage has as many.


cdef int64_t TOO_LARGE = 1LL << 56  # more than the score of any cut that fits


cdef class Chain:
    """A cut of the layers into stages whose ranks are fixed."""

    def __init__(
        self,
        layers,
        savings,
        owners,
        links,
        counts,
        levels,
        limits,
        device_limits,
        int microbatches,
        int64_t overhead,
        *,
        bint has_working_memory,
        bint is_fixed,
    ):
        cdef Layer* layer
        cdef Stage* stage
        self.ranks, self.size = len(limits), len(owners)
        if not 0 < self.ranks <= MOST_RANKS or 2 * self.size > MOST_LINKS or microbatches < 1:
            raise ValueError("the ranks, the stages or the microbatches are out of range")
        if set(owners) != set(range(self.ranks)) or len(device_limits) != self.ranks:
            raise ValueError("every rank must have a stage, and both limits")
        if len(counts) != self.size or min(counts) < 1 or sum(counts) != len(layers):
            raise ValueError("the counts must share out all the layers")
        if len(levels) != self.size or not 0 <= min(levels) <= max(levels) <= FULL:
            raise ValueError("every stage must have a level")
        offered = [index for index, rows in enumerate(layers) for _ in rows[1:]]
        if sorted(savings) != offered or len(savings) > FULL or not all(layers):
            raise ValueError("every layer must have a cost, and each further one a saving")
        self.microbatches, self.overhead = microbatches, overhead
        self.has_working_memory, self.is_fixed = has_working_memory, is_fixed
        self.limits, self.device_limits, self.savings = limits, device_limits, savings
        self.tightness = 100
        for count, level in zip(counts, levels):
            self.choices.push_back(Choice(count, level))
        self.layers.resize(len(layers) + 1)
        for index, rows in enumerate(layers):
            layer, row = &self.layers[index], rows[0]
            layer.first_option, layer.savings = self.options.size(), len(rows) - 1
            layer.sent = row.sent
            layer[1].resident = layer.resident + row.resident
            layer[1].weights = layer.weights + row.weights
            for row in rows:
                self.options.push_back(Option(
                    row.forward, row.input_pass, row.weight_pass,
                    row.after_forward, row.after_input, row.transient,
                ))
        self._add_up_layers()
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
        return tuple([choice.layers for choice in self.choices])

    @property
    def levels(self):
        """The share of its savings that each stage takes."""
        return tuple([choice.level for choice in self.choices])

    @property
    def taken(self):
        """The number of its savings that each layer takes."""
        return tuple([layer.taken for layer in self.layers])[:self.layers.size() - 1]

    def improve(self, int aim, int steps, uint64_t seed, int tightness=100):
        """Anneal the cut, and keep the best that is met.

        The bound assumes that no microbatch waits, so a cut that it likes recomputes too little.
        With `tightness` it counts on only that percent of the spare room, and on a wait at each
        stage, which at 50 is one mean pass.
        """
        if not 0 < tightness <= 100 or steps < 0:
            raise ValueError("the steps or the tightness are out of range")
        self.tightness = tightness
        self.refresh()
        if self.savings.size():
            self._level_out(aim)
        cdef uint64_t random = seed
        cdef vector[Choice] kept = self.choices, best = self.choices
        cdef int64_t score = self._score(aim), lowest = score, tried, heat
        cdef int step, layers = self.layers.size() - 1
        cdef bint can_shift = layers > self.size > 1 and not self.is_fixed
        # A fraction of what one layer adds to a rank.
        if aim == LEAN:
            heat = self.layers[layers].resident + self.layers[layers].weights
            heat = (heat + self.layers[layers].after_forward) // layers // 4
        else:
            heat = self.busiest * self.ranks * self.microbatches // layers // 32
        heat = min(heat, INT64_MAX // (steps + 256))
        with nogil:
            for step in range(steps if can_shift or self.savings.size() else 0):
                if not self.change(&random):
                    continue
                if below(&random, 3) == 0:
                    self.change(&random)
                self.refresh()
                tried = self._score(aim)
                if tried > score + tolerance(&random, heat * (steps - step) // steps):
                    self.choices = kept
                    continue
                score, kept = tried, self.choices
                if score < lowest:
                    lowest, best = score, self.choices
            self.choices, self.tightness = best, 100
            self.refresh()

    cdef void _level_out(self, int aim) noexcept nogil:
        # Gives all stages the same level, if one is better than those that they have.
        cdef vector[Choice] best = self.choices
        cdef int64_t lowest = self._score(aim)
        cdef int twelfths, stage
        for twelfths in range(13):
            for stage in range(self.size):
                self.choices[stage].level = FULL * twelfths // 12
            self.refresh()
            if self._score(aim) < lowest:
                lowest, best = self._score(aim), self.choices
        self.choices = best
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

    cdef bint change(self, uint64_t* random) noexcept nogil:
        # Moves layers, or has some stages recompute more or less.
        cdef int first, last, more, stage
        cdef bint changed = False
        if self.savings.empty() or not self.is_fixed and below(random, 2) == 0:
            return self._shift(random)
        more = 2 * below(random, 2) - 1
        if below(random, 3) == 0:
            return self._even_out(random, more)
        first = last = below(random, self.size)
        if below(random, 4) == 0:
            last = below(random, self.size)
        if below(random, 4) == 0:
            more *= 1 + below(random, self.choices[first].layers)
        for stage in range(min(first, last), max(first, last) + 1):
            changed |= self.save(stage, more)
        return changed

    cdef bint _even_out(self, uint64_t* random, int more) noexcept nogil:
        # The busiest ranks recompute less, which helps only if they all do, or the others more.
        # A late stage holds its bytes the shortest, so it is the first to give up a saving.
        cdef int64_t work, busy = self.busiest - self.busiest // (16 << below(random, 5))
        cdef int rank, first, laps, lap, place
        cdef int skipped = below(random, 2) * below(random, self.size)
        cdef bint changed = False
        for rank in range(self.ranks):
            first, work = self.starts[rank], 0
            laps = self.starts[rank + 1] - first
            for lap in range(laps):
                work += self.stages[self.local[first + lap]].took[FORWARD]
                work += self.stages[self.local[first + lap]].took[WHOLE]
            if (work >= busy) == (more < 0):
                for lap in range(skipped, skipped + laps):
                    place = first + (lap % laps if more > 0 else laps - 1 - lap % laps)
                    if self.save(self.local[place], more):
                        changed = True
                        break
        return changed

    cdef bint save(self, int stage, int more) noexcept nogil:
        # Has a stage take more savings, or fewer. Returns whether it could.
        cdef int offered = self.stages[stage].savings
        cdef int taken = _share(offered, self.choices[stage].level)
        cdef int wanted = max(0, min(offered, taken + more))
        if wanted != taken:
            self.choices[stage].level = (wanted * FULL + offered // 2) // offered
        return wanted != taken

    cdef bint _shift(self, uint64_t* random) noexcept nogil:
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
        if taker == giver or not 0 <= taker < self.size or self.choices[giver].layers == 1:
            return False
        if below(random, 4) == 0:
            moved += below(random, self.choices[giver].layers - 1)
        self.choices[giver].layers -= moved
        self.choices[taker].layers += moved
        return True

    cdef void refresh(self) noexcept nogil:
        cdef int64_t own[MOST_RANKS]
        cdef int64_t needed, work, total = 0
        cdef int rank, place
        cdef Stage* stage
        if self.savings.size():
            self._take_savings()
            self._add_up_layers()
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

    cdef void _take_savings(self) noexcept nogil:
        cdef int index, _count
        cdef Stage* stage
        cdef Layer* layer = &self.layers[0]
        for index in range(self.size):
            stage = &self.stages[index]
            stage.savings = 0
            for _count in range(self.choices[index].layers):
                stage.savings += layer.savings
                layer.stage, layer.taken = index, 0
                layer += 1
            stage.to_take = _share(stage.savings, self.choices[index].level)
        for index in self.savings:
            layer = &self.layers[index]
            stage = &self.stages[layer.stage]
            layer.taken += stage.to_take > 0
            stage.to_take -= 1

    cdef void _add_up_layers(self) noexcept nogil:
        cdef int index
        cdef Layer* layer
        cdef Option* option
        for index in range(<int>self.layers.size() - 1):
            layer = &self.layers[index]
            option = &self.options[layer.first_option + layer.taken]
            layer.transient = option.transient
            layer[1].forward = layer.forward + option.forward
            layer[1].input_pass = layer.input_pass + option.input_pass
            layer[1].weight_pass = layer.weight_pass + option.weight_pass
            layer[1].after_forward = layer.after_forward + option.after_forward
            layer[1].after_input = layer.after_input + option.after_input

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
            stage, stop, layer = &self.stages[index], first + self.choices[index].layers, first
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
            stage, stop = &self.stages[index], first + self.choices[index].layers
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
        cdef int64_t work = 0, urgent = 0, occupied = 0, bound = 0
        cdef int64_t life, done, fitting
        cdef int place
        cdef Stage* stage = NULL
        cdef int64_t wait = self.mean_pass * (100 - self.tightness) // self.tightness
        room -= (room - self.needed[rank]) // 100 * (100 - self.tightness)
        for place in range(self.starts[rank + 1] - 1, self.starts[rank] - 1, -1):
            stage = &self.stages[self.local[place]]
            done = stage.input_start + stage.took[INPUT]
            life = done - stage.forward_start + 2 * wait * (self.size - self.local[place])
            work += stage.took[FORWARD] + stage.took[WHOLE]
            urgent += stage.took[FORWARD] + stage.took[INPUT]
            # This stage and the rank's later ones cannot start before the first input comes,
            # and the last gradient has yet to reach the first stage.
            bound = max(bound, stage.forward_start + count * work)
            bound = max(bound, stage.forward_start + count * urgent + self.round_trip - done)
            bound = max(bound, self.round_trip + (count - 1) * stage.took[INPUT])
            bound = max(bound, self.round_trip + (count - 1) * stage.transfer)
            if stage.after_forward == 0:
                continue
            fitting = min(room // stage.after_forward, count)
            bound = max(bound, self.round_trip + (count - 1) // fitting * life)
            occupied += <int64_t>(<double>stage.after_forward / room * life)
        # Little's law: what the microbatches hold, times how long, must fit under the limit.
        bound = max(bound, stage.forward_start + count * occupied)
        # Until the first gradient comes, the rank can only run the forward passes that fit.
        stage = &self.stages[self.local[self.starts[rank + 1] - 1]]
        work = count * work - self._early_work(rank, (room + self.room[rank]) // 2)
        return max(bound, stage.input_start + work)

    cdef int64_t _early_work(self, int rank, int64_t room) noexcept nogil:
        # The most time that forward passes can take within the room. A microbatch is in the
        # rank's first few stages, so this is a knapsack, which a price on the bytes bounds.
        # Each product is rounded before it is added, or some machines would fuse the two.
        cdef int64_t forwards = 0, held = 0, profit = 0, count = self.microbatches
        cdef double price, steepest = 0
        cdef int place
        for place in range(self.starts[rank], self.starts[rank + 1]):
            forwards += self.stages[self.local[place]].took[FORWARD]
            held += self.stages[self.local[place]].after_forward
            steepest = max(steepest, forwards / (held + 1e-9))
        if room // count >= held:
            return count * forwards
        price, forwards, held = <double>forwards / held, 0, 0
        for place in range(self.starts[rank], self.starts[rank + 1]):
            forwards += self.stages[self.local[place]].took[FORWARD]
            held += self.stages[self.local[place]].after_forward
            profit = max(profit, forwards - <int64_t>(price * held))
        profit = min(count * forwards, <int64_t>(price * room) + count * profit)
        return 1 + <int64_t>min(steepest * room, <double>profit)


cdef inline int _share(int savings, int level) noexcept nogil:
    return (savings * level + FULL // 2) // FULL
