# cython: boundscheck=False, wraparound=False, cdivision=True
"""The changes that a search makes to a cut, and the annealing of a cut by its bound."""

from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libcpp.vector cimport vector

from stagegrad.schedules._search.chain cimport FORWARD, FULL, WHOLE, Chain, Choice, share
from stagegrad.schedules._search.tools cimport below, tolerance


cpdef enum Aim:
    FAST = 0  # the lowest bound
    EVEN = 1  # a low bound, with stages that are alike
    LEAN = 2  # the least memory


cdef int64_t TOO_LARGE = 1LL << 56  # more than the score of any cut that fits


def improve(Chain chain, int aim, int steps, uint64_t seed, int tightness=100):
    """Anneal the cut, and keep the best that is met.

    The bound assumes that no microbatch waits, so a cut that it likes recomputes too little.
    With `tightness` it counts on only that percent of the spare room, and on a wait at each
    stage, which at 50 is one mean pass.
    """
    if not 0 < tightness <= 100 or steps < 0:
        raise ValueError("the steps or the tightness are out of range")
    chain.tightness = tightness
    chain.refresh()
    if chain.savings.size():
        _level_out(chain, aim)
    cdef uint64_t random = seed
    cdef vector[Choice] kept = chain.choices, best = chain.choices
    cdef int64_t score = _score(chain, aim), lowest = score, tried, heat
    cdef int step, layers = chain.layers.size() - 1
    cdef bint can_shift = layers > chain.size > 1 and not chain.is_fixed
    # A fraction of what one layer adds to a rank.
    if aim == LEAN:
        heat = chain.layers[layers].resident + chain.layers[layers].weights
        heat = (heat + chain.layers[layers].after_forward) // layers // 4
    else:
        heat = chain.busiest * chain.ranks * chain.microbatches // layers // 32
    heat = min(heat, INT64_MAX // (steps + 256))
    with nogil:
        for step in range(steps if can_shift or chain.savings.size() else 0):
            if not change(chain, &random):
                continue
            if below(&random, 3) == 0:
                change(chain, &random)
            chain.refresh()
            tried = _score(chain, aim)
            if tried > score + tolerance(&random, heat * (steps - step) // steps):
                chain.choices = kept
                continue
            score, kept = tried, chain.choices
            if score < lowest:
                lowest, best = score, chain.choices
        chain.choices, chain.tightness = best, 100
        chain.refresh()


cdef void _level_out(Chain chain, int aim) noexcept nogil:
    # Gives all stages the same level, if one is better than those that they have.
    cdef vector[Choice] best = chain.choices
    cdef int64_t lowest = _score(chain, aim)
    cdef int twelfths, stage
    for twelfths in range(13):
        for stage in range(chain.size):
            chain.choices[stage].level = FULL * twelfths // 12
        chain.refresh()
        if _score(chain, aim) < lowest:
            lowest, best = _score(chain, aim), chain.choices
    chain.choices = best
    chain.refresh()


cdef int64_t _score(Chain chain, int aim) noexcept nogil:
    cdef int64_t uneven = 0, work
    cdef int stage
    if aim == LEAN:
        return chain.shortfall
    if chain.shortfall > 0:
        return TOO_LARGE + chain.shortfall
    if aim == EVEN:
        for stage in range(chain.size):
            work = chain.stages[stage].took[FORWARD] + chain.stages[stage].took[WHOLE]
            uneven += <int64_t>(<double>work * work / (chain.mean_pass + 1))
        uneven = uneven // chain.size * chain.microbatches * (chain.size // chain.ranks) // 16
    return chain.bound + chain.spread + uneven


cdef bint change(Chain chain, uint64_t* random) noexcept nogil:
    # Moves layers, or has some stages recompute more or less.
    cdef int first, last, more, stage
    cdef bint changed = False
    if chain.savings.empty() or not chain.is_fixed and below(random, 2) == 0:
        return _shift(chain, random)
    more = 2 * below(random, 2) - 1
    if below(random, 3) == 0:
        return _even_out(chain, random, more)
    first = last = below(random, chain.size)
    if below(random, 4) == 0:
        last = below(random, chain.size)
    if below(random, 4) == 0:
        more *= 1 + below(random, chain.choices[first].layers)
    for stage in range(min(first, last), max(first, last) + 1):
        changed |= save(chain, stage, more)
    return changed


cdef bint _even_out(Chain chain, uint64_t* random, int more) noexcept nogil:
    # The busiest ranks recompute less, which helps only if they all do, or the others more.
    # A late stage holds its bytes the shortest, so it is the first to give up a saving.
    cdef int64_t work, busy = chain.busiest - chain.busiest // (16 << below(random, 5))
    cdef int rank, first, laps, lap, place
    cdef int skipped = below(random, 2) * below(random, chain.size)
    cdef bint changed = False
    for rank in range(chain.ranks):
        first, work = chain.starts[rank], 0
        laps = chain.starts[rank + 1] - first
        for lap in range(laps):
            work += chain.stages[chain.local[first + lap]].took[FORWARD]
            work += chain.stages[chain.local[first + lap]].took[WHOLE]
        if (work >= busy) == (more < 0):
            for lap in range(skipped, skipped + laps):
                place = first + (lap % laps if more > 0 else laps - 1 - lap % laps)
                if save(chain, chain.local[place], more):
                    changed = True
                    break
    return changed


cdef bint save(Chain chain, int stage, int more) noexcept nogil:
    # Has a stage take more savings, or fewer. Returns whether it could.
    cdef int offered = chain.stages[stage].savings
    cdef int taken = share(offered, chain.choices[stage].level)
    cdef int wanted = max(0, min(offered, taken + more))
    if wanted != taken:
        chain.choices[stage].level = (wanted * FULL + offered // 2) // offered
    return wanted != taken


cdef bint _shift(Chain chain, uint64_t* random) noexcept nogil:
    # Gives layers of one stage to another: a neighbour, one on its rank, or any.
    cdef int giver = below(random, chain.size), taker, moved = 1
    cdef int way = below(random, 4), rank = chain.stages[giver].rank
    cdef int laps = chain.starts[rank + 1] - chain.starts[rank]
    if chain.is_fixed:
        return False
    if way == 0:
        taker = giver + 2 * below(random, 2) - 1
    elif way == 1 and laps > 1:
        taker = chain.local[chain.starts[rank] + below(random, laps)]
    else:
        taker = below(random, chain.size)
    if taker == giver or not 0 <= taker < chain.size or chain.choices[giver].layers == 1:
        return False
    if below(random, 4) == 0:
        moved += below(random, chain.choices[giver].layers - 1)
    chain.choices[giver].layers -= moved
    chain.choices[taker].layers += moved
    return True
