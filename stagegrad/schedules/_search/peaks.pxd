from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from stagegrad.schedules._search.chain cimport Chain
from stagegrad.schedules._search.tools cimport MOST_RANKS, SENDS_KEPT, Queue, Traffic


# One rank during a replay.
cdef struct Rank:
    int* next  # its coded passes that are still to run
    int* stop
    int64_t clock
    int64_t held
    int64_t peak
    int64_t sends[SENDS_KEPT + 1]  # the bytes of its latest, newest last


cdef class Peaks:
    cdef Chain chain
    cdef vector[int] rows  # room for three passes of each stage and microbatch, rank after rank
    # By 2 * stage + FORWARD or INPUT: the messages that were sent to it, and those that it used.
    cdef vector[int] sent
    cdef vector[int] used
    cdef vector[int64_t] arrivals  # by that, and by microbatch
    cdef Rank ranks[MOST_RANKS]
    cdef Queue queue
    cdef Traffic traffic
    cdef int64_t over[MOST_RANKS]  # by how much each rank's peak exceeded its ceiling
    cdef int64_t time  # of the step

    cdef int64_t excess(self, int* passes, int count) noexcept nogil
    cdef void _offer(self, int rank) noexcept nogil
    cdef void _run(self, int rank, int64_t end) noexcept nogil
    cdef void _send(self, int rank, int cut, int direction) noexcept nogil
