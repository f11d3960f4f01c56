"""The stage loop, and the life of one backward pass."""

cimport cython
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_New
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t

from stagegrad._native cimport bridge as cpp
from stagegrad._native.arena cimport (
    ACCUMULATE,
    HOOKS_ONLY,
    RUNS_EARLY,
    IDLE,
    NEVER,
    NO_SPLITTER,
    NONE,
    POST_HOOKED,
    RUNS,
    Arena,
    EdgeState,
    NodeState,
    SlotState,
    TargetState,
    extend,
)
from stagegrad._native.bridge cimport Bridge, Run
from stagegrad._native.graph cimport Graph
from stagegrad._native.heap cimport Entry, Heap, pop, push
from stagegrad._native.inspection cimport CLOSED, DISCOVERED, PAUSED, RUNNING, cell_of
from stagegrad._native.labels cimport Labels, covered_by_run, feeds, heed_hooks
from stagegrad._native.planner cimport Planner, as_tensor
from stagegrad._native.hold_limit cimport IN_TURN, HoldLimiter, count_held_bytes

from stagegrad._native.arena import BYTE, ENTRY

LEAF = cpp.LEAF
BUILTIN = cpp.BUILTIN
HEAVY = cpp.HEAVY
PYTHON = cpp.PYTHON
WRAPS_PYTHON = cpp.WRAPS_PYTHON
REDUCED = cpp.REDUCED
SPLITTABLE = cpp.SPLITTABLE
IN_ORDER = cpp.IN_ORDER
REENTRANT = cpp.REENTRANT
TWO_PART = cpp.TWO_PART
DEFERS = cpp.DEFERS
WRITES = cpp.WRITES
POST_HOOKED_LEAF = cpp.POST_HOOKED_LEAF
NO_STAGE = NEVER
DUTY_RUNS = RUNS
ROLE_ACCUMULATE = ACCUMULATE
WHOLE_NO_SPLITTER = NO_SPLITTER
WHOLE_POST_HOOKED = POST_HOOKED

_translate_error = PyCapsule_New(
    <void*>cpp.translate_error, "stagegrad._core._translate_error", NULL
)

cdef Py_ssize_t open_passes = 0


def has_open_passes():
    """Whether some pass is planned, and neither finished nor closed."""
    return open_passes > 0


def is_node(candidate):
    """Whether `candidate` is an autograd node, built in or custom."""
    return cpp.is_node(candidate)


