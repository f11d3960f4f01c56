// What the Cython modules see of torch. This header includes none of torch's,
// so a change to a .pyx file recompiles in seconds.
#pragma once

#include <Python.h>

#include <cstdint>
#include <string>

namespace stagegrad {

// The address of a torch Node. The bridge owns the roots and the targets, and
// they own every other node, because the graph's edges are never edited.
using Handle = uintptr_t;

// What a node is. The four from SPLITTABLE on are given by the registry of
// Python Functions, _engine/functions.py.
enum Trait : uint32_t {
  LEAF = 1 << 0,      // an AccumulateGrad
  BUILTIN = 1 << 1,   // generated from torch's derivative formulas
  HEAVY = 1 << 2,     // a matmul or convolution: see nodes/formulas.h
  STATELESS = 1 << 3, // has one edge and saves no tensor: needs no graph task
  PYTHON = 1 << 4,    // an autograd.Function
  WRAPS_PYTHON = 1 << 5,   // an autograd.Function applied in place to a view
  TENSOR_HOOKED = 1 << 6,  // a tensor that it made had a hook when planned
  REDUCED = 1 << 7,        // a leaf that DistributedDataParallel watches
  BIAS_FOLLOWS = 1 << 8,   // a convolution: its bias comes with its weight
  WEIGHT_FOLLOWS = 1 << 9, // ... and its kernel cannot make the bias alone
  SPLITTABLE = 1 << 10,    // declared with @splittable
  IN_ORDER = 1 << 11,      // declared with @in_order
  REENTRANT = 1 << 12,     // a reentrant checkpoint
  TWO_PART = 1 << 13,      // runs once, and leaves placeholders
  WRITES = 1 << 14, // custom code: see Note [Raw writes]. A rule may clear it.
  FROZEN = 1 << 15, // a leaf that did not require grad when planned
  HIDES_SAVED = 1 << 16, // a checkpoint or an offloader may hold its tensors
  POST_HOOKED_LEAF = 1 << 17, // by something other than DDP, such as FSDP1
  DEFERS = 1 << 18, // a TWO_PART node that was declared with defer_matmuls
};

// A reducer's hook is a post-hook, but not a USER_HOOK.
enum HookBit : uint32_t { ANY_HOOK = 1, POST_HOOK = 2, USER_HOOK = 4 };

// What one run does about one outgoing edge.
enum Want : uint8_t { UNWANTED, LATER, NOW, NOW_OR_FUSED };

struct NodeFacts {
  uint64_t sequence_nr;
  uint64_t topological_nr;
  uint32_t slot_count;
  uint32_t traits;
};

// One input slot of a node; `node` is 0 where no gradient flows.
struct Link {
  Handle node;
  uint32_t slot;
  bool shared; // false if nothing else refers to the node
};

struct Run {
  Handle node;
  uint32_t traits;
  int32_t first_slot; // its incoming gradients are in the cells from here on
  int32_t last_stage; // the stage of its last run
  int32_t* stash;     // first cell of what it keeps between runs, or -1
  uint8_t* wants;     // a Want per edge; a post-hook turns LATER into NOW
  bool first;
  bool last; // a post-hook turns this on
};

// Starts loading a node that is about to be read. A backward pass touches each
// node a few times, far apart, so on small tensors cache misses are much of our
// own time. Hooks and input metadata lie within this many bytes.
inline void prefetch(Handle node) noexcept {
  constexpr uintptr_t kNodeBytes = 512, kLineBytes = 64;
  for (uintptr_t offset = 0; offset < kNodeBytes; offset += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(node + offset));
  }
}

struct Settings {
  bool retain_graph;
  bool create_graph;
  bool guarded; // false where the pass must do no more than torch's does
  bool buffers_are_stable;  // the caller leaves its seeds and inputs alone
  PyObject* deferral;       // makes the object that parts a TWO_PART node: see
                            // split/regions.h
  PyObject* subclasses;     // the module _torch/subclasses.py
  PyObject* hidden_tensors; // the function of _torch/checkpoints.py
  PyObject* plain_product;  // the function of _engine/functions.py
};

// Returns -1 with a Python exception set, or 0.
using Body = int (*)(void*);

// Owns the nodes and the tensors of one backward pass. Tensors lie in numbered
// cells, each held until a given stage. Methods need the GIL only where they
// take or return Python objects.
class Bridge {
public:
  virtual ~Bridge() = default;

  // Reading the graph.
  virtual Link anchor_tensor(PyObject* tensor, bool is_target) = 0;
  virtual Link anchor_node(PyObject* node) = 0;
  virtual NodeFacts describe(Handle node) noexcept = 0;
  // 0 for a node at or below the topological number `floor`.
  virtual uint32_t edge_count(Handle node, uint64_t floor) noexcept = 0;
  virtual Link follow(Handle node, uint32_t edge) noexcept = 0;
  virtual uint32_t hooks(Handle node) noexcept = 0;
  // A bit for each edge of a HEAVY node whose gradient reads an operand.
  virtual uint32_t operand_edges(Handle node) noexcept = 0;
  virtual bool hides_saved(Handle node) = 0;

