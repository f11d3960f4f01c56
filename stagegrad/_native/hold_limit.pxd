cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from stagegrad._native.arena cimport Arena, NodeState
from stagegrad._native.graph cimport Graph
from stagegrad._native.heap cimport Heap
from stagegrad._native.labels cimport Labels


# On the heap of due nodes, those that run early go first.
cdef enum:
    URGENT
    IN_TURN


@cython.final
cdef class HoldLimiter:
    cdef Graph graph
    cdef Heap* due  # borrowed
    cdef Heap candidates  # the ready nodes of later stages, by FLOPs per byte
    cdef Arena candidates_arena
    cdef int64_t limit
    cdef bint has_limit
    cdef bint accumulates_early
    cdef bint has_recomputed  # a node that hides its saved tensors has run
    cdef object make_room

    cdef int take(self, int32_t index) except -1 nogil
    cdef int note_first_run(self, NodeState* node) except -1 nogil
    cdef int keep_to_limit(self) except -1 nogil
    cdef int _ask_for_room(self) except -1
    cdef int _is_over_limit(self) except -1 nogil
    cdef uint64_t _flops_per_kib(self, NodeState* node) except? 0 nogil
    cdef void _run_early(self, int32_t index) noexcept nogil


cdef int count_held_bytes(Graph graph, Labels labels) except -1
