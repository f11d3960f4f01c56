from libc.stdint cimport int32_t, uint32_t, uint64_t

from stagegrad._native.bridge cimport Link
from stagegrad._native.inspection cimport Inspectable


cdef class Planner(Inspectable):
    cdef uint64_t floor  # the lowest topological number of a target
    cdef bint mimics_torch  # for one of torch's functions

    cdef int32_t _slot_for(self, endpoint, name, Py_ssize_t index, bint is_target) except -1
    cdef Link _link_to(self, int32_t slot) noexcept
    cdef int _label(
        self, uint32_t split_traits, bint rest, bint accumulate, bint stage_each
    ) except -1 nogil
    cdef int _classify_nodes(self) except -1 nogil
    cdef bint _has_hooked_target(self) noexcept nogil


cdef inline object as_tensor(root):
    return None if type(root) is tuple else root