  // Python objects. These return null with a Python exception set.
  virtual PyObject* name(Handle node) noexcept = 0;
  virtual PyObject* wrap_node(Handle node) noexcept = 0;
  virtual PyObject* wrap_function(Handle node) noexcept = 0;
  virtual PyObject* wrap_leaf(Handle node) noexcept = 0;
  virtual PyObject* wrap_leaf_grad(Handle node) noexcept = 0;
  virtual PyObject* wrap_cell(int32_t cell) noexcept = 0;
  virtual PyObject* describe_operands(Handle node, uint32_t traits,
                                      int32_t stash) noexcept = 0;
  // For a node that has run under a tape: why some of its work could not wait,
  // the operator to blame, and the FLOPs that wait per edge. Otherwise None.
  virtual PyObject* describe_deferral(Handle node) noexcept = 0;
  // Each saved tensor, and then None if some are hidden.
  virtual PyObject* describe_saved(Handle node) noexcept = 0;

  // Seeding. `root` is a Tensor or None, and so is `seed`.
  virtual void reserve_cells(int32_t count) = 0;
  virtual std::string seed_fault(Link link, PyObject* root, PyObject* seed) = 0;
  // These two bracket `seed`, outside any context that switches streams.
  virtual void begin_seed(PyObject* seed) = 0;
  virtual void end_seed() = 0;
  virtual void seed(Link link, PyObject* root, PyObject* seed, int32_t cell,
                    int32_t until) = 0;

  // Stages. `run_stage` calls `body` for the work of the stages up to
  // `horizon`; `body` calls `run_in_task` once it needs a graph task.
  virtual void run_stage(Body body, void* argument, int32_t horizon,
                         bool final) = 0;
  virtual void run_in_task(Body body, void* argument, bool allow_reentrant) = 0;
  virtual bool stage_needs_task() noexcept = 0;
  virtual bool has_callbacks() noexcept = 0;
  virtual void will_execute(Handle node) = 0;
  virtual void check_interrupt() = 0;

  // Nodes. `run` leaves its outputs in the bridge for `deliver`.
  virtual void prepare_stream(Handle node) = 0;
  virtual void run(Run& run) = 0;
  virtual void deliver(uint32_t edge, Handle consumer, int32_t cell,
                       int32_t until) = 0;
  virtual void drop_outputs() noexcept = 0;
  virtual void run_tensor_hooks(Handle node, int32_t first_slot,
                                bool retain_grad) = 0;

  // Guards: see held/write_guard.h, held/saved_guards.h and
  // exec/nested_passes.h. `watch_saved` returns what `hides_saved` would.
  virtual void add_writer(Handle node) = 0;
  virtual void mark_input(PyObject* tensor_or_none) = 0;
  virtual bool watch_saved(Handle node, int32_t until) = 0;
  virtual void watch_leaf(Handle node, int32_t stage) = 0;
  virtual void release_weight(Handle leaf) = 0;
  virtual bool ran_nested_pass() noexcept = 0;
  virtual PyObject* take_nested_nodes() noexcept = 0;

  // What waits for later stages. The first of these starts the counting.
  virtual void count_held_bytes() = 0;
  virtual void exempt_leaf(Handle node) = 0;
  virtual int64_t held_bytes() = 0;
  virtual double bytes_held_for(Handle node) = 0;
  virtual double flops(Handle node, uint32_t traits, uint32_t edge) = 0;
  virtual int32_t fused_count() noexcept = 0;

  // Targets.
  virtual void share(Handle node, int32_t from, int32_t to, int32_t until) = 0;
  virtual void drop(int32_t cell) noexcept = 0;
  virtual void hand_over(Handle node, int32_t cell) = 0;
};

Bridge* make_bridge(const Settings& settings);

bool is_node(PyObject* object) noexcept;

// Turns the C++ exception in flight into the Python exception that it stands
// for.
void translate_error();

// Cython calls this with the GIL held. Only the core links the bridge, so it
// offers `translate_error` to the other modules in a capsule.
inline void raise_python_error() {
  static void* translate = nullptr;
  if (!translate) {
    PyObject *type, *value, *traceback; // of an error that is already pending
    PyErr_Fetch(&type, &value, &traceback);
    translate = PyCapsule_Import("stagegrad._core._translate_error", 0);
    if (!translate) {
      return;
    }
    PyErr_Restore(type, value, traceback);
  }
  reinterpret_cast<void (*)()>(translate)();
}

} // namespace stagegrad
