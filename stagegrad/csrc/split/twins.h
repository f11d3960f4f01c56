// One run of a split matmul or convolution. See Note [Twins].
#pragma once

#include "base/dispatch.h"
#include "held/shelf.h"
#include "nodes/saved_list.h"
#include "split/fusion.h"
#include "split/shortcuts.h"
#include "split/splitter.h"

namespace stagegrad {

class Twins final : public Splitter {
public:
  Twins(Shelf& shelf, Streams& streams, Fusion& fusion)
      : Splitter({/*reads_node_once=*/true, /*rereads_gradients=*/true}),
        shelf_(shelf), streams_(streams), fusion_(fusion) {}

  bool takes(const Run& run) const override {
    const uint8_t* end = run.wants + node_at(run.node).num_outputs();
    return !(run.first && run.last) ||
           std::find<const uint8_t*>(run.wants, end, NOW_OR_FUSED) != end;
  }

  Tensors run(const Run& run, Tensors& gradients) override {
    Node& node = node_at(run.node);
    const Formula& formula = *Kinds::of(node).formula;
    const size_t count = formula.uses.size();
    EdgeSet now = 0, later = 0;
    for (uint32_t edge = 0; edge < node.num_outputs(); ++edge) {
      now |= EdgeSet{run.wants[edge] >= NOW} << edge;
      later |= EdgeSet{run.wants[edge] == LATER} << edge;
    }

    std::array<Tensor, 3> operands;
    if (run.first && later) {
      *run.stash = shelf_.add_cells(count);
    }
    for (size_t i = 0; i < count; ++i) {
      const OperandUse& use = formula.uses[i];
      const bool keep = later && ((use.readers & later) || use.always_shape);
      if (run.first) {
        operands[i] = formula.operand(node, i).unpack();
        if (keep) {
          shelf_.put(*run.stash + i, pinned(operands[i]), run.last_stage, node);
        }
      } else {
        operands[i] = fetch(*run.stash + i, use, now);
        if (!keep) {
          shelf_.take(*run.stash + i);
        }
      }
    }

    for (uint32_t edge = 0; edge < node.num_outputs(); ++edge) {
      if (run.wants[edge] == NOW_OR_FUSED &&
          fusion_.add_into_grad(node, edge, gradients[0], operands[0],
                                operands[1], streams_)) {
        now &= ~(EdgeSet{1} << edge);
      }
    }
    if (!now) {
      return Tensors(node.num_outputs());
    }

    const BelowAutograd below({gradients, operands}, /*track_views=*/false);
    if (Tensors outputs;
        shortcuts::are_unseen(below) &&
        shortcuts::Product::run(node, now, gradients[0], operands[0],
                                operands[1], outputs)) {
      return outputs;
    }

    Node& twin = twin_for(formula, node, now);
    const auto forget_operands = c10::make_scope_exit([&] {
      for (size_t i = 0; i < count; ++i) {
        formula.operand(twin, i) = SavedVariable();
      }
    });
    for (size_t i = 0; i < count; ++i) {
      if ((formula.uses[i].readers & now) || formula.uses[i].always_shape) {
        formula.operand(twin, i) = save_unhooked(operands[i]);
      }
    }
    // A built-in node only reads its list, so the caller's stays as it is.
    return twin(std::move(gradients));
  }

  std::vector<HeldOperand> operands(Node& node, int32_t stash) const override {
    const Formula& formula = *Kinds::of(node).formula;
    std::vector<HeldOperand> held;
    for (size_t i = 0; i < formula.uses.size(); ++i) {
      held.push_back(
          {stash >= 0
               ? shelf_.peek(stash + i)
               : formula.operand(node, i).get_raw_data().value_or(Tensor()),
           formula.uses[i]});
    }
    return held;
  }

private:
  Tensor fetch(int32_t cell, const OperandUse& use, EdgeSet now) const {
    if (use.readers & now) {
      return shelf_.read(cell, Shelf::kSaved);
    }
    if (!use.always_shape) {
      return {};
    }
    // A kernel may copy a tensor that it only needs the shape of.
    const Tensor& operand = shelf_.peek(cell);
    return shelf_.lost_storage(cell) ? at::empty_like(operand) : operand;
  }

  // Returns the class's twin, with the node's settings and only the edges
  // `now`.
  Node& twin_for(const Formula& formula, Node& node, EdgeSet now) {
    if (!sink_) {
      sink_ = make_node<Sink>();
      twins_.resize(Formulas::get().size());
    }
    NodePtr& twin = twins_[formula.index];
    if (!twin) {
      twin = formula.make_twin();
    }
    formula.copy_settings(node, *twin);
    twin->set_sequence_nr(node.sequence_nr()); // for the profiler
    auto& edges = twin->next_edges();
    edges.resize(node.num_outputs());
    for (size_t edge = 0; edge < edges.size(); ++edge) {
      const bool due = now >> edge & 1;
      if (due != edges[edge].is_valid()) {
        edges[edge] = due ? Edge(sink_, 0) : Edge();
      }
    }
    return *twin;
  }

  Shelf& shelf_;
  Streams& streams_;
  Fusion& fusion_;
  NodePtr sink_;
  std::vector<NodePtr> twins_; // one per formula, reused from run to run
};

} // namespace stagegrad
