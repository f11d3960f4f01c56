// The bridge's entry points. This is the only translation unit, so torch's
// headers are compiled once.
#include "base/modes.h"
#include "nodes/flops.h"
#include "runner.h"

namespace stagegrad {
namespace {

class TorchBridge final : public Bridge {
public:
  explicit TorchBridge(const Settings& settings)
      : create_graph_(settings.create_graph), shelf_(settings.subclasses),
        runner_(shelf_, streams_, task_, settings) {}

  Link anchor_tensor(PyObject* object, bool is_target) override {
    const Tensor tensor = unwrap(object);
    Edge edge = autograd::impl::gradient_edge(tensor);
    // A view made under no_grad requires grad, but no root can reach it.
    if (!edge.is_valid() && is_target && tensor.requires_grad()) {
      edge = Edge(make_node<Sink>(), 0);
    }
    return anchor(std::move(edge.function), edge.input_nr);
  }

  Link anchor_node(PyObject* node) override {
    TORCH_CHECK_TYPE(is_node(node), "expected an autograd Node");
    if (autograd::THPCppFunction_Check(node)) {
      return anchor(reinterpret_cast<autograd::THPCppFunction*>(node)->cdata,
                    0);
    }
    return anchor(strengthen(reinterpret_cast<THPFunction*>(node)->cdata), 0);
  }

  NodeFacts describe(Handle handle) noexcept override {
    Node& node = node_at(handle);
    return {node.sequence_nr(), node.topological_nr(), node.num_inputs(),
            traits_of(node)};
  }

  uint32_t edge_count(Handle handle, uint64_t floor) noexcept override {
    const Node& node = node_at(handle);
    for (const Edge& edge : node.next_edges()) {
      prefetch(handle_of(edge.function.get()));
    }
    return node.topological_nr() > floor ? node.num_outputs() : 0;
  }

  Link follow(Handle node, uint32_t index) noexcept override {
    const Edge& edge = node_at(node).next_edge(index);
    return {handle_of(edge.function.get()), edge.input_nr,
            edge.function.use_count() > 1};
  }

  uint32_t hooks(Handle node) noexcept override {
    return hooks_of(node_at(node));
  }

  uint32_t operand_edges(Handle node) noexcept override {
    return Kinds::of(node_at(node)).formula->operand_edges();
  }

  bool hides_saved(Handle node) override {
    return SavedList(node_at(node)).hides_some();
  }

  PyObject* name(Handle node) noexcept override {
    return to_python([&] {
      return own(PyUnicode_FromString(node_at(node).name().c_str()));
    });
  }

  PyObject* wrap_node(Handle node) noexcept override {
    return to_python([&] { return PythonViews::of(node_at(node)); });
  }

  PyObject* wrap_function(Handle node) noexcept override {
    return to_python([&] { return PythonViews::of(unwrapped(node_at(node))); });
  }

  PyObject* wrap_leaf(Handle node) noexcept override {
    return to_python([&] { return wrap(variable_of(node_at(node))); });
  }

  PyObject* wrap_leaf_grad(Handle node) noexcept override {
    return to_python([&] { return wrap(variable_of(node_at(node)).grad()); });
  }

  PyObject* wrap_cell(int32_t cell) noexcept override {
    return to_python([&] { return wrap(shelf_.peek(cell)); });
  }

  PyObject* describe_operands(Handle node, uint32_t traits,
                              int32_t stash) noexcept override {
    return to_python([&] {
      Object list = own(PyList_New(0));
      if (const Splitter* splitter = runner_.splitter_for(traits)) {
        for (const auto& held : splitter->operands(node_at(node), stash)) {
          append(list, own(Py_BuildValue(
                           "OIO", wrap(held.tensor).get(), held.use.readers,
                           held.use.always_shape ? Py_True : Py_False)));
        }
      }
      return list;
    });
  }

