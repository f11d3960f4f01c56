// Keeps deferred tensors away from memory that others may write to.
//
// Note [Raw writes]
// A Triton kernel or a receive moves no version counter, so the shelf cannot
// see what it does. Take a Function that writes dX over its saved X, where a
// matmul beside it also keeps X for dW. torch runs that matmul first and is
// right. We would read dX for X, so we must copy first. These may be written:
//  - a seed or an input, which the caller may receive into again;
//  - what a custom node saved, kept on its `ctx` or is given;
//  - what a custom node or a hook returned, forward or backward, if somebody
//    else still refers to that memory. It may be a buffer that is reused.
// A graph with no custom node and no hook meets only the first.
//
// Note [Inputs]
// The caller's inputs are marked before the pass begins. But a batch that needs
// no gradient is no target, and an edge does not name its tensor. Those are
// recognised among what built-in nodes have saved, because Python still refers
// to them. A Function's tensors are not searched: it may mean to write to one,
// such as `main_grad`, and must not be given a copy.
#pragma once

#include "held/copies.h"
#include "nodes/saved_list.h"

namespace stagegrad {

class WriteGuard {
public:
  using Storages = c10::SmallVector<const c10::StorageImpl*, 4>;

  WriteGuard(Shelf& shelf, Streams& streams, bool buffers_are_stable)
      : shelf_(shelf), streams_(streams),
        buffers_are_stable_(buffers_are_stable) {}

  void add(const Node& writer) { forward_results_[&writer]; }

  void mark_seed(const Tensor& seed) {
    if (!buffers_are_stable_) {
      shelf_.for_parts(seed, [&](const Tensor& part) { seeds_.mark(part); });
    }
  }

  // See Note [Inputs]. An undefined tensor stands for one behind an edge.
  void mark_input(const Tensor& input) {
    if (!input.defined()) {
      has_unnamed_input_ = true;
    } else if (!input.is_meta() && !is_parameter(input)) {
      shelf_.for_parts(input, [&](const Tensor& part) { inputs_.mark(part); });
    }
  }

  // Call for a node whose saved tensors may wait, before it releases them.
  void find_inputs(const SavedList& saved) {
    if (buffers_are_stable_ || saved.context) {
      return;
    }
    for (const SavedVariable* variable : saved.variables) {
      const Tensor raw = variable->get_raw_data().value_or(Tensor());
      if (raw.defined() && (has_unnamed_input_ || !raw.requires_grad()) &&
          (is_held_by_python(raw.unsafeGetTensorImpl()) ||
           is_held_by_python(base_of(raw).unsafeGetTensorImpl()))) {
        mark_input(raw);
      }
    }
  }

  // Readies a gradient for a hook or a custom node, which may write to it now,
  // or keep it and read it in a later stage.
  void lend(Tensor& gradient) {
    has_lent_ = true;
    const auto is_shared = [&](const Tensor& part) {
      const c10::StorageImpl* storage = storage_of(part);
      return storage && (seeds_.has(part) || shelf_.holds(storage));
    };
    if (!shelf_.is_last_stage() && gradient.defined() &&
        !is_private(gradient) && shelf_.any_part(gradient, is_shared)) {
      gradient = shelf_.copy(gradient);
    }
  }

  // Whether a hook or a custom node might still read it, or write to it.
  bool may_be_borrowed(const Tensor& gradient) const {
    if (has_lent_ && shelf_.may_defer_some() && storage_of(gradient) &&
        !is_private(gradient)) {
      return true;
    }
    return !buffers_.storages.empty() &&
           shelf_.any_part(gradient, [&](const Tensor& part) {
             return buffers_.has(part);
           });
  }

  Storages storages_of(const Tensors& tensors) const {
    Storages storages;
    for (const Tensor& tensor : tensors) {
      if (tensor.defined()) {
        shelf_.for_parts(tensor, [&](const Tensor& part) {
          storages.push_back(storage_of(part));
        });
      }
    }
    std::sort(storages.begin(), storages.end());
    return storages;
  }

  // Call with what custom code returned, and the storages that it was given.
  void mark_buffers(const Tensors& results, const Storages& given) {
    for (const Tensor& result : results) {
      if (!result.defined()) {
        continue;
      }
      const bool is_alone = is_private(result);
      shelf_.for_parts(result, [&](const Tensor& part) {
        const c10::StorageImpl* storage = storage_of(part);
        if (storage && (!is_alone || is_foreign(*storage)) &&
            !std::binary_search(given.begin(), given.end(), storage)) {
          buffers_.mark(part);
        }
      });
    }
  }

  // Call with the cells in which a node has just left its operands.
  void note_operands(Node& reader, int32_t first_cell) {
    if (forward_results_.empty()) {
      return;
    }
    // A product has a cell per operand, in the order of their edges. A region
    // may have saved any of its inputs in any of its cells.
    const Formula* formula = Kinds::of(reader).formula;
    for (uint32_t edge = 0; edge < reader.num_outputs(); ++edge) {
      if (formula && !(formula->operand_edges() >> edge & 1)) {
        continue;
      }
      const int32_t end = formula ? first_cell + 1 : shelf_.size();
      if (end <= shelf_.size()) {
        note_result(reader.next_edge(edge).function.get(), first_cell, end);
      }
      first_cell += formula != nullptr;
    }
  }

  // The cells hold what `node` made, or something derived from it.
  void note_result(Node* node, int32_t first_cell, int32_t end) {
    if (forward_results_.empty()) {
      return;
    }
    const auto found = forward_results_.find(behind_views(node));
    if (found != forward_results_.end()) {
      found->second.emplace_back(first_cell, end);
      producers_.push_back(found->first);
    }
  }

