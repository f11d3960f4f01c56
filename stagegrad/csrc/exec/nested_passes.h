// Sees the nodes that a backward pass nested in one of ours runs.
//
// A reentrant checkpoint, under whatever name, is a node that runs a backward
// pass of its own. Every call of a node is announced to the profiler's
// callbacks, which torch hands on to the threads of a nested pass.
#pragma once

#include "exec/task.h"
#include "nodes/kinds.h"

namespace stagegrad {

class NestedWatch {
public:
  using Nodes = std::vector<std::pair<Handle, uint32_t>>; // with their traits

  // On exit, `nodes` has those that ran, if one of them filled a `.grad`.
  explicit NestedWatch(Nodes& nodes)
      : nodes_(nodes), outer_(std::exchange(innermost(), this)) {
    const std::lock_guard<std::mutex> lock(mutex());
    all().push_back(this);
    if (!outer_) {
      callback_ = at::addThreadLocalCallback(
          at::RecordFunctionCallback(&on_call).scopes(
              {at::RecordScope::BACKWARD_FUNCTION}));
    }
  }
  NestedWatch(const NestedWatch&) = delete;

  ~NestedWatch() {
    if (!outer_) {
      at::removeCallback(callback_);
    }
    innermost() = outer_;
    const std::lock_guard<std::mutex> lock(mutex());
    all().erase(std::find(all().begin(), all().end(), this));
    if (!fills_grad_) {
      nodes_.clear();
    }
  }

  static bool is_on() { return innermost(); }

  // A nested pass of stagegrad's calls this itself.
  static void note(Node& node) {
    const std::lock_guard<std::mutex> lock(mutex());
    for (NestedWatch* watch = innermost(); watch; watch = watch->outer_) {
      watch->add(node);
    }
    // A device's thread cannot tell whose pass it works for.
    for (size_t i = 0; !innermost() && i < all().size(); ++i) {
      all()[i]->add(node);
    }
  }

private:
  static std::unique_ptr<at::ObserverContext>
  on_call(const at::RecordFunction&) {
    const NodePtr node = autograd::get_current_node();
    if (node && !is_one_of<Host>(*node)) {
      note(*node);
    }
    return nullptr;
  }

  void add(Node& node) {
    nodes_.emplace_back(handle_of(&node), traits_of(node));
    fills_grad_ |= is_one_of<autograd::AccumulateGrad>(node);
  }

  static NestedWatch*& innermost() {
    static thread_local NestedWatch* watch = nullptr;
    return watch;
  }

  static std::vector<NestedWatch*>& all() {
    static auto* watches = new std::vector<NestedWatch*>();
    return *watches;
  }

  static std::mutex& mutex() {
    static auto* mutex = new std::mutex();
    return *mutex;
  }

  Nodes& nodes_;
  NestedWatch* const outer_;
  const at::RecordFunctionGuard announcing_; // in case it has been turned off
  at::CallbackHandle callback_ = 0;
  bool fills_grad_ = false;
};

} // namespace stagegrad
