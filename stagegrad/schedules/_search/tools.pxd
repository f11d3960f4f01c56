# Random numbers that are the same everywhere, a queue of ranks by time, and the links' traffic.

from libc.stdint cimport INT64_MAX, int64_t, uint64_t


cdef inline uint64_t draw(uint64_t* state) noexcept nogil:
    # The high half of a 64-bit linear congruential generator, with Knuth's constants.
    state[0] = state[0] * 6364136223846793005ULL + 1442695040888963407ULL
    return state[0] >> 32


cdef inline int below(uint64_t* state, int count) noexcept nogil:
    return <int>((draw(state) * <uint64_t>count) >> 32)


cdef inline int64_t tolerance(uint64_t* state, int64_t temperature) noexcept nogil:
    # How much worse a move may be: each further `temperature` is half as likely.
    cdef uint64_t bits = draw(state)
    cdef int64_t allowed = (temperature * <int64_t>(bits & 255)) >> 8
    bits >>= 8
    while bits & 1:
        allowed += temperature
        bits >>= 1
    return allowed


cdef enum:
    RANK_BITS = 8
    MOST_RANKS = 256
    MOST_LINKS = 2048  # two for each cut
    SENDS_KEPT = 2  # as in program.py


# A tournament tree. An entry is a time with its rank in the low bits, so ties go by rank.
cdef struct Queue:
    int leaves
    int64_t entries[2 * MOST_RANKS]


cdef inline int64_t never() noexcept nogil:
    return INT64_MAX >> RANK_BITS


cdef inline int64_t too_large() noexcept nogil:
    # Stands for the time of an order that exceeds the memory. No real step is as long.
    return 1LL << 50


cdef inline void clear(Queue* queue, int ranks) noexcept nogil:
    cdef int i
    queue.leaves = 1
    while queue.leaves < ranks:
        queue.leaves *= 2
    for i in range(2 * queue.leaves):
        queue.entries[i] = INT64_MAX


cdef inline void set_time(Queue* queue, int rank, int64_t time) noexcept nogil:
    cdef int i = queue.leaves + rank
    cdef int64_t entry = (time << RANK_BITS) | rank
    queue.entries[i] = entry
    while i > 1:
        entry = min(entry, queue.entries[i ^ 1])
        i >>= 1
        queue.entries[i] = entry


cdef inline int64_t time_of(Queue* queue, int rank) noexcept nogil:
    return queue.entries[queue.leaves + rank] >> RANK_BITS


cdef inline int first_rank(Queue* queue) noexcept nogil:
    return <int>(queue.entries[1] & (MOST_RANKS - 1))


cdef inline int64_t first_time(Queue* queue) noexcept nogil:
    return queue.entries[1] >> RANK_BITS


cdef struct Traffic:
    int64_t link_free[MOST_LINKS]
    int64_t transferred[MOST_RANKS][SENDS_KEPT]  # each rank's latest sends, oldest first


cdef inline void clear_traffic(Traffic* traffic, int ranks, int links) noexcept nogil:
    cdef int i, j
    for i in range(links):
        traffic.link_free[i] = 0
    for i in range(ranks):
        for j in range(SENDS_KEPT):
            traffic.transferred[i][j] = 0


cdef inline int64_t transmit(
    Traffic* traffic, int rank, int link, int64_t transfer, int64_t* clock
) noexcept nogil:
    # Returns when the message has left. The sender's clock waits for its oldest send.
    cdef int64_t* sends = traffic.transferred[rank]
    cdef int64_t end = max(clock[0], traffic.link_free[link]) + transfer
    cdef int i
    clock[0] = max(clock[0], sends[0])
    for i in range(SENDS_KEPT - 1):
        sends[i] = sends[i + 1]
    sends[SENDS_KEPT - 1] = traffic.link_free[link] = end
    return end
