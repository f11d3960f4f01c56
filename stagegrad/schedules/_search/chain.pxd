# Layers cut into stages, and stages placed on ranks. Times are in ticks, memory in bytes.

from libc.stdint cimport int64_t
from libcpp.vector cimport vector


# A pass is coded as 4 * stage + kind. Each stage takes its microbatches in order.
cdef enum:
    FORWARD = 0
    INPUT = 1
    WEIGHT = 2
    WHOLE = 3


cdef enum:
    FULL = 4096  # the level that takes every saving. No stage has as many.


# One layer at one grade of recomputation.
cdef struct Option:
    int64_t forward
    int64_t input_pass
    int64_t weight_pass
    int64_t after_forward
    int64_t after_input
    int64_t transient


cdef struct Layer:
    # Sums over the layers before this one.
    int64_t forward
    int64_t input_pass
    int64_t weight_pass
    int64_t after_forward
    int64_t after_input
    int64_t resident
    int64_t weights
    # This layer's own.
    int64_t transient
    int64_t sent
    int first_option
    int savings  # the options after that one, each of which holds less than the one before
    int taken  # of those savings
    int stage


# What the search chooses for a stage.
cdef struct Choice:
    int layers
    int level  # the share of its layers' savings that it takes, the cheapest first


cdef struct Stage:
    int rank
    int savings  # that its layers offer
    int to_take  # of those, while they are dealt out
    int64_t took[4]  # by kind, with the overhead
    int64_t rise[4]  # by kind, the most bytes during a pass over those before it
    int64_t after_forward  # with the input, if that came from another rank
    int64_t after_input
    int64_t split_needs  # the room that must be free for an input pass
    # Of a message to or from the next stage.
    bint sends  # whether that stage is on another rank
    int links[2]  # that the output takes, and its gradient
    int64_t output  # bytes
    double ticks_per_byte
    int64_t transfer  # for which it holds the link
    int64_t latency
    int64_t delay  # the two together
    # For a microbatch that never waits.
    int64_t forward_start
    int64_t input_start


cdef class Chain:
    cdef int ranks
    cdef int microbatches
    cdef int size  # the number of stages
    cdef int links
    cdef bint has_working_memory  # whether messages and transients count
    cdef bint is_fixed  # whether the cut is given
    cdef int64_t overhead
    cdef vector[Layer] layers  # with one more at the end, for the sums
    cdef vector[Option] options  # layer after layer
    cdef vector[int] savings  # the layer of each, the cheapest first
    cdef vector[int64_t] limits
    cdef vector[int64_t] device_limits
    cdef vector[int] local  # each rank's stages in order, rank after rank
    cdef vector[int] starts  # where each rank's are in `local`, and where the last one's end
    cdef vector[Choice] choices  # by stage
    cdef int tightness  # the percent of the spare room that `bound` counts on

    # What `refresh` works out from the choices.
    cdef vector[Stage] stages
    cdef vector[int64_t] ceiling  # per rank, on all that a step allocates
    cdef vector[int64_t] room  # per rank, for what is held between passes
    cdef vector[int64_t] needed  # per rank, of that room by one microbatch
    cdef vector[int64_t] link_load  # per link, the transfers of one microbatch
    cdef bint queues  # whether any message holds a link for a time
    cdef int64_t round_trip  # of a microbatch that never waits
    cdef int64_t busiest  # the most work that a rank has for one microbatch
    cdef int64_t mean_pass
    cdef int64_t capacity  # the microbatches that fit on every rank at once, up to one per rank
    cdef readonly int64_t shortfall  # the most that a rank lacks for one microbatch at a time
    cdef readonly int64_t bound  # no order within the limits is faster
    cdef int64_t spread  # falls as the ranks' own bounds come together

    cdef void refresh(self) noexcept nogil
    cdef void _take_savings(self) noexcept nogil
    cdef void _add_up_layers(self) noexcept nogil
    cdef void _add_up_times(self) noexcept nogil
    cdef void _add_up_sizes(self) noexcept nogil
    cdef void _set_aside(self, int rank) noexcept nogil
    cdef int64_t _rank_bound(self, int rank) noexcept nogil
    cdef int64_t _early_work(self, int rank, int64_t room) noexcept nogil


cdef inline int share(int savings, int level) noexcept nogil:
    return (savings * level + FULL // 2) // FULL
