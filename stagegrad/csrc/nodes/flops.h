// About how many FLOPs a node's gradient takes, from shapes alone.
#pragma once

#include "nodes/kinds.h"

namespace stagegrad {

// A custom node is taken for a linear layer of each matrix that it was given.
inline double flops_of(Node& node, uint32_t traits, uint32_t edge) {
  const Edge& to = node.next_edge(edge);
  const auto& result = node.input_metadata(0);
  const auto& wanted = to.function->input_metadata(to.input_nr);
  const Formula* formula = Kinds::of(node).formula;
  if (formula ? !(formula->operand_edges() >> edge & 1)
              : traits & (BUILTIN | LEAF)) {
    return 0;
  }
  const auto sizes_of = [](const autograd::InputMetadata& slot) {
    c10::SmallVector<double, 6> sizes;
    if (!slot.was_default_constructed() && !slot.is_nested_tensor()) {
      for (const c10::SymInt& size : slot.shape_as_dim_vector()) {
        sizes.push_back(std::max<int64_t>(size.maybe_as_int().value_or(1), 1));
      }
    }
    return sizes;
  };
  const auto product = [](const auto& sizes) {
    return std::accumulate(sizes.begin(), sizes.end(), 1.0,
                           std::multiplies<>());
  };
  const auto out = sizes_of(result), own = sizes_of(wanted);
  if (out.empty() || own.size() < 2) {
    return 0;
  }
  if (traits & BIAS_FOLLOWS) { // a convolution
    return 2 * product(out) * product(own) /
           (edge == 1 ? own[0] : product(own) / own[1]);
  }
  const double rows = own[own.size() - 2], columns = own.back();
  const bool is_left =
      formula && !(formula->operand_edges() & ((EdgeSet{1} << edge) - 1));
  return 2 * product(out) * (is_left ? columns : rows * columns / out.back());
}

} // namespace stagegrad
