# Declarations of the C++ side. csrc/bridge.h says what each one means.

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libcpp cimport bool as flag
from libcpp.string cimport string


cdef extern from "<csrc/bridge.h>" namespace "stagegrad":
    void translate_error()
    void raise_python_error()
    flag is_node(object candidate) noexcept


cdef extern from "<csrc/bridge.h>" namespace "stagegrad" nogil:
    ctypedef uintptr_t Handle
    ctypedef int (*Body)(void*) except -1 nogil

    enum Trait:
        LEAF
        BUILTIN
        HEAVY
        STATELESS
        PYTHON
        WRAPS_PYTHON
        TENSOR_HOOKED
        REDUCED
        BIAS_FOLLOWS
        WEIGHT_FOLLOWS
        SPLITTABLE
        IN_ORDER
        REENTRANT
        TWO_PART
        WRITES
        HIDES_SAVED
        POST_HOOKED_LEAF
        DEFERS

    enum HookBit:
        ANY_HOOK
        POST_HOOK
        USER_HOOK

    enum Want:
        UNWANTED
        LATER
        NOW
        NOW_OR_FUSED

    struct NodeFacts:
        uint64_t sequence_nr
        uint64_t topological_nr
        uint32_t slot_count
        uint32_t traits

    struct Link:
        Handle node
        uint32_t slot
        flag shared

    struct Run:
        Handle node
        uint32_t traits
        int32_t first_slot
        int32_t last_stage
        int32_t* stash
        uint8_t* wants
        flag first
        flag last

    struct Settings:
        flag retain_graph
        flag create_graph
        flag guarded
        flag buffers_are_stable
        PyObject* deferral
        PyObject* subclasses
        PyObject* hidden_tensors
        PyObject* plain_product

    void prefetch(Handle node) noexcept

    cppclass Bridge:
        Link anchor_tensor(object tensor, flag is_target) except +raise_python_error
        Link anchor_node(object node) except +raise_python_error
        NodeFacts describe(Handle node) noexcept
        uint32_t edge_count(Handle node, uint64_t floor) noexcept
        Link follow(Handle node, uint32_t edge) noexcept
        uint32_t hooks(Handle node) noexcept
        uint32_t operand_edges(Handle node) noexcept
        flag hides_saved(Handle node) except +raise_python_error

        object name(Handle node)
        object wrap_node(Handle node)
        object wrap_function(Handle node)
        object wrap_leaf(Handle node)
        object wrap_leaf_grad(Handle node)
        object wrap_cell(int32_t cell)
        object describe_operands(Handle node, uint32_t traits, int32_t stash)
        object describe_deferral(Handle node)
        object describe_saved(Handle node)

        void reserve_cells(int32_t count) except +raise_python_error
        string seed_fault(
            Link link, object root, object seed
        ) except +raise_python_error
        void begin_seed(object seed) except +raise_python_error
        void end_seed() except +raise_python_error
        void seed(
            Link link,
            object root,
            object seed,
            int32_t cell,
            int32_t until,
        ) except +raise_python_error

        void run_stage(
            Body body, void* argument, int32_t horizon, flag final
        ) except +raise_python_error
        void run_in_task(
            Body body, void* argument, flag allow_reentrant
        ) except +raise_python_error
        flag stage_needs_task() noexcept
        flag has_callbacks() noexcept
        void will_execute(Handle node) except +raise_python_error
        void check_interrupt() except +raise_python_error

        void prepare_stream(Handle node) except +raise_python_error
        void run(Run& run) except +raise_python_error
        void deliver(
            uint32_t edge, Handle consumer, int32_t cell, int32_t until
        ) except +raise_python_error
        void drop_outputs() noexcept
        void run_tensor_hooks(
            Handle node, int32_t first_slot, flag retain_grad
        ) except +raise_python_error

        void add_writer(Handle node) except +raise_python_error
        void mark_input(object tensor) except +raise_python_error
        flag watch_saved(Handle node, int32_t until) except +raise_python_error
        void watch_leaf(Handle node, int32_t stage) except +raise_python_error
        void release_weight(Handle leaf) except +raise_python_error
        flag ran_nested_pass() noexcept
        object take_nested_nodes()

        void count_held_bytes() except +raise_python_error
        void exempt_leaf(Handle node) except +raise_python_error
        int64_t held_bytes() except +raise_python_error
        double bytes_held_for(Handle node) except +raise_python_error
        double flops(Handle node, uint32_t traits, uint32_t edge) except +raise_python_error
        int32_t fused_count() noexcept

        void share(
            Handle node, int32_t source, int32_t cell, int32_t until
        ) except +raise_python_error
        void drop(int32_t cell) noexcept
        void hand_over(Handle node, int32_t cell) except +raise_python_error

    Bridge* make_bridge(Settings& settings) except +raise_python_error
