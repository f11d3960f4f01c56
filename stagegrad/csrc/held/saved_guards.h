// What nodes have saved, and will unpack only in a later stage.
//
// torch checks the version of such a tensor, but not whether its memory has
// been freed or replaced, and nothing at all if a checkpoint holds it. So an
// alias of each waits on the shelf, and stands in for it if the two have
// parted.
#pragma once

#include <map>

#include "held/write_guard.h"

namespace stagegrad {

class SavedTensorGuard {
public:
  SavedTensorGuard(Shelf& shelf, WriteGuard& write_guard,
                   PyObject* hidden_tensors)
      : shelf_(shelf), write_guard_(write_guard),
        hidden_tensors_(Py_NewRef(hidden_tensors)) {}

  // Returns whether the node hides some of its tensors.
  bool watch(Node& node, int32_t until) {
    const SavedList saved(node);
    if (watched(node)) {
      return saved.hides_some();
    }
    const bool has_unpacked = has(node);
    write_guard_.find_inputs(saved);
    for (size_t i = 0; i < saved.variables.size(); ++i) {
      const Tensor raw = saved.variables[i]->get_raw_data().value_or(Tensor());
      if (has_memory(raw)) {
        try {
          const Tensor tensor = saved.variables[i]->unpack(saved.node.getptr());
          const int32_t cell = keep(node, i, pinned(tensor), until, false);
          shelf_.source_of(cell) = raw;
          write_guard_.note_result(tensor.grad_fn().get(), cell, cell + 1);
        } catch (const c10::Error&) {
          // It has been modified already, which the node will say if it reads
          // it.
        }
      }
    }
    for (const Tensor& tensor :
         has_unpacked ? Tensors() : out_of_reach(saved)) {
      if (has_memory(tensor) && storage_of(tensor)) {
        shelf_.source_of(keep(node, kOutOfReach, tensor.tensor_data(), until,
                              false)) = tensor;
      }
    }
    if (shelf_.counts_bytes()) {
      exempt_parameters(node);
    }
    return saved.hides_some();
  }

  // A checkpoint or an offloader allows one unpack, so what it gives is kept.
  void unpack_hooked(Node& node, int32_t until) {
    const SavedList saved(node);
    for (size_t i = 0; i < saved.variables.size(); ++i) {
      if (saved.variables[i]->has_hooks()) {
        keep(node, i, saved.variables[i]->unpack(saved.node.getptr()), until,
             true);
      }
    }
  }

  bool has(const Node& node) const {
    return !kept_.empty() && kept_.count(&node);
  }

  void forget(const Node& node) {
    if (has(node)) {
      const auto entry = kept_.extract(&node);
      for (const Kept& kept : entry.mapped()) {
        shelf_.take(kept.cell);
      }
    }
  }

  void exempt_parameters() {
    for (const auto& entry : kept_) {
      exempt_parameters(*const_cast<Node*>(entry.first));
    }
  }

  // While one exists, the node's saved tensors are the shelf's, where those
  // differ.
  class StandIns {
  public:
    StandIns(SavedTensorGuard& saved_guard, Node& node, bool may_write)
        : node_(node) {
      const SavedList saved(node);
      for (const Kept& kept : saved_guard.kept_.at(&node)) {
        if (kept.position == kOutOfReach) {
          saved_guard.refuse_changed(kept, saved);
        } else if (kept.position < saved.variables.size()) {
          const Tensor tensor = saved_guard.stand_in(
              kept, *saved.variables[kept.position], may_write);
          if (tensor.defined()) {
            others_.emplace_back(kept.position, save_unhooked(tensor));
          }
        }
      }
      swap();
    }
    StandIns(const StandIns&) = delete;
    ~StandIns() { swap(); }

  private:
    void swap() {
      if (others_.empty()) {
        return;
      }
      const SavedList saved(node_); // a Function may have cleared its list
      for (auto& [position, other] : others_) {
        if (position < saved.variables.size()) {
          std::swap(other, *saved.variables[position]);
        }
      }
    }

    Node& node_;
    std::vector<std::pair<size_t, SavedVariable>> others_;
  };

private:
  struct Kept {
    size_t position; // in the node's list
    int32_t cell;
    bool was_hooked;
    bool requires_grad;
    const c10::TensorImpl* original; // tells whether the cell now has a copy
  };

  // The position of a tensor for which nothing can stand in.
  static constexpr size_t kOutOfReach = SIZE_MAX;

  // A sharded weight that is empty now will be gathered before it is read.
  static bool has_memory(const Tensor& tensor) {
    return tensor.defined() &&
           (!storage_of(tensor) || bytes_of(storage_of(tensor)));
  }

  bool watched(const Node& node) const {
    return has(node) && !kept_.at(&node).front().was_hooked;
  }

  // What a checkpoint will recompute from, and the weights and activations on
  // a `ctx`. Its other tensors may be state that is meant to change.
  Tensors out_of_reach(const SavedList& saved) const {
    Tensors found;
    for (const Tensor& tensor : saved.attributes()) {
      if (tensor.requires_grad()) {
        found.push_back(tensor);
      }
    }
    for (const SavedVariable* variable : saved.variables) {
      if (!variable->has_hooks()) {
        continue;
      }
      WithGil gil;
      try {
        const auto hook = variable->retrieve_unpack_hook_data();
        const Object list = own(PyObject_CallFunctionObjArgs(
            hidden_tensors_.get(),
            hook->first.ptr(&hook->first.pyinterpreter()),
            hook->second.ptr(&hook->second.pyinterpreter()), nullptr));
        for (Py_ssize_t i = 0; i < PyList_Size(list.get()); ++i) {
          found.push_back(unwrap(PyList_GET_ITEM(list.get(), i)));
        }
      } catch (const c10::Error&) {
        // The hook is not a Python one.
      }
    }
    return found;
  }

