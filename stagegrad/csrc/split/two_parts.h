// What the splitters share whose nodes run once, and leave placeholders for a
// second part: split/regions.h and split/deferred_matmuls.h.
#pragma once

#include "held/shelf.h"
#include "split/splitter.h"

namespace stagegrad {

class TwoParts : public Splitter {
public:
  explicit TwoParts(Shelf& shelf)
      : Splitter({/*reads_node_once=*/true, /*rereads_gradients=*/false}),
        shelf_(shelf) {}

  bool takes(const Run& run) const override {
    return !run.first ||
           (skips_an_edge(run) && node_at(run.node).post_hooks().empty());
  }

protected:
  // An output that is ready before it is due waits in its edge's cell. Those
  // cells come first in the node's stash, and the second part's operands
  // follow.
  void store_or_fetch_outputs(const Run& run, Tensors& outputs) {
    Node& node = node_at(run.node);
    for (size_t edge = 0; edge < outputs.size(); ++edge) {
      const int32_t cell = *run.stash + edge;
      if (run.wants[edge] == LATER && outputs[edge].defined()) {
        shelf_.put(cell, std::move(outputs[edge]), run.last_stage, node);
      } else if (run.wants[edge] >= NOW && !outputs[edge].defined()) {
        outputs[edge] = shelf_.take_gradient(cell);
      }
    }
  }

  std::vector<HeldOperand> cells(int32_t first, int32_t end) const {
    std::vector<HeldOperand> held;
    for (int32_t cell = first; cell < end; ++cell) {
      held.push_back({shelf_.peek(cell), {~EdgeSet{0}, false}});
    }
    return held;
  }

  Shelf& shelf_;
};

} // namespace stagegrad
