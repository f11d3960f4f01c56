// What kind of node a Node is, and which hooks it has.
#pragma once

#include <cstring>

#include "nodes/formulas.h"

namespace stagegrad {

struct Kind {
  const std::type_info* type = nullptr;
  uint32_t traits = 0;
  const Formula* formula = nullptr;
};

// torch does not export the type information of its Python classes.
template <class T> bool has_class_name(const T& object, const char* part) {
  return std::strstr(typeid(object).name(), part) != nullptr;
}

template <class... Types> bool is_one_of(const Node& node) {
  return ((typeid(node) == typeid(Types)) || ...);
}

inline Kind classify(Node& node) {
  using namespace autograd::generated;
  Kind kind{&typeid(node)};
  if (is_one_of<autograd::AccumulateGrad>(node)) {
    kind.traits = LEAF | STATELESS;
  } else if (has_class_name(node, "5torch8autograd6PyNodeE")) {
    kind.traits = PYTHON | WRITES;
  } else if (has_class_name(node, "5torch8autograd9generated")) {
    kind.traits = BUILTIN;
    if ((kind.formula = Formulas::get().find(node))) {
      kind.traits |= kind.formula->traits;
    }
    // These have one edge. Most of them may lie between a matmul and a weight.
    if (is_one_of<TBackward0, TransposeBackward0, PermuteBackward0,
                  ViewBackward0, UnsafeViewBackward0, ReshapeAliasBackward0,
                  ExpandBackward0, UnsqueezeBackward0, ToCopyBackward0,
                  SqueezeBackward1, SelectBackward0, SliceBackward0,
                  UnbindBackward0, SplitBackward0, SplitWithSizesBackward0>(
            node)) {
      kind.traits |= STATELESS;
    }
  } else if (has_class_name(node, "CppNode") ||
             !has_class_name(node, "N5torch")) {
    kind.traits = WRITES;
  }
  return kind;
}

// `classify`, remembered per class.
class Kinds {
public:
  static const Kind& of(Node& node) {
    static thread_local Kinds kinds;
    const std::type_info* type = &typeid(node);
    const Kind*& recent =
        kinds.recent_[reinterpret_cast<uintptr_t>(type) / 8 % kRecent];
    if (C10_UNLIKELY(!recent || recent->type != type)) {
      Kind& kind = kinds.known_[type];
      if (!kind.type) {
        kind = classify(node);
      }
      recent = &kind;
    }
    return *recent;
  }

private:
  static constexpr size_t kRecent = 251;
  std::array<const Kind*, kRecent> recent_{};
  std::unordered_map<const std::type_info*, Kind> known_;
};

// The node that an in-place operation on a view wraps, or else `node` itself.
inline Node& unwrapped(Node& node) {
  if (!is_one_of<autograd::CopySlices>(node)) {
    return node;
  }
  const NodePtr& inner = static_cast<autograd::CopySlices&>(node).fn;
  return inner ? *inner : node;
}

inline const Tensor& variable_of(Node& leaf) {
  return static_cast<autograd::AccumulateGrad&>(leaf).variable;
}

inline bool has_tensor_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty();
}

inline bool is_reducer_hook(const autograd::FunctionPostHook& hook) {
  return has_class_name(hook, "LambdaPostHook");
}

inline uint32_t hooks_of(Node& node) {
  const bool others = has_tensor_hooks(node) || !node.pre_hooks().empty() ||
                      node.tensor_post_acc_grad_hooks();
  uint32_t hooks = others ? ANY_HOOK | USER_HOOK : 0;
  for (const auto& hook : node.post_hooks()) {
    hooks |= ANY_HOOK | POST_HOOK | (is_reducer_hook(*hook) ? 0 : USER_HOOK);
  }
  return hooks;
}

inline uint32_t traits_of(Node& node) {
  uint32_t traits = Kinds::of(node).traits;
  if (node.num_inputs() > 1 && has_tensor_hooks(node)) {
    traits |= TENSOR_HOOKED;
  }
  if (traits & LEAF) {
    traits |= variable_of(node).requires_grad() ? 0 : FROZEN;
    for (const auto& hook : node.post_hooks()) {
      traits |= is_reducer_hook(*hook) ? REDUCED : POST_HOOKED_LEAF;
    }
  } else if (traits & BIAS_FOLLOWS) {
    // oneDNN, which has no double precision, makes both in one call.
    const auto& result = node.input_metadata(0);
    if (result.device().is_cpu() && result.dtype() != at::kDouble) {
      traits |= WEIGHT_FOLLOWS;
    }
  } else if (!(traits & (BUILTIN | PYTHON)) &&
             (Kinds::of(unwrapped(node)).traits & PYTHON)) {
    traits |= WRAPS_PYTHON | WRITES;
  }
  return traits;
}

} // namespace stagegrad
