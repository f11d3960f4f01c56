// Adding a matmul's weight gradient straight into `.grad`, with `addmm_`.
#pragma once

#include <unordered_set>

#include "base/dispatch.h"
#include "base/streams.h"
#include "nodes/kinds.h"

namespace stagegrad {

class Fusion {
public:
  // Returns false, having done nothing, where the result or a hook could tell
  // the difference. `left @ right` is the product that `node` differentiates.
  bool add_into_grad(Node& node, uint32_t edge, const Tensor& gradient,
                     const Tensor& left, const Tensor& right,
                     Streams& streams) {
    using namespace autograd::generated;
    const bool has_bias = is_one_of<AddmmBackward0>(node);
    if (!(has_bias ? edge > 0 : is_one_of<MmBackward0>(node))) {
      return false;
    }
    Node* leaf = node.next_edge(edge).function.get();
    const bool transposed = is_one_of<TBackward0>(*leaf);
    if (transposed) {
      if (hooks_of(*leaf) || !leaf->next_edge(0).is_valid()) {
        return false;
      }
      leaf = leaf->next_edge(0).function.get();
    }
    const bool is_right = edge + 1 == node.num_outputs();
    const Tensor& other = is_right ? left : right;
    // An AccumulateGrad holds this while it adds: threads may share a weight.
    const std::lock_guard<std::mutex> lock(mutex_of(*leaf));
    if (!accepts(*leaf, gradient, other) ||
        streams.of(*leaf) != streams.of(node)) {
      return false;
    }
    const Tensor& grad = variable_of(*leaf).grad();
    const BelowAutograd below({gradient, other, grad}, /*track_views=*/true);
    Tensor first = is_right ? other : gradient;
    Tensor second = is_right ? gradient : other;
    if (transposed) {
      std::swap(first, second);
    }
    {
      // left^T g or g right^T, and behind a transpose g^T left or right g^T.
      const BelowAutograd untracked({first, second}, /*track_views=*/false);
      Tensor& turned = is_right ? first : second;
      turned = turned.t();
    }
    const AsBackwardKernel in_backward;
    grad.addmm_(first, second, 1,
                has_bias ? static_cast<AddmmBackward0&>(node).alpha : 1);
    fused_.insert(leaf);
    ++count;
    return true;
  }

  bool has_added_into(const Node& leaf) const { return fused_.count(&leaf); }

  int32_t count = 0; // of the matmuls that it has fused

private:
  static bool is_dense(const Tensor& tensor, at::ScalarType dtype) {
    return tensor.defined() && storage_of(tensor) &&
           tensor.layout() == at::kStrided && !tensor.is_nested() &&
           tensor.scalar_type() == dtype;
  }

  static bool accepts(Node& leaf, const Tensor& gradient, const Tensor& other) {
    if (!is_one_of<autograd::AccumulateGrad>(leaf) || has_tensor_hooks(leaf) ||
        !leaf.pre_hooks().empty() || autograd::AnomalyMode::is_enabled() ||
        in_dual_level()) {
      return false;
    }
    // DDP's hook reads `.grad`. Any other might read the incoming gradient.
    for (const auto& hook : leaf.post_hooks()) {
      if (!is_reducer_hook(*hook)) {
        return false;
      }
    }
    const Tensor& weight = variable_of(leaf);
    const at::ScalarType dtype = weight.scalar_type();
    return weight.requires_grad() && weight.is_leaf() &&
           c10::isFloatingType(dtype) && is_dense(gradient, dtype) &&
           is_dense(other, dtype) && is_dense(weight.grad(), dtype) &&
           weight.grad().is_non_overlapping_and_dense();
  }

  std::unordered_set<const Node*> fused_;
};

} // namespace stagegrad
