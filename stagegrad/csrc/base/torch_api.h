// torch's headers, and every difference between the releases that we support.
#pragma once

#include <Python.h>

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/TensorUtils.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/COW.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/strides.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/python_function.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/library.h>

#include "bridge.h"

namespace stagegrad {

namespace autograd = torch::autograd;
using at::Tensor;
using autograd::Edge;
using autograd::Node;
using autograd::SavedVariable;
using Tensors = autograd::variable_list;
using OptionalStream = std::optional<c10::Stream>;

// A shared_ptr in 2.11, an intrusive_ptr from 2.13.
using NodePtr = decltype(Edge::function);
constexpr bool kSharedNodes = std::is_same_v<NodePtr, std::shared_ptr<Node>>;

template <class T, class... Args> NodePtr make_node(Args&&... args) {
  if constexpr (kSharedNodes) {
    return std::make_shared<T>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  }
}

// A Python Function's hold on its node is weak in 2.11.
template <class Pointer> NodePtr strengthen(const Pointer& pointer) {
  if constexpr (std::is_same_v<Pointer, NodePtr>) {
    return pointer;
  } else {
    return pointer.lock();
  }
}

// torch tells streams that a graph capture has left out from 2.13 on.
template <class Context, class Stream, class = void> struct StaleStreamsIn {
  static bool is_stale(const Stream&, const Stream&) { return false; }
  static bool are_overridden() { return false; }
};

template <class Context, class Stream>
struct StaleStreamsIn<
    Context, Stream,
    std::void_t<decltype(&Context::overrideStaleCaptureStream)>> {
  static bool is_stale(const Stream& stream, const Stream& current) {
    return current.is_capturing() && !stream.is_capturing();
  }
  static bool are_overridden() {
    return static_cast<Context&>(at::globalContext())
        .overrideStaleCaptureStream();
  }
};

using StaleStreams = StaleStreamsIn<at::Context, c10::Stream>;

// ROCm chooses other half-precision kernels in a backward pass. Calling a node
// tells it so; a kernel that runs outside its node needs one of these.
class AsBackwardKernel {
public:
  AsBackwardKernel() {
    if (!at::ROCmBackwardPassGuard::is_backward_pass()) { // those do not nest
      guard_.emplace();
    }
  }

private:
  std::optional<at::ROCmBackwardPassGuard> guard_;
};

// From 2.13 a storage can call a function before it next gives out a writable
// pointer, and can be told to refuse its memory for a while.
template <class Storage, class = void> constexpr bool kStorageHooks = false;
template <class Storage>
constexpr bool kStorageHooks<
    Storage,
    std::void_t<decltype(&Storage::set_materializer),
                decltype(&Storage::clear_data_ptr_access_error_msg_)>> = true;

// Returns whether it set the hook. A copy-on-write storage has its own.
template <class Storage>
bool watch_writes(Storage& storage, void (*hook)(c10::StorageImpl*)) {
  if constexpr (kStorageHooks<Storage>) {
    if (!storage.has_materializer()) {
      storage.set_materializer(hook);
      return true;
    }
  }
  return false;
}

template <class Storage> void unwatch_writes(Storage& storage) {
  if constexpr (kStorageHooks<Storage>) {
    if (!c10::impl::cow::is_cow_data_ptr(
            storage._mutable_data_ptr_no_checks())) {
      storage.clear_materializer();
    }
  }
}

template <class Storage> void forbid_access(Storage& storage, const char* why) {
  if constexpr (kStorageHooks<Storage>) {
    storage.release_data_and_set_meta_custom_data_ptr_error_msg_(why);
  }
}

template <class Storage> void allow_access(Storage& storage) {
  if constexpr (kStorageHooks<Storage>) {
    storage.clear_data_ptr_access_error_msg_();
  }
}

// A node for an edge to end at. Nothing ever flows into it.
struct Sink final : Node {
  Sink() : Node(uint64_t{0}) { add_input_metadata(undefined_input{}); }
  Tensors apply(Tensors&&) override { return {}; }
};

inline std::mutex& mutex_of(Node& node) {
  struct Access : Node {
    static std::mutex& of(Node& node) { return node.*&Access::mutex_; }
  };
  return Access::of(node);
}

inline Node& node_at(Handle handle) { return *reinterpret_cast<Node*>(handle); }

inline Handle handle_of(const Node* node) {
  return reinterpret_cast<Handle>(node);
}

} // namespace stagegrad
