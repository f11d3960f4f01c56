// One run of a Python Function that was declared @splittable.
#pragma once

#include "base/memory.h"
#include "split/splitter.h"

namespace stagegrad {

class Splittables final : public Splitter {
public:
  Splittables()
      : Splitter({/*reads_node_once=*/false, /*rereads_gradients=*/true}) {}

  bool takes(const Run&) const override { return true; }

  // The node keeps its saved tensors itself.
  std::vector<HeldOperand> operands(Node&, int32_t) const override {
    return {};
  }

  Tensors run(const Run& run, Tensors& gradients) override {
    Node& node = node_at(run.node);
    WithGil gil;
    const Object context = wrap(node);
    auto& function = *reinterpret_cast<THPFunction*>(context.get());

    const Object original =
        own(PyObject_GetAttrString(context.get(), kNeedsInputGrad));
    const auto restore = c10::make_scope_exit([&] {
      PyObject_SetAttrString(context.get(), kNeedsInputGrad, original.get());
    });
    if (PyObject_SetAttrString(context.get(), kNeedsInputGrad,
                               needs_input_grad(run, function).get()) < 0) {
      throw_pending_exception();
    }
    return run.last ? node(std::move(gradients)) : run_early(node, gradients);
  }

private:
  static constexpr const char* kNeedsInputGrad = "needs_input_grad";

  static Tensors run_early(Node& node, const Tensors& gradients) {
    std::vector<uint32_t> versions;
    for (const Tensor& gradient : gradients) {
      versions.push_back(gradient.defined() ? version_of(gradient) : 0);
    }
    Tensors outputs = node(Tensors(gradients));
    for (size_t i = 0; i < gradients.size(); ++i) {
      TORCH_CHECK(
          !gradients[i].defined() || version_of(gradients[i]) == versions[i],
          node.name(), " is declared @splittable, but it modified its ",
          "incoming gradient ", i, " in place, and a later stage needs ",
          "that gradient. Work on a copy, or remove @splittable.");
    }
    return outputs;
  }

  // There is an entry per argument of forward, but an edge only per tensor.
  static Object needs_input_grad(const Run& run, const THPFunction& function) {
    const auto& is_tensor = function.is_variable_input;
    Object needs = own(PyTuple_New(is_tensor.size()));
    for (size_t i = 0, edge = 0; i < is_tensor.size(); ++i) {
      const bool due = is_tensor[i] && run.wants[edge++] >= NOW;
      PyTuple_SET_ITEM(needs.get(), i, PyBool_FromLong(due));
    }
    return needs;
  }
};

} // namespace stagegrad
