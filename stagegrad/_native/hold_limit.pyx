"""Keeping the first stage to a limit on memory, by running nodes ahead of their stages."""

cimport cython
from libc.stdint cimport INT64_MAX, UINT32_MAX

from stagegrad._native cimport bridge as cpp
from stagegrad._native.arena cimport ACCUMULATE, RUNS_EARLY, NEVER, NONE, RUNS, extend
from stagegrad._native.heap cimport Entry, pop, push

from stagegrad._native.arena import ENTRY


cdef int count_held_bytes(Graph graph, Labels labels) except -1:
    """Have the bridge count what waits from now on, but for the weights."""
    cdef int32_t index, node
    graph.bridge.count_held_bytes()
    for index in range(labels.target_arena.count):
        if labels.targets[index].role == ACCUMULATE:
            node = graph.slots[labels.targets[index].slot].node
            graph.bridge.exempt_leaf(graph.nodes[node].handle)
    return 0


@cython.final
cdef class HoldLimiter:
    """Holds the ready nodes of later stages during the first, and runs some early.

    `make_room()`, if given, returns a new limit. It is asked before any node runs early.
    """

    def __cinit__(self, Graph graph not None, limit, bint accumulates_early, make_room):
        self.graph = graph
        self.has_limit = limit is not None
        self.limit = min(limit, INT64_MAX) if self.has_limit else INT64_MAX
        self.accumulates_early = accumulates_early
        self.make_room = make_room
        self.candidates_arena = Arena(ENTRY, graph.node_arena.count)
        extend(self.candidates_arena, self.candidates_arena.capacity)
        self.candidates = Heap(<Entry*>self.candidates_arena.data, 0)

    cdef int take(self, int32_t index) except -1 nogil:
        """Take a node that is ready, unless it must wait for its stage. Return whether."""
        cdef NodeState* node = &self.graph.nodes[index]
        if node.duty != RUNS or node.whole == RUNS_EARLY or node.traits & cpp.IN_ORDER:
            return False
        # A leaf, or a view or a cast of one, that nobody watches.
        if self.accumulates_early and node.traits & cpp.STATELESS and not (
            self.graph.bridge.hooks(node.handle) & cpp.USER_HOOK
        ):
            self._run_early(index)
        # What a checkpoint keeps for it cannot be counted.
        elif self.has_recomputed and node.traits & cpp.HIDES_SAVED and node.done_through == NONE:
            self._run_early(index)
        else:
            push(&self.candidates, self._flops_per_kib(node), UINT32_MAX - node.turn, index)
        return True

    cdef int note_first_run(self, NodeState* node) except -1 nogil:
        if self.has_limit and not self.has_recomputed:
            self.has_recomputed = self.graph.bridge.hides_saved(node.handle)
        return 0

    cdef int keep_to_limit(self) except -1 nogil:
        """Run early the node with the fewest FLOPs per byte, if too many wait."""
        cdef uint64_t density
        cdef int32_t index
        if not self.has_limit or (self.due.size and self.due.entries[0].major == URGENT):
            return 0
        if self.make_room is not None and self._is_over_limit():
            with gil:
                self._ask_for_room()
        while self.candidates.size and self._is_over_limit():
            index = pop(&self.candidates)
            # Since it began to wait, others may have come to share its tensors.
            density = self._flops_per_kib(&self.graph.nodes[index])
            if self.candidates.size and density > self.candidates.entries[0].major:
                push(&self.candidates, density, UINT32_MAX - self.graph.nodes[index].turn, index)
            else:
                self._run_early(index)
                self.accumulates_early = True  # or its gradient would wait in its place
                break
        return 0

    cdef int _ask_for_room(self) except -1:
        cdef int64_t before = -1
        while before < self.limit and self._is_over_limit():
            before = self.limit
            self.limit = max(0, min(self.make_room(), INT64_MAX))
        return 0

    cdef int _is_over_limit(self) except -1 nogil:
        """The next node's gradient does not count yet: any backward pass would have it."""
        cdef double held = self.graph.bridge.held_bytes()
        cdef NodeState* following
        if held > self.limit and self.due.size:
            following = &self.graph.nodes[self.due.entries[0].node]
            held -= self.graph.bridge.bytes_held_for(following.handle)
        return held > self.limit

    cdef uint64_t _flops_per_kib(self, NodeState* node) except? 0 nogil:
        """Return the FLOPs that wait per KiB that is held for them."""
        cdef double held, flops = 0
        cdef int32_t i
        if not self.has_limit or node.traits & cpp.STATELESS:
            return 0
        for i in range(node.edge_count):
            if node.done_through < self.graph.edges[node.first_edge + i].stage < NEVER:
                flops += self.graph.bridge.flops(node.handle, node.traits, i)
        held = self.graph.bridge.bytes_held_for(node.handle)
        return <uint64_t>min(1e18, 1024 * flops / (1 + held))

    cdef void _run_early(self, int32_t index) noexcept nogil:
        self.graph.nodes[index].whole = RUNS_EARLY
        push(self.due, URGENT, self.graph.nodes[index].turn, index)
