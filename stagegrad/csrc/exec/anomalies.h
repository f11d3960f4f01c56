// What anomaly mode expects of an engine.
#pragma once

#include <unordered_set>

#include "base/torch_api.h"

namespace stagegrad {

inline void refuse_nans(Node& node, const Tensors& outputs) {
  const at::NoGradGuard no_grad;
  for (size_t i = 0; i < outputs.size(); ++i) {
    TORCH_CHECK(!outputs[i].defined() ||
                    !outputs[i].isnan()._is_any_true().item<bool>(),
                "Function '", node.name(), "' returned nan values in its ", i,
                "th output.");
  }
}

// Under create_graph, each node that a run makes names the current node as the
// one that induced it. That is the host, so the node that ran is put right
// here.
inline void adopt_new_nodes(Node& parent, const Tensors& outputs,
                            uint64_t first_new) {
  std::vector<Node*> found;
  std::unordered_set<Node*> seen;
  const auto visit = [&](Node* node) {
    if (node && node->sequence_nr() >= first_new &&
        node->sequence_nr() < at::sequence_number::peek() &&
        seen.insert(node).second) {
      found.push_back(node);
    }
  };
  for (const Tensor& output : outputs) {
    visit(output.defined() ? output.grad_fn().get() : nullptr);
  }
  while (!found.empty()) {
    Node* node = found.back();
    found.pop_back();
    node->metadata()->assign_parent(parent.getptr());
    for (const Edge& edge : node->next_edges()) {
      visit(edge.function.get());
    }
  }
}

} // namespace stagegrad
