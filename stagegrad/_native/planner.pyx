"""Taking the roots and the targets of a backward pass, and planning its stages."""

from libc.stdint cimport UINT64_MAX

from stagegrad._native cimport bridge as cpp
from stagegrad._native.arena cimport (
    ACCUMULATE,
    CAPTURE,
    NEVER,
    STOP,
    VISIT,
    NodeState,
    TargetState,
    extend,
)
from stagegrad._native.inspection cimport DESCRIBING, DISCOVERED


class ArgumentError(ValueError, RuntimeError):
    """A bad argument, for which torch's own functions raise a RuntimeError."""


cdef class Planner(Inspectable):
    """A backward pass until it is labelled. Its methods are in the order of their use."""

    def __cinit__(self):
        self.floor = UINT64_MAX

    cdef int32_t _slot_for(self, endpoint, name, Py_ssize_t index, bint is_target) except -1:
        cdef Link link
        cdef cpp.NodeFacts facts
        if type(endpoint) is tuple:
            link = self.bridge.anchor_node(endpoint[0])
            if not link.node:
                raise ArgumentError(f"{name(index)} is a node that is in no graph")
            facts = self.bridge.describe(link.node)
            if not 0 <= endpoint[1] < facts.slot_count:
                raise ArgumentError(
                    f"{name(index)} names output {endpoint[1]} of a node that has "
                    f"{facts.slot_count}"
                )
            link.slot = endpoint[1]
        else:
            link = self.bridge.anchor_tensor(endpoint, is_target)
            if not link.node:
                raise ArgumentError(f"{name(index)} does not require grad, or has no history")
        return self.graph.slot_for(link)

    cdef Link _link_to(self, int32_t slot) noexcept:
        cdef NodeState* node = &self.graph.nodes[self.graph.slots[slot].node]
        return Link(node.handle, slot - node.first_slot, True)

    def add_roots(self, list roots, name):
        """Take tensors or (node, index) pairs. `name(index)` names one in an error."""
        cdef int32_t slot, at
        self._move(DESCRIBING, DESCRIBING)
        for index, root in enumerate(roots):
            slot = self._slot_for(root, name, index, False)
            at = extend(self.graph.roots, 1)
            (<int32_t*>self.graph.roots.data)[at] = slot

    def seed_fault(self, int32_t index, root, seed):
        """Return why `seed` does not fit a root, or an empty string."""
        cdef Link link = self._link_to(self._root(index))
        return self.bridge.seed_fault(link, as_tensor(root), seed).decode()

    def add_stages(self, list targets, list ends, name, bint accumulate, bint stop):
        """Add a stage for each run of `targets` that ends at one of `ends`."""
        cdef Py_ssize_t index = 0
        cdef Py_ssize_t end
        cdef int32_t slot
        cdef NodeState* node
        cdef uint64_t depth
        cdef int role
        self._move(DESCRIBING, DESCRIBING)
        for end in ends:
            while index < min(end, len(targets)):
                slot = self._slot_for(targets[index], name, index, True)
                node = &self.graph.nodes[self.graph.slots[slot].node]
                role = STOP if stop else CAPTURE
                if node.traits & cpp.LEAF:
                    self.floor = 0
                    role = ACCUMULATE if accumulate else role
                else:
                    depth = self.bridge.describe(node.handle).topological_nr
                    if accumulate and self.mimics_torch and depth:
                        role = VISIT
                        depth -= 1  # a node that runs needs its edges
                    self.floor = min(self.floor, depth)
                self.labels.add_target(slot, self.labels.stage_count, role)
                index += 1
            self.labels.stage_count += 1

    def discover(self, bint whole):
        """Walk the graph, all of it if `whole`."""
        self._move(DISCOVERED if self.state == DISCOVERED else DESCRIBING, DISCOVERED)
        with nogil:
            self.graph.discover(0 if whole else self.floor)

    def set_traits(self, int32_t index, uint32_t traits):
        """Replace the traits of a node."""
        self._move(DISCOVERED, DISCOVERED)
        self._node(index).traits = traits
        self.graph.traits |= traits

    cdef int _label(
        self, uint32_t split_traits, bint rest, bint accumulate, bint stage_each
    ) except -1 nogil:
        self.labels.split_traits = split_traits
        # Once a weight pass yields a parameter, no node may be left that reads it.
        self.labels.latest_split = 0 if stage_each else NEVER
        if rest:
            self.labels.add_other_leaves(ACCUMULATE if accumulate else CAPTURE, stage_each)
        self._classify_nodes()
        if self.mimics_torch or self._has_hooked_target():
            self.labels.want_siblings()
        return self.labels.label()

    cdef int _classify_nodes(self) except -1 nogil:
        """Tell the bridge of custom nodes, and ask it which may not run twice."""
        cdef bint splits_all = self.labels.split_traits & cpp.BUILTIN
        cdef NodeState* node
        cdef int32_t index
        if not (splits_all or self.graph.traits & cpp.WRITES):
            return 0
        for index in range(self.graph.node_arena.count):
            node = &self.graph.nodes[index]
            if node.traits & cpp.WRITES:
                self.bridge.add_writer(node.handle)
            elif splits_all and node.edge_count > 1:
                if node.traits & (cpp.BUILTIN | cpp.HEAVY) == cpp.BUILTIN:
                    node.traits |= cpp.HIDES_SAVED * self.bridge.hides_saved(node.handle)
        return 0

    cdef bint _has_hooked_target(self) noexcept nogil:
        cdef TargetState* target
        cdef NodeState* node
        cdef int32_t index
        for index in range(self.labels.target_arena.count):
            target = &self.labels.targets[index]
            node = &self.graph.nodes[self.graph.slots[target.slot].node]
            if target.role == CAPTURE and not node.traits & cpp.LEAF:
                if self.bridge.hooks(node.handle):
                    return True
        return False
