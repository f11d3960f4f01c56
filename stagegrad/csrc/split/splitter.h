// The interface of the ways to compute only some of a node's gradients.
//
// To add one: give its nodes a trait in bridge.h, implement this class, and
// name it in `Runner::splitter_for`. The runner does the rest of a run: hooks,
// validation, streams and release.
#pragma once

#include "nodes/formulas.h"

namespace stagegrad {

class Splitter {
public:
  struct Properties {
    // The node's own saved tensors may be released after its first run.
    bool reads_node_once;
    // The incoming gradients must wait on the shelf for the later runs.
    bool rereads_gradients;
  };

  struct HeldOperand {
    Tensor tensor;
    OperandUse use;
  };

  explicit Splitter(Properties properties) : properties(properties) {}
  virtual ~Splitter() = default;

  // False if the runner should just call the node. Later runs are all taken.
  virtual bool takes(const Run& run) const = 0;

  // Returns a list with an entry per edge, of which only those that the run
  // wants now are used. What later runs need goes on the shelf, in cells from
  // `*run.stash` on.
  virtual Tensors run(const Run& run, Tensors& gradients) = 0;

  // What the runs that are left will read, for plans. Unpacks nothing.
  virtual std::vector<HeldOperand> operands(Node& node,
                                            int32_t stash) const = 0;

  const Properties properties;
};

inline bool skips_an_edge(const Run& run) {
  const auto& edges = node_at(run.node).next_edges();
  for (size_t edge = 0; edge < edges.size(); ++edge) {
    if (run.wants[edge] < NOW && edges[edge].is_valid()) {
      return true;
    }
  }
  return false;
}

} // namespace stagegrad
