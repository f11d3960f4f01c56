// One run of a region that the "stagegrad" backend compiled in two parts.
//
// The node itself runs once. While a Deferral (_engine/deferral.py) is open,
// the region computes its first part alone and returns placeholders for the
// rest. They are filled in when the first of them is due.
#pragma once

#include "split/two_parts.h"

namespace stagegrad {

class Regions final : public TwoParts {
public:
  Regions(Shelf& shelf, PyObject* deferral)
      : TwoParts(shelf), make_deferral_(Py_NewRef(deferral)) {}

  Tensors run(const Run& run, Tensors& gradients) override {
    Node& node = node_at(run.node);
    Tensors outputs =
        run.first ? begin(run, gradients) : Tensors(node.num_outputs());
    Region& region = regions_.at(&node);
    bool second_part_is_due = false, second_part_waits = false;
    for (size_t edge = 0; edge < region.placeholders.size(); ++edge) {
      if (region.placeholders[edge].defined()) {
        second_part_is_due |= run.wants[edge] >= NOW;
        second_part_waits |= run.wants[edge] == LATER;
      }
    }
    if (second_part_is_due) {
      finish(node, region, outputs);
    } else if (!second_part_waits) {
      discard(region);
    }
    store_or_fetch_outputs(run, outputs);
    if (run.last) {
      regions_.erase(&node);
    }
    return outputs;
  }

  std::vector<HeldOperand> operands(Node& node, int32_t stash) const override {
    const auto found = regions_.find(&node);
    return cells(stash, found == regions_.end() ? stash
                                                : found->second.first_cell +
                                                      found->second.cell_count);
  }

private:
  struct Region {
    Object deferral;
    Tensors placeholders;   // per edge; undefined where the output is real
    int32_t first_cell = 0; // of the tensors that the second part reads
    int32_t cell_count = 0;
  };

  Tensors begin(const Run& run, Tensors& gradients) {
    Node& node = node_at(run.node);
    WithGil gil;
    Region& region = regions_[&node];
    region.deferral = own(PyObject_CallNoArgs(make_deferral_.get()));
    PyObject* deferral = region.deferral.get();
    own(PyObject_CallMethod(deferral, "open", nullptr));
    Tensors outputs;
    try {
      outputs = node(std::move(gradients));
    } catch (...) {
      own(PyObject_CallMethod(deferral, "close", "[]"));
      throw;
    }
    const Object parts =
        own(PyObject_CallMethod(deferral, "close", "O", wrap(outputs).get()));
    PyObject *is_placeholder, *reads;
    if (!PyArg_ParseTuple(parts.get(), "O!O!", &PyList_Type, &is_placeholder,
                          &PyList_Type, &reads)) {
      throw_pending_exception();
    }

    region.placeholders.resize(outputs.size());
    for (size_t edge = 0; edge < outputs.size(); ++edge) {
      if (checked(PyList_GetItem(is_placeholder, edge)) == Py_True) {
        region.placeholders[edge] = std::move(outputs[edge]);
      }
    }
    *run.stash = shelf_.add_cells(outputs.size());
    region.cell_count = PyList_GET_SIZE(reads);
    region.first_cell = shelf_.add_cells(region.cell_count);
    for (int32_t i = 0; i < region.cell_count; ++i) {
      shelf_.put(region.first_cell + i,
                 pinned(unwrap(PyList_GET_ITEM(reads, i))), run.last_stage,
                 node);
    }
    return outputs;
  }

  void finish(Node& node, Region& region, Tensors& outputs) {
    RECORD_FUNCTION(node.name(), c10::ArrayRef<const c10::IValue>());
    WithGil gil;
    Tensors reads;
    for (int32_t i = 0; i < region.cell_count; ++i) {
      shelf_.read(region.first_cell + i, Shelf::kSaved);
      reads.push_back(shelf_.take(region.first_cell + i));
    }
    // The second part empties this list, and frees each tensor when it can.
    const Object list = wrap(reads);
    reads.clear();
    const AsBackwardKernel in_backward;
    own(PyObject_CallMethod(region.deferral.get(), "finish", "O", list.get()));
    for (size_t edge = 0; edge < outputs.size(); ++edge) {
      if (region.placeholders[edge].defined()) {
        outputs[edge] = std::move(region.placeholders[edge]);
      }
    }
    discard(region);
  }

  void discard(Region& region) {
    region.deferral.reset();
    region.placeholders.clear();
    for (; region.cell_count > 0; --region.cell_count) {
      shelf_.take(region.first_cell + region.cell_count - 1);
    }
  }

  Object make_deferral_;
  std::unordered_map<const Node*, Region> regions_;
};

} // namespace stagegrad