  void before_hooks() { copy_marked(buffers_); }

  void before_node(Node& node, bool may_write_saved) {
    if (!shelf_.may_defer_some()) {
      return;
    }
    copy_marked(buffers_);
    copy_forward_results(&node);
    if (may_write_saved) {
      Copier copier(shelf_, streams_);
      for (const c10::StorageImpl* storage :
           storages_of(tensors_kept_by(node))) {
        for (const int32_t cell : cells_in(storage)) {
          if (&shelf_.reader_of(cell) != &node) {
            copier.copy(cell);
          }
        }
      }
    }
  }

  // Call before a weight is yielded to be updated. A node may read it detached.
  void release_weight(const Tensor& weight) {
    Copier copier(shelf_, streams_);
    for (const c10::StorageImpl* storage : storages_of({weight})) {
      for (const int32_t cell : cells_in(storage)) {
        copier.copy(cell);
      }
    }
  }

  // Call before the caller gets control back.
  void end_stage() {
    copy_marked(seeds_);
    copy_marked(inputs_);
    copy_marked(buffers_);
    for (const Node* producer : std::exchange(producers_, {})) {
      copy_forward_results(producer);
    }
  }

private:
  struct Marked {
    void mark(const Tensor& part) {
      if (const c10::StorageImpl* storage = storage_of(part)) {
        storages.emplace(storage, part.storage().getWeakStorageImpl());
      }
    }
    bool has(const Tensor& part) const {
      return storages.count(storage_of(part));
    }

    // The weak reference keeps the address from being reused, but no memory.
    std::unordered_map<const c10::StorageImpl*,
                       c10::weak_intrusive_ptr<c10::StorageImpl>>
        storages;
    size_t checked = 0; // how many of the shelf's deferrals have been looked at
  };

  std::vector<int32_t> cells_in(const c10::StorageImpl* storage) {
    return storage ? shelf_.cells_in(storage) : std::vector<int32_t>();
  }

  void copy_marked(Marked& marked) {
    if (marked.storages.empty()) {
      return;
    }
    Copier copier(shelf_, streams_);
    for (const size_t end = shelf_.deferrals().size(); marked.checked < end;
         ++marked.checked) {
      const int32_t cell = shelf_.deferrals()[marked.checked];
      const auto parts = shelf_.parts_in(cell);
      if (shelf_.is_deferred(cell) &&
          std::any_of(parts.begin(), parts.end(),
                      [&](const Tensor& part) { return marked.has(part); })) {
        copier.copy(cell);
      }
    }
  }

  // Copies the operands that the node made, unless the shelf alone has them.
  void copy_forward_results(const Node* producer) {
    const auto found = forward_results_.find(producer);
    if (found == forward_results_.end()) {
      return;
    }
    for (const auto& [first, end] : std::exchange(found->second, {})) {
      for (int32_t cell = first; cell < end; ++cell) {
        if (shelf_.is_deferred(cell)) {
          copy_if_reachable(cell);
        }
      }
    }
  }

  // Whether anything but the shelf and the waiting nodes can get at the memory.
  bool is_reachable(const c10::Storage& storage,
                    const std::vector<int32_t>& cells) {
    std::unordered_set<c10::TensorImpl*> known;
    for (const int32_t cell : cells) {
      for (const Tensor& tensor : {shelf_.peek(cell), shelf_.source_of(cell)}) {
        if (tensor.defined()) {
          known.insert(tensor.unsafeGetTensorImpl());
          known.insert(base_of(tensor).unsafeGetTensorImpl());
        }
      }
    }
    return is_foreign(*storage.unsafeGetStorageImpl()) ||
           storage.use_count() > known.size() ||
           std::any_of(known.begin(), known.end(), is_held_by_python);
  }

  void copy_if_reachable(int32_t index) {
    const Tensor& operand = shelf_.peek(index);
    if (!storage_of(operand) || unreachable_.has(operand)) {
      return;
    }
    const std::vector<int32_t> cells = cells_in(storage_of(operand));
    if (is_reachable(operand.storage(), cells)) {
      Copier copier(shelf_, streams_);
      for (const int32_t cell : cells) {
        copier.copy(cell);
      }
    }
    unreachable_.mark(operand); // which is now its copy, if one was made
  }

  // A view or an in-place operation passes on the memory of its first input.
  // Taking any light node for one can only lead to a needless question.
  static const Node* behind_views(Node* node) {
    constexpr int kMostViews = 16; // keeps a long chain from being quadratic
    for (int i = 0; i < kMostViews && node && node->num_outputs() > 0 &&
                    !(Kinds::of(*node).traits & (WRITES | HEAVY));
         ++i) {
      node = node->next_edge(0).function.get();
    }
    return node;
  }

  static Tensors tensors_kept_by(Node& node) {
    const SavedList saved(node);
    Tensors kept = saved.attributes();
    for (const SavedVariable* variable : saved.variables) {
      kept.push_back(variable->get_raw_data().value_or(Tensor()));
    }
    return kept;
  }

  Shelf& shelf_;
  Streams& streams_;
  const bool buffers_are_stable_;
  bool has_unnamed_input_ = false;
  Marked seeds_;
  Marked inputs_;
  Marked buffers_;
  Marked unreachable_; // operands that nothing else can reach
  // For each custom node, the ranges of cells that may hold its forward result.
  std::unordered_map<const Node*, std::vector<std::pair<int32_t, int32_t>>>
      forward_results_;
  std::vector<const Node*> producers_; // those that have some
  bool has_lent_ = false;
};

} // namespace stagegrad