  void refuse_changed(const Kept& kept, const SavedList& saved) const {
    const Tensor &held = shelf_.peek(kept.cell),
                 &source = shelf_.source_of(kept.cell);
    if (!shelf_.has_changed(kept.cell) && is_same_view(held, source)) {
      return;
    }
    // A checkpoint that has recomputed meanwhile no longer reads its arguments.
    const Tensors read = out_of_reach(saved);
    if (std::any_of(read.begin(), read.end(),
                    [&](const Tensor& t) { return t.is_same(source); })) {
      shelf_.read(kept.cell, Shelf::kSaved);
      TORCH_CHECK(
          fits_storage(source) &&
              (held.equal(source) ||
               at::allclose(held, source, 0, 0, /*equal_nan=*/true)),
          "A tensor that a checkpoint, an offloader or a ctx keeps for ",
          saved.node.name(),
          " was overwritten, freed or replaced while a later stage still had "
          "to read it. "
          "Change a copy, or wait until that stage has run.");
    }
  }

  int32_t keep(Node& node, size_t position, Tensor tensor, int32_t until,
               bool was_hooked) {
    const Kept kept{position, shelf_.add_cells(1), was_hooked,
                    tensor.requires_grad(), tensor.unsafeGetTensorImpl()};
    shelf_.put(kept.cell, std::move(tensor), until, node);
    kept_[&node].push_back(kept);
    return kept.cell;
  }

  // Undefined if the node's own tensor will do.
  Tensor stand_in(const Kept& kept, const SavedVariable& variable,
                  bool may_write) const {
    shelf_.refuse_freed(kept.cell, Shelf::kSaved);
    const Tensor& held = shelf_.peek(kept.cell);
    const Tensor raw = variable.get_raw_data().value_or(Tensor());
    const bool is_copy = held.unsafeGetTensorImpl() != kept.original;
    if (!kept.was_hooked &&
        (!raw.defined() || (!is_copy && is_same_view(held, raw)))) {
      return {};
    }
    Tensor tensor = shelf_.read(kept.cell, Shelf::kSaved);
    // Others may share the copy. Copying for them at each such node would be
    // quadratic.
    if (is_copy && may_write) {
      tensor = shelf_.copy(tensor);
    }
    // A reentrant checkpoint computes the gradients of those that have this
    // set.
    const bool requires_grad =
        kept.requires_grad || (raw.defined() && raw.requires_grad());
    return requires_grad && !tensor.requires_grad()
               ? Tensor(tensor.detach().set_requires_grad(true))
               : tensor;
  }

  void exempt_parameters(Node& node) {
    WithGil gil;
    for (size_t i = 0; has(node) && i < kept_.at(&node).size(); ++i) {
      const Tensor raw = shelf_.source_of(kept_.at(&node)[i].cell);
      if (raw.defined() && is_parameter(raw)) {
        shelf_.for_parts(raw, [&](const Tensor& part) {
          shelf_.byte_counter().exempt(part);
        });
      }
    }
  }

  Shelf& shelf_;
  WriteGuard& write_guard_;
  Object hidden_tensors_;
  std::unordered_map<const Node*, std::vector<Kept>> kept_;
};

// The leaves that a checkpoint may read when it recomputes in a later stage.
class CheckpointLeafGuard {
public:
  // The leaf must be as it is now when `stage` begins.
  void watch(Node& leaf, int32_t stage) {
    const Tensor& tensor = variable_of(leaf);
    const int64_t bytes = bytes_of(storage_of(tensor));
    by_stage_.emplace(stage,
                      Mark{&leaf, version_of(tensor),
                           bytes ? tensor.tensor_data() : Tensor(), bytes});
  }

  void check_through(int32_t horizon) {
    while (!by_stage_.empty() && by_stage_.begin()->first <= horizon) {
      const Mark mark = by_stage_.extract(by_stage_.begin()).mapped();
      const Tensor& tensor = variable_of(*mark.leaf);
      const c10::StorageImpl* storage = storage_of(tensor);
      const char* change = version_of(tensor) != mark.version
                               ? "has been modified by an inplace operation"
                           : mark.bytes && (!is_same_view(tensor, mark.alias) ||
                                            bytes_of(storage) < mark.bytes)
                               ? "had its storage freed or replaced"
                               : nullptr;
      TORCH_CHECK(
          !change, "A leaf of shape ", tensor.sym_sizes(), " ", change,
          " while a checkpoint or an offloader still held it for a later "
          "stage. Change a copy, or wait until that stage has run.");
    }
  }

private:
  struct Mark {
    Node* leaf;
    uint32_t version;
    Tensor alias; // undefined if the leaf has no memory
    int64_t bytes;
  };

  std::multimap<int32_t, Mark> by_stage_;
};

} // namespace stagegrad
