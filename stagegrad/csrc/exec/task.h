// The torch graph task that stages run in.
//
// torch does not export a way to make a graph task current, so a stage runs as
// the body of one host node that Engine::execute calls. The tasks of one
// backward pass share an id, a set of nodes and a list of final callbacks, so
// that to checkpoints and hooks they look like a single task.
#pragma once

#include "base/python.h"

namespace stagegrad {

class Host final : public Node {
public:
  // The highest sequence number goes first on a queue that an outer backward
  // pass shares, and does not use up one of the thread's own.
  Host() : Node(UINT64_MAX) { add_input_metadata(token()); }

  // The engine wants a gradient for its root. No dispatch mode sees this one.
  static const Tensor& token() {
    static const auto* tensor =
        new Tensor(at::detail::empty_cpu({}, at::kFloat));
    return *tensor;
  }

  std::string name() const override { return "stagegrad::Stage"; }

  void compiled_args(autograd::CompiledNodeArgs&) const override {
    TORCH_CHECK(false,
                "stagegrad cannot run under compiled autograd, which captures "
                "a backward pass whole. Turn compiled autograd off, and use "
                "torch.compile(backend=\"stagegrad\") to compile a backward "
                "pass that splits.");
  }

  std::function<void()> body;

private:
  Tensors apply(Tensors&&) override {
    TORCH_CHECK(body, name(), " cannot be called from outside its stage");
    std::exchange(body, nullptr)();
    return {};
  }
};

class Task {
public:
  // Calls `body` inside a graph task. After a `final` one, callbacks fire.
  template <class Function>
  void run(const Function& body, bool final, bool allow_reentrant) {
    const NodePtr host = make_node<Host>();
    const bool grad_mode = at::GradMode::is_enabled();
    std::exception_ptr error;
    static_cast<Host&>(*host).body = [&] {
      // Deeply nested backward passes move to one of torch's own threads, which
      // needs a thread state for an exception to be set in.
      std::optional<WithGil> gil;
      std::optional<pybind11::gil_scoped_release> no_gil;
      if (!PyGILState_GetThisThreadState()) {
        gil.emplace();
        no_gil.emplace();
      }
      host_ = host.get();
      enter(grad_mode);
      try {
        body();
      } catch (...) {
        error = std::current_exception();
      }
      leave(final && !error);
    };
    // A reentrant checkpoint refuses to run in a task that names its outputs.
    const autograd::edge_list roots{Edge(host, 0)};
    autograd::Engine::get_default_engine().execute(
        roots, {Host::token()}, /*keep_graph=*/true, /*create_graph=*/false,
        /*accumulate_grad=*/true,
        allow_reentrant ? autograd::edge_list() : roots);
    if (error) {
      std::rethrow_exception(error);
    }
  }

  bool has_callbacks() const { return !callbacks_.empty(); }

  // To torch the host is the current node, so it gets the hooks that are meant
  // for the node that is running. Offloaders free what they reloaded in one.
  bool has_gained_post_hooks() const {
    return host_ && !host_->post_hooks().empty();
  }

  auto take_post_hooks() { return std::exchange(host_->post_hooks(), {}); }

  auto take_pre_hooks() { return std::exchange(host_->pre_hooks(), {}); }

  // Multi-grad hooks ask the task which nodes are going to run.
  void will_execute(Node& node) { live_->nodes_in_graph_.insert(&node); }

  // Compiled regions overwrite their saved tensors unless this is on.
  void set_keep_graph(bool keep) {
    if (live_) {
      live_->keep_graph_ = keep;
    }
  }

  // While one exists, built-in nodes compute only the outputs that lead to an
  // allowed node. With none, they compute all of them.
  class Mask {
  public:
    Mask(Task& task, Node& node) : entries_(task.live_->exec_info_) {
      entries_[&node].needed_ = true; // an empty map would allow everything
    }
    Mask(const Mask&) = delete;
    ~Mask() { entries_.clear(); }

    void allow(const Edge& edge) {
      entries_[edge.function.get()].needed_ = true;
    }

  private:
    decltype(autograd::GraphTask::exec_info_)& entries_;
  };

private:
  // torch exports only the address of one member of the current task.
  static autograd::GraphTask& find_current() {
    using autograd::GraphTask;
    const auto* member = autograd::get_current_graph_task_exec_info();
    auto* task = reinterpret_cast<GraphTask*>(
        reinterpret_cast<uintptr_t>(member) - offsetof(GraphTask, exec_info_));
    TORCH_CHECK(member &&
                    &task->nodes_in_graph_ ==
                        autograd::get_current_graph_task_nodes_in_graph() &&
                    static_cast<int>(task->id_) ==
                        autograd::get_current_graph_task_id(),
                "torch's graph task is not laid out as in the headers that "
                "stagegrad was built with. Reinstall stagegrad.");
    return *task;
  }

  void enter(bool grad_mode) {
    live_ = &find_current();
    live_->id_ = id_.value_or(live_->id_);
    id_ = live_->id_;
    live_->thread_locals_.set_grad_mode(grad_mode);
    at::GradMode::set_enabled(grad_mode);
    live_->exec_info_.swap(host_entry_);
    live_->nodes_in_graph_.swap(nodes_);
    live_->final_callbacks_.swap(callbacks_);
  }

  void leave(bool fire_callbacks) {
    live_->exec_info_.swap(host_entry_);
    host_entry_.clear();
    if (!fire_callbacks) {
      live_->nodes_in_graph_.swap(nodes_);
      live_->final_callbacks_.swap(callbacks_);
    }
    live_ = nullptr;
    host_ = nullptr;
  }

  autograd::GraphTask* live_ = nullptr;
  Node* host_ = nullptr;
  std::optional<uint64_t> id_;
  decltype(autograd::GraphTask::exec_info_) host_entry_;
  decltype(autograd::GraphTask::nodes_in_graph_) nodes_;
  decltype(autograd::GraphTask::final_callbacks_) callbacks_;
};

} // namespace stagegrad
