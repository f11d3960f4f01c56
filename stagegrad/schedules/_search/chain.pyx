# cython: boundscheck=False, wraparound=False, cdivision=True
"""The costs of a cut, and a bound on its step.

A cut includes what each stage recomputes. A saving takes one layer to its next leaner grade, and
a stage takes a share of its layers' savings, those that cost the least time for each byte. The
share stays with the stage when layers come and go, since it suits that stage's place in the step.
"""

from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t

from stagegrad.schedules._search.tools cimport MOST_LINKS, MOST_RANKS, SENDS_KEPT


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
            stage.to_take = share(stage.savings, self.choices[index].level)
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
