from libc.stdint cimport uint64_t

from stagegrad.schedules._search.chain cimport Chain


cdef bint change(Chain chain, uint64_t* random) noexcept nogil
cdef bint save(Chain chain, int stage, int more) noexcept nogil