@cython.final
cdef class Backward(Planner):
    """One backward pass. Its methods are listed in the order of their use."""

    cdef int32_t next_target  # the first that has not been handed over
    cdef readonly int32_t running_node
    cdef int32_t horizon  # the last of the stages that are running

    # Ready nodes wait by (stage, turn), and move to `due` when their stage comes.
    # There only the turn counts, so stages that run together run as one would.
    cdef Heap waiting
    cdef Heap due
    cdef Arena waiting_arena
    cdef Arena due_arena
    cdef Arena wants

    cdef HoldLimiter limiter  # only while the first stage minds its memory
    cdef object hold_limit
    cdef bint accumulates_early
    cdef bint counts_bytes
    cdef public object make_room  # () -> a new limit, or None
    cdef int32_t fused_when_closed

    cdef bint fuse
    cdef bint allow_reentrant
    cdef bint is_open
    cdef bint in_task
    cdef bint always_in_task
    cdef bint graph_is_exposed
    cdef public object around  # (sequence_nr, last) -> context manager, or None
    cdef public object on_nested_pass  # (backward, [(handle, traits)]), or None
    cdef object trace  # (event, node name), or None

    def __cinit__(self, options, deferral, subclasses, hidden_tensors, plain_product):
        self.mimics_torch = options.mimics_torch
        cdef cpp.Settings settings = cpp.Settings(
            options.retain_graph,
            options.create_graph,
            not self.mimics_torch,
            options.seeds_are_stable,
            <PyObject*>deferral,
            <PyObject*>subclasses,
            <PyObject*>hidden_tensors,
            <PyObject*>plain_product,
        )
        self.bridge = cpp.make_bridge(settings)
        self.graph = Graph()
        self.graph.bridge = self.bridge
        self.labels = Labels(self.graph)
        self.fuse = options.fuse
        self.allow_reentrant = options.allow_reentrant
        self.accumulates_early = options.accumulates_early
        self.hold_limit = options.hold_limit
        self.horizon = NONE
        self.running_node = NONE

    def __dealloc__(self):
        self._free_bridge()

    def label(self, uint32_t split_traits, bint rest, bint accumulate, bint stage_each):
        """Plan the stages, after adding the other leaves as targets if `rest`."""
        global open_passes
        self._move(DISCOVERED, PAUSED)
        self.graph.end_walk()
        self.waiting_arena = Arena(ENTRY, self.graph.node_arena.count)
        self.due_arena = Arena(ENTRY, self.graph.node_arena.count)
        self.wants = Arena(BYTE, self.graph.widest + 1)
        for arena in self.waiting_arena, self.due_arena, self.wants:
            extend(arena, (<Arena>arena).capacity)
        self.waiting = Heap(<Entry*>self.waiting_arena.data, 0)
        self.due = Heap(<Entry*>self.due_arena.data, 0)
        with nogil:
            self.graph.assign_turns(self.due_arena)
            self._label(split_traits, rest, accumulate, stage_each)
        self.bridge.reserve_cells(self.graph.slot_arena.count)
        self.bridge.reserve_cells(self.labels.target_arena.count)
        open_passes += 1
        self.is_open = True

    def mark_input(self, tensor):
        """Have later stages read a copy of this tensor. None stands for one behind an edge."""
        self._move(PAUSED, PAUSED)
        self.bridge.mark_input(tensor)

    def seed(self, int32_t index, root, seed, around):
        """Start a root's gradient on its way, inside `around(seed, sequence_nr, False)`."""
        cdef int32_t slot = self._root(index)
        self._move(PAUSED, PAUSED)
        self.bridge.begin_seed(seed)
        if around is None:
            self._seed(slot, root, seed)
        else:
            with around(seed, sequence_nr_of(self._node(self.graph.slots[slot].node)), False):
                self._seed(slot, root, seed)
        self.bridge.end_seed()

    cdef int _seed(self, int32_t slot, root, seed) except -1:
        if self.graph.slots[slot].stage != NEVER:
            self.bridge.seed(
                self._link_to(slot),
                as_tensor(root),
                seed,
                slot,
                self._held_until(slot),
            )
            self._arrive(slot)
        return 0

    # ---- Running

    def advance(self, int32_t stages, bint collect, trace):
        """Run the next `stages` stages as one.

        Return a list of their targets' gradients, which is empty unless `collect`.
        After an error or the last stage, the pass is closed.
        """
        cdef int32_t first_target = self.next_target
        cdef bint final = stages == self.labels.stage_count - self.next_stage
        if self.state == PAUSED and not 0 < stages <= self.stages_left:
            raise ValueError(f"cannot run {stages} of {self.stages_left} stages")
        self._move(PAUSED, RUNNING)
        self.running_thread = PyThread_get_thread_ident()
        self.horizon = self.next_stage + stages - 1
        self.trace = trace
        try:
            with nogil:
                self.bridge.run_stage(run_stage, <void*>self, self.horizon, final)
            self.next_stage += stages
            return self._collect(first_target) if collect else []
        except StopIteration as error:
            final = True
            if self.mimics_torch:
                raise
            # It would end the caller's loop as if all had gone well (PEP 479).
            raise RuntimeError("a backward or a hook raised StopIteration") from error
        except BaseException:
            final = True
            raise
        finally:
            self._move(RUNNING, PAUSED)
            if final:
                self.close()

    cdef int _run_stage(self) except -1 nogil:
        cdef TargetState* target
        cdef int32_t index, stage
        cdef bint leaves_work = (
            self.next_stage == 0 and self.horizon < self.labels.stage_count - 1
        )
        cdef bint hides = leaves_work and self._watch_saved()
        if leaves_work and (self.hold_limit is not None or self.accumulates_early):
            with gil:
                self._begin_limiting()
        while self.waiting.size and self.waiting.entries[0].major <= <uint64_t>self.horizon:
            self._push(pop(&self.waiting))
        self.always_in_task = self.bridge.stage_needs_task() or self.around is not None
        self._drain()
        # What is left needs a graph task. A stage with nothing left saves the cost.
        if self.due.size or (
            self.horizon == self.labels.stage_count - 1 and self.bridge.has_callbacks()
        ):
            self.bridge.run_in_task(drain_in_task, <void*>self, self.allow_reentrant)
        if self.limiter is not None:
            with gil:
                self._end_limiting()
        if hides:
            with gil:
                for index, stage in self.labels.leaves_under_checkpoints():
                    self.bridge.watch_leaf(self.graph.nodes[index].handle, stage)
        for index in range(self.next_target, self.labels.target_arena.count):
            target = &self.labels.targets[index]
            if target.stage > self.horizon:
                break
            if target.role != ACCUMULATE:
                self.bridge.hand_over(self._handle_of(target.slot), cell_of(self.graph, index))
            elif self.labels.latest_split == 0 and self.horizon < self.labels.stage_count - 1:
                self.bridge.release_weight(self._handle_of(target.slot))
            self.next_target += 1
        return 0

    cdef int _watch_saved(self) except -1 nogil:
        """Watch what the nodes of later stages have saved. Return whether one hides some."""
        cdef bint hides = False
        cdef NodeState* node
        cdef int32_t index
        for index in range(self.graph.node_arena.count):
            node = &self.graph.nodes[index]
            if self.horizon < node.first_stage < NEVER and not node.traits & cpp.STATELESS:
                if self.bridge.watch_saved(node.handle, node.last_stage):
                    node.traits |= cpp.HIDES_SAVED
                    hides = True
        return hides

    cdef int _drain(self) except -1 nogil:
        """Run the nodes that are due, up to the first that needs a missing task."""
        cdef NodeState* node
        cdef uint32_t hooks
        while True:
            if self.limiter is not None:
                self.limiter.keep_to_limit()
            if not self.due.size:
                break
            node = &self.graph.nodes[self.due.entries[0].node]
            hooks = self.bridge.hooks(node.handle)
            if not self.in_task and self._needs_task(node, hooks):
                break
            if hooks or (self.in_task and node.traits & (cpp.PYTHON | cpp.WRAPS_PYTHON)):
                self._expose_graph()
            self.running_node = pop(&self.due)
            if node.duty == HOOKS_ONLY:
                self._finish_target(node, hooks)
            else:
                self._run(node, hooks)
            self.bridge.check_interrupt()
        return 0

    cdef inline bint _needs_task(self, NodeState* node, uint32_t hooks) noexcept nogil:
        if hooks or node.duty == HOOKS_ONLY:
            return hooks != 0
        # A heavy node's later runs use operands that are already unpacked.
        return self.always_in_task or not (
            node.traits & cpp.STATELESS
            or (node.traits & cpp.HEAVY and node.done_through != NONE)
        )

    cdef int _expose_graph(self) except -1 nogil:
        """Tell the task which nodes will run, the first time Python might ask."""
        cdef int32_t index
        if not self.graph_is_exposed:
            self.graph_is_exposed = True
            for index in range(self.graph.node_arena.count):
                if self.graph.nodes[index].duty != IDLE and (
                    self.graph.nodes[index].turn != NONE
                ):
                    self.bridge.will_execute(self.graph.nodes[index].handle)
        return 0

    cdef int _run(self, NodeState* node, uint32_t hooks) except -1 nogil:
        cdef EdgeState* edges = self.graph.edges + max(node.first_edge, 0)
        cdef uint8_t* wants = <uint8_t*>self.wants.data
        cdef bint first = node.done_through == NONE
        cdef int32_t next_stage = NEVER
        cdef int32_t i, stage, through
        cdef Run run
        if first and self.limiter is not None:
            self.limiter.note_first_run(node)
        heed_hooks(node, hooks)
        through = covered_by_run(node, self.horizon)
        for i in range(node.edge_count):
            stage = edges[i].stage
            if stage == NEVER or stage <= node.done_through:
                wants[i] = cpp.UNWANTED
            elif stage > through:
                wants[i] = cpp.LATER
                next_stage = min(next_stage, stage)
            elif self.fuse and stage > 0 and (stage <= self.horizon or node.whole == RUNS_EARLY):
                wants[i] = cpp.NOW_OR_FUSED
            else:
                wants[i] = cpp.NOW
            if wants[i] >= cpp.NOW:
                cpp.prefetch(self._handle_of(edges[i].slot))
        if self.due.size:
            cpp.prefetch(self.graph.nodes[self.due.entries[0].node].handle)
        # DDP counts on its hook in the leaf's own stage.
        if node.traits & cpp.REDUCED and node.stage > self.horizon:
            next_stage = node.stage
        run = Run(
            node.handle,
            node.traits,
            node.first_slot,
            node.last_stage,
            &node.stash,
            wants,
            first,
            next_stage == NEVER,
        )
        self.bridge.prepare_stream(node.handle)
        if self.around is None and self.trace is None:
            self._evaluate(node, &run)
        else:
            with gil:
                self._evaluate_watched(node, &run)
        node.done_through = NEVER - 1 if run.last else min(through, self.horizon)
        node.stage = NEVER if run.last else next_stage
        if not run.last:
            self._push(self.running_node)
        return 0

    cdef int _evaluate(self, NodeState* node, Run* run) except -1 nogil:
        cdef int32_t i, slot
        self.bridge.run(run[0])
        if not node.traits & cpp.LEAF and self.bridge.ran_nested_pass():
            with gil:
                self._report_nested_pass()
        for i in range(node.edge_count):
            if run.wants[i] >= cpp.NOW:
                slot = self.graph.edges[node.first_edge + i].slot
                self.bridge.deliver(
                    i, self._handle_of(slot), slot, self._held_until(slot)
                )
                self._arrive(slot)
        self.bridge.drop_outputs()
        return 0

    cdef int _report_nested_pass(self) except -1:
        nodes = self.bridge.take_nested_nodes()
        self.graph.traits |= cpp.REENTRANT
        if self.on_nested_pass is not None:
            self.on_nested_pass(self, nodes)
        return 0

    cdef int _evaluate_watched(self, NodeState* node, Run* run) except -1:
        if self.trace is not None:
            name = self.bridge.name(node.handle)
            self.trace("accumulate" if node.traits & cpp.LEAF else "run", name)
        if self.around is None:
            with nogil:
                self._evaluate(node, run)
        else:
            with self.around(sequence_nr_of(node), run.last):
                with nogil:
                    self._evaluate(node, run)
        if self.trace is not None:
            self._trace_after(node, run, name)
        return 0

    cdef int _trace_after(self, NodeState* node, Run* run, name) except -1:
        cdef int32_t i, slot
        for i in range(node.edge_count):
            if run.wants[i] >= cpp.NOW:
                slot = self.graph.edges[node.first_edge + i].slot
                self.trace("add into", self.bridge.name(self._handle_of(slot)))
        if run.last:
            self.trace("release", name)
        return 0

    cdef int _arrive(self, int32_t index) except -1 nogil:
        """Count one gradient into a slot, and pass the slot on once it is whole."""
        cdef SlotState* slot = &self.graph.slots[index]
        cdef NodeState* node = &self.graph.nodes[slot.node]
        slot.pending -= 1
        if slot.pending:
            return 0
        if node.duty != HOOKS_ONLY:
            self._capture(index)
        if feeds(slot, node):
            node.pending -= 1
            if node.pending == 0:
                self._push(slot.node)
        else:
            self.bridge.drop(index)
        return 0

    cdef inline int _push(self, int32_t index) except -1 nogil:
        cdef NodeState* node = &self.graph.nodes[index]
        if node.stage <= self.horizon:
            push(&self.due, IN_TURN, node.turn, index)
        elif self.limiter is None or not self.limiter.take(index):
            push(&self.waiting, node.stage, node.turn, index)
        return 0

    cdef int _finish_target(self, NodeState* node, uint32_t hooks) except -1 nogil:
        cdef int32_t slot
        cdef bint stops = False
        if hooks:
            for slot in range(node.first_slot, node.first_slot + node.slot_count):
                stops |= self.graph.slots[slot].stops
            self.bridge.prepare_stream(node.handle)
            self.bridge.run_tensor_hooks(node.handle, node.first_slot, not stops)
        for slot in range(node.first_slot, node.first_slot + node.slot_count):
            self._capture(slot)
            self.bridge.drop(slot)
        node.stage = NEVER
        return 0

    cdef inline int _capture(self, int32_t slot) except -1 nogil:
        cdef int32_t target = self.graph.slots[slot].first_target
        while target != NONE:
            self.bridge.share(
                self._handle_of(slot),
                slot,
                cell_of(self.graph, target),
                self.labels.targets[target].stage,
            )
            target = self.labels.targets[target].next
        return 0

    cdef list _collect(self, int32_t first_target):
        cdef list gradients = []
        cdef TargetState* target
        cdef NodeState* node
        cdef int32_t index
        for index in range(first_target, self.next_target):
            target = &self.labels.targets[index]
            node = &self.graph.nodes[self.graph.slots[target.slot].node]
            if target.role != ACCUMULATE:
                gradients.append(self.bridge.wrap_cell(cell_of(self.graph, index)))
                self.bridge.drop(cell_of(self.graph, index))
            # A reentrant checkpoint reaches leaves that the graph does not show.
            elif node.turn != NONE or self.graph.traits & cpp.REENTRANT:
                gradients.append(self.bridge.wrap_leaf_grad(node.handle))
            else:
                gradients.append(None)
        return gradients

    cdef inline int32_t _held_until(self, int32_t index) noexcept nogil:
        cdef SlotState* slot = &self.graph.slots[index]
        cdef NodeState* node = &self.graph.nodes[slot.node]
        return node.last_stage if feeds(slot, node) else slot.stage

    cdef inline uint64_t _handle_of(self, int32_t slot) noexcept nogil:
        return self.graph.nodes[self.graph.slots[slot].node].handle

    # ---- Memory

    cdef int _begin_limiting(self) except -1:
        self.limiter = HoldLimiter(
            self.graph, self.hold_limit, self.accumulates_early, self.make_room
        )
        self.limiter.due = &self.due
        if self.limiter.has_limit:
            self._count_bytes()
        # Those that the limiter does not take go back on the heap.
        for index in [pop(&self.waiting) for _ in range(self.waiting.size)]:
            self._push(index)
        return 0

    cdef int _end_limiting(self) except -1:
        cdef HoldLimiter limiter = self.limiter
        self.limiter = None
        while limiter.candidates.size:
            self._push(pop(&limiter.candidates))
        return 0

    cdef int _count_bytes(self) except -1:
        if not self.counts_bytes:
            count_held_bytes(self.graph, self.labels)
            self.counts_bytes = True
        return 0

    @property
    def held_bytes(self):
        """What waits for the stages after the first, but for weights."""
        if self.state == CLOSED:
            return 0
        self._check_readable()
        self._count_bytes()
        return self.bridge.held_bytes()

    @property
    def fused_count(self):
        """How many matmuls have added straight into `.grad`."""
        return self.bridge.fused_count() if self.bridge else self.fused_when_closed

    # ---- Ending

    def close(self):
        """Free every node and tensor. Closing twice is harmless."""
        if self.state != CLOSED:
            self._move(PAUSED if self.state == RUNNING else self.state, CLOSED)
            self._free_bridge()
            self.around = self.trace = self.make_room = self.on_nested_pass = None
            self.graph = self.labels = self.limiter = None
            self.waiting_arena = self.due_arena = self.wants = None

    cdef void _free_bridge(self) noexcept:
        global open_passes
        cdef Bridge* bridge = self.bridge
        open_passes -= self.is_open
        self.is_open = False
        self.fused_when_closed = bridge.fused_count() if bridge else self.fused_when_closed
        self.bridge = NULL
        with nogil:
            del bridge

    @property
    def arena_bytes(self):
        """The size of all the arenas, with their spare room."""
        self._check_readable()
        graph = self.graph
        arenas = (
            graph.node_arena, graph.slot_arena, graph.edge_arena, graph.roots,
            graph.order, self.labels.target_arena,
            self.waiting_arena, self.due_arena, self.wants,
        )
        return sum([arena.array.nbytes for arena in arenas if arena is not None])


cdef int run_stage(void* backward) except -1 nogil:
    return (<Backward>backward)._run_stage()


cdef int drain_in_task(void* backward) except -1 nogil:
    (<Backward>backward).in_task = True
    (<Backward>backward)._drain()
    (<Backward>backward).in_task = False
    return 0


cdef object sequence_nr_of(NodeState* node):
    return None if node.traits & cpp.LEAF else node.sequence_nr