  PyObject* describe_deferral(Handle node) noexcept override {
    return to_python([&] {
      const auto* outcome = runner_.matmuls.outcome(node_at(node));
      if (!outcome) {
        return own(Py_NewRef(Py_None));
      }
      const Object flops = own(PyList_New(0));
      for (const double count : outcome->flops) {
        append(flops, own(PyLong_FromDouble(count)));
      }
      return own(Py_BuildValue("zsO", outcome->cause.kind,
                               outcome->cause.culprit.c_str(), flops.get()));
    });
  }

  PyObject* describe_saved(Handle node) noexcept override {
    return to_python([&] {
      const SavedList saved(node_at(node));
      Tensors tensors;
      for (const SavedVariable* variable : saved.variables) {
        if (const auto raw = variable->get_raw_data(); raw && raw->defined()) {
          tensors.push_back(*raw);
        }
      }
      tensors.resize(tensors.size() + saved.hides_some());
      return wrap(tensors);
    });
  }

  void reserve_cells(int32_t count) override { shelf_.add_cells(count); }

  std::string seed_fault(Link link, PyObject* root, PyObject* seed) override {
    return stagegrad::seed_fault(node_at(link.node).input_metadata(link.slot),
                                 unwrap(root), unwrap(seed));
  }

  void begin_seed(PyObject* given) override {
    seed_stream_ =
        given == Py_None ? std::nullopt : streams_.current_for(unwrap(given));
  }

  void end_seed() override { streams_.join(); }

  void seed(Link link, PyObject* root, PyObject* given, int32_t cell,
            int32_t until) override {
    Node& node = node_at(link.node);
    const auto& slot = node.input_metadata(link.slot);
    const BackwardMode mode(create_graph_);
    Tensors seeds{unwrap(given)};
    Tensor& seed = seeds[0];
    streams_.await(seed_stream_);
    if (!seed.defined()) {
      seed = root != Py_None ? at::ones_like(unwrap(root))
                             : slot.zeros_like().fill_(1);
    } else if (seed.is_inference()) {
      seed = shelf_.copy(seed); // it has no version to watch
    } else {
      runner_.write_guard.mark_seed(seed);
    }
    if (!already_fits(seed, slot)) {
      autograd::validate_outputs(
          {Edge(node.getptr(), link.slot)}, seeds,
          [](const std::string& fault) { return fault; });
    }
    const OptionalStream producer =
        seed.is_same(unwrap(given)) ? seed_stream_ : streams_.current_for(seed);
    runner_.add(std::move(seed), producer, node, cell, until);
  }

  void run_stage(Body body, void* argument, int32_t horizon,
                 bool final) override {
    torch::PyWarningHandler warnings;
    try {
      RECORD_FUNCTION(c10::str("stagegrad::stage ", horizon),
                      c10::ArrayRef<const c10::IValue>());
      const BackwardMode mode(create_graph_);
      final_ = final;
      shelf_.begin_stage(horizon, final);
      interrupts_.restart();
      runner_.begin_stage();
      leaves_.check_through(horizon);
      call_body(body, argument);
      runner_.write_guard.end_stage();
      streams_.join();
    } catch (...) {
      warnings.set_in_exception();
      streams_.join_after_error();
      throw;
    }
  }

  void run_in_task(Body body, void* argument, bool allow_reentrant) override {
    task_.run(
        [&] {
          call_body(body, argument);
          streams_.join(); // callbacks may read any gradient
        },
        final_, allow_reentrant);
  }

  // Whether something could tell that a stateless node ran outside a task, or
  // an outer backward pass would lend it the wrong mask.
  bool stage_needs_task() noexcept override {
    return c10::impl::TorchDispatchModeTLS::stack_len() > 0 ||
           autograd::AnomalyMode::is_enabled() ||
           autograd::get_current_graph_task_exec_info();
  }

  bool has_callbacks() noexcept override { return task_.has_callbacks(); }

  void will_execute(Handle node) override { task_.will_execute(node_at(node)); }

  void check_interrupt() override { interrupts_.poll(); }

  void prepare_stream(Handle node) override {
    streams_.fork(streams_.of(node_at(node)));
  }

  void run(Run& run) override { runner_.run(run); }

  void deliver(uint32_t edge, Handle consumer, int32_t cell,
               int32_t until) override {
    runner_.deliver(edge, node_at(consumer), cell, until);
  }

