# The records of a backward pass. Each kind lies in one contiguous numpy array,
# and records refer to each other by index.

from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t


cdef enum:
    NONE = -1  # as an index
    NEVER = 0x7FFFFFFF  # as a stage


# Values of `first_edge` until the walk has followed a node's edges.
cdef enum:
    UNSEEN = -1  # no gradient flows through the node
    QUEUED = -2  # one does, but so far no target may lie below it


cdef enum Duty:
    IDLE  # no target depends on the node
    RUNS  # it computes gradients, or accumulates one
    HOOKS_ONLY  # its slots are targets: only their tensor hooks run


# Why a node computes all its gradients in one run.
cdef enum Whole:
    SPLITS  # it does not: it runs in each stage that needs one of them
    NO_SPLITTER  # it has none of the traits that this pass splits
    POST_HOOKED  # a post-hook must see them all at once
    STARTS_LATE  # its first run is in a weight pass, where nobody waits for it
    RUNS_EARLY  # it runs ahead of its stage, to free memory


cdef enum Role:
    CAPTURE  # the gradient is yielded
    STOP  # the gradient is yielded, and flows no further
    ACCUMULATE  # the gradient goes into `.grad`, which is yielded
    VISIT  # the node runs, for its hooks, and nothing is yielded


cdef struct NodeState:
    uint64_t handle  # torch's Node, for the bridge
    uint64_t sequence_nr  # its place in the forward pass
    uint32_t traits  # the Trait bits of csrc/bridge.h
    int32_t first_slot  # one slot per output of the forward operator
    int32_t slot_count
    int32_t first_edge  # one edge per input of the forward operator
    int32_t edge_count  # 0 where the walk stopped
    int32_t turn  # its place in an ordinary backward pass; NONE if not reached
    uint16_t duty  # a Duty
    uint16_t whole  # a Whole
    int32_t first_stage  # of its first run, past or not; NEVER if it has none
    int32_t stage  # of its next run; NEVER after its last
    int32_t last_stage  # of its last run, and so how long its slots are held
    int32_t done_through  # its edges up to this stage are done; NONE before any
    int32_t pending  # slots that still wait for a gradient
    int32_t stash  # the bridge's cells for what it keeps between runs, or NONE


cdef struct SlotState:
    int32_t node  # whose input this is
    int32_t stage  # the earliest that needs its gradient, or NEVER
    int32_t pending  # gradients that have yet to arrive
    int32_t first_target  # of those that capture it, or NONE
    int32_t stops  # whether one of them has the role STOP


cdef struct EdgeState:
    int32_t slot  # where the gradient goes; NONE if the input needs none
    int32_t stage  # in which it is computed if its node splits, or NEVER


cdef struct TargetState:
    int32_t slot
    int32_t stage  # at whose end it is yielded
    int32_t role  # a Role
    int32_t next  # another target that captures the same slot, or NONE


# Under `make test-asan`, reading or writing past the last record is an error.
cdef extern from * nogil:
    """
    #ifdef STAGEGRAD_POISON_ARENAS
    #include <sanitizer/asan_interface.h>
    #else
    #define ASAN_POISON_MEMORY_REGION(address, size) ((void)0)
    #define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)0)
    #endif
    """
    void forbid "ASAN_POISON_MEMORY_REGION"(void* address, size_t size) noexcept
    void permit "ASAN_UNPOISON_MEMORY_REGION"(void* address, size_t size) noexcept


cdef class Arena:
    cdef readonly object array  # owns the memory; longer than `count`
    cdef char* data
    cdef readonly int32_t count
    cdef int64_t capacity
    cdef int64_t limit
    cdef int64_t record_bytes

    cdef int _reallocate(self, int64_t needed) except -1
    cdef int trim(self) except -1


cdef inline int32_t extend(Arena arena, int64_t more) except -1 nogil:
    """Add records, not initialised, and return the index of the first.

    The records may move, so no pointer to one survives this call.
    """
    cdef int32_t first = arena.count
    if first + more > arena.capacity:
        with gil:
            arena._reallocate(first + more)
    arena.count = <int32_t>(first + more)
    permit(arena.data + first * arena.record_bytes, more * arena.record_bytes)
    return first