  void drop_outputs() noexcept override { runner_.outputs.clear(); }

  void run_tensor_hooks(Handle node, int32_t first_slot,
                        bool retain_grad) override {
    runner_.run_tensor_hooks(node_at(node), first_slot, retain_grad);
  }

  void add_writer(Handle node) override {
    runner_.write_guard.add(node_at(node));
  }

  void mark_input(PyObject* input) override {
    runner_.write_guard.mark_input(unwrap(input));
  }

  bool watch_saved(Handle node, int32_t until) override {
    return runner_.saved_guard.watch(node_at(node), until);
  }

  void watch_leaf(Handle node, int32_t stage) override {
    leaves_.watch(node_at(node), stage);
  }

  void release_weight(Handle leaf) override {
    runner_.write_guard.release_weight(variable_of(node_at(leaf)));
  }

  bool ran_nested_pass() noexcept override { return !runner_.nested.empty(); }

  PyObject* take_nested_nodes() noexcept override {
    return to_python([&] {
      Object list = own(PyList_New(0));
      for (const auto& [node, traits] : std::exchange(runner_.nested, {})) {
        append(list, own(Py_BuildValue(
                         "KI", static_cast<unsigned long long>(node), traits)));
      }
      return list;
    });
  }

  void count_held_bytes() override {
    shelf_.byte_counter();
    runner_.saved_guard.exempt_parameters();
  }

  void exempt_leaf(Handle node) override {
    shelf_.for_parts(variable_of(node_at(node)), [&](const Tensor& part) {
      shelf_.byte_counter().exempt(part);
    });
  }

  int64_t held_bytes() override { return shelf_.byte_counter().total(); }

  double bytes_held_for(Handle node) override {
    return shelf_.bytes_held_for(node_at(node));
  }

  double flops(Handle node, uint32_t traits, uint32_t edge) override {
    return flops_of(node_at(node), traits, edge);
  }

  int32_t fused_count() noexcept override { return runner_.fusion.count; }

  void share(Handle node, int32_t from, int32_t to, int32_t until) override {
    shelf_.put(to, Tensor(shelf_.read(from, Shelf::kGradient)), until,
               node_at(node));
  }

  void drop(int32_t cell) noexcept override { shelf_.take(cell); }

  void hand_over(Handle handle, int32_t cell) override {
    Node& node = node_at(handle);
    Tensor gradient = shelf_.take_gradient(cell);
    if (!gradient.defined()) {
      return;
    }
    prepare_stream(handle);
    if (runner_.write_guard.may_be_borrowed(gradient) ||
        shelf_.may_overlap_deferred(gradient)) {
      const auto guard = streams_.enter(streams_.of(node));
      gradient = shelf_.copy(gradient);
    }
    // A pipeline seeds the stage before with it, and frees it after that use.
    if (Streams::is_elsewhere(streams_.of(node))) {
      shelf_.for_parts(gradient,
                       [&](const Tensor& part) { streams_.record_use(part); });
    }
    shelf_.put(cell, std::move(gradient), /*until=*/-1, node);
  }

private:
  Link anchor(NodePtr node, uint32_t slot) {
    const Link link{handle_of(node.get()), slot, true};
    anchors_.push_back(std::move(node));
    return link;
  }

  const bool create_graph_;
  bool final_ = false;
  OptionalStream seed_stream_; // the caller's, on which a given seed is ready
  std::vector<NodePtr> anchors_;
  Shelf shelf_;
  Streams streams_;
  Task task_;
  Runner runner_;
  CheckpointLeafGuard leaves_;
  InterruptPoll interrupts_;
};

} // namespace

Bridge* make_bridge(const Settings& settings) {
  return new TorchBridge(settings);
}

bool is_node(PyObject* object) noexcept {
  return autograd::THPCppFunction_Check(object) ||
         PyObject_TypeCheck(object, &THPFunctionType);
}

void translate_error() {
  try {
    torch::translate_exception_to_python(std::current_exception());
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError,
                    "a node threw an unknown C++ exception");
  }
}

} // namespace stagegrad
