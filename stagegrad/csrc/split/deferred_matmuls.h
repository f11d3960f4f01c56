// One run of a Python Function that was declared with `defer_matmuls`.
//
// As with a compiled region, the node itself runs once and returns
// placeholders. Here a tape makes them, and each is filled in when its own edge
// is due.
#pragma once

#include "held/copies.h"
#include "nodes/saved_list.h"
#include "split/two_parts.h"
#include "tape/tape.h"

namespace stagegrad {

class DeferredMatmuls final : public TwoParts {
public:
  struct Outcome {
    Cause cause; // why some of its later work ran in the first run
    std::vector<double> flops; // that wait, per edge
  };

  DeferredMatmuls(Shelf& shelf, Streams& streams, PyObject* plain_product)
      : TwoParts(shelf), streams_(streams),
        plain_product_(Py_NewRef(plain_product)) {}

  // If nothing can wait, the first run turns LATER into NOW.
  Tensors run(const Run& run, Tensors& gradients) override {
    Node& node = node_at(run.node);
    Tensors outputs =
        run.first ? begin(run, gradients) : Tensors(node.num_outputs());
    const auto found = waiting_.find(&node);
    if (found == waiting_.end()) {
      return outputs;
    }
    for (size_t edge = 0; edge < outputs.size(); ++edge) {
      Promised& promised = found->second.edges[edge];
      if (run.wants[edge] >= NOW && promised.placeholder.defined()) {
        RECORD_FUNCTION(node.name(), c10::ArrayRef<const c10::IValue>());
        outputs[edge] = std::move(promised.placeholder);
        fill(outputs[edge], promised.first_cell);
      }
    }
    store_or_fetch_outputs(run, outputs);
    if (run.last) {
      waiting_.erase(found);
    }
    return outputs;
  }

  std::vector<HeldOperand> operands(Node& node, int32_t stash) const override {
    const auto found = waiting_.find(&node);
    return cells(stash, found == waiting_.end() ? stash : found->second.end);
  }

  // Null unless the node has run under a tape.
  const Outcome* outcome(const Node& node) const {
    const auto found = outcomes_.find(&node);
    return found == outcomes_.end() ? nullptr : &found->second;
  }

private:
  struct Promised {
    Tensor placeholder;      // undefined where the output is real
    int32_t first_cell = -1; // of the operands of its product
  };

  struct Waiting {
    std::vector<Promised> edges;
    int32_t end = 0; // of the node's cells
  };

  // A tensor that the backward is given, and who else could reach it then.
  struct Given {
    Tensor tensor;
    int64_t holders;
  };

  Tensors begin(const Run& run, Tensors& gradients) {
    Node& node = node_at(run.node);
    const std::vector<Given> given = given_to(node, gradients);
    const auto tape =
        std::make_shared<Tape>(shelf_, streams_.of(node),
                               [&](const Tensor& left, const Tensor& right) {
                                 return plain_product(node, left, right);
                               });
    Tensors outputs = tape->record([&] { return node(std::move(gradients)); });
    gradients.clear();
    tape->close([&] { make_what_cannot_wait(run, *tape, outputs); });
    const bool some_wait =
        std::any_of(outputs.begin(), outputs.end(), Placeholder::call_of);
    Outcome& outcome = outcomes_[&node];
    outcome = {find_cause(run, tape->cause_tracker, outputs, some_wait),
               std::vector<double>(outputs.size())};
    if (some_wait) {
      shelve(run, given, outputs, outcome);
    } else {
      std::replace(run.wants, run.wants + outputs.size(), LATER, NOW);
    }
    return outputs;
  }

  static void make_what_cannot_wait(const Run& run, Tape& tape,
                                    Tensors& outputs) {
    // A call is referred to by each placeholder for it. These are ours.
    std::unordered_map<const Call*, long> known;
    for (size_t edge = 0; edge < outputs.size(); ++edge) {
      Call* call = Placeholder::call_of(outputs[edge]);
      if (call && run.wants[edge] == UNWANTED) {
        outputs[edge].reset();
      } else if (call &&
                 (run.wants[edge] >= NOW || !storage_of(outputs[edge]))) {
        tape.make(*call, {causes::kUsed, "a tensor subclass"});
      } else if (call) {
        outputs[edge] = quiet_alias(outputs[edge]);
        ++known[call];
      }
    }
    const auto pending = tape.pending();
    for (const auto& call : pending) {
      ++known[call.get()];
      ++known[Placeholder::call_of(call->operands[0])];
    }
    std::vector<Call*> kept;
    for (const auto& call : pending) {
      if (call.use_count() > known[call.get()]) {
        kept.push_back(call.get());
      }
    }
    for (Call* call : kept) {
      tape.make(*call, {causes::kKept});
    }
    for (const auto& call : pending) { // a cast alone is not worth keeping
      if (!call->is_made && product_of(*call).flops == 0) {
        tape.make(*call, {causes::kKept});
      }
    }
  }

  // Follows casts back to the first call that has not been made.
  static Call& product_of(Call& call) {
    Call* source =
        call.flops > 0 ? nullptr : Placeholder::call_of(call.operands[0]);
    return source ? product_of(*source) : call;
  }

  static Cause find_cause(const Run& run, const CauseTracker& cause_tracker,
                          const Tensors& outputs, bool some_wait) {
    CauseTracker::Set due = 0, later = 0;
    bool has_later_matrix = false;
    for (size_t edge = 0; edge < outputs.size(); ++edge) {
      const auto sources = cause_tracker.sources_of(outputs[edge]);
      if (run.wants[edge] >= NOW) {
        due |= sources;
      } else if (run.wants[edge] == LATER) {
        later |= sources;
        has_later_matrix |= is_matrix(node_at(run.node).next_edge(edge));
      }
    }
    Cause cause = cause_tracker.cause_among(later & ~due);
    if (cause.kind || some_wait || !has_later_matrix || later) {
      return cause;
    }
    // The weight's gradient went somewhere else, or came from another kernel.
    cause = cause_tracker.cause_among(~due);
    return cause.kind ? cause : Cause{causes::kUnseen};
  }

  static bool is_matrix(const Edge& edge) {
    const auto& slot = edge.function->input_metadata(edge.input_nr);
    return !slot.was_default_constructed() && !slot.is_nested_tensor() &&
           slot.shape_as_dim_vector().size() > 1;
  }

  void shelve(const Run& run, const std::vector<Given>& given, Tensors& outputs,
              Outcome& outcome) {
    Node& node = node_at(run.node);
    Waiting& waiting = waiting_[&node];
    waiting.edges.resize(outputs.size());
    *run.stash = shelf_.add_cells(outputs.size());
    const int32_t first_operand = shelf_.size();
    std::unordered_map<const Call*, int32_t> first_cells;
    for (size_t edge = 0; edge < outputs.size(); ++edge) {
      Tensor& output = outputs[edge];
      if (Call* call = Placeholder::call_of(output)) {
        Call& product = product_of(*call);
        const auto [entry, is_new] =
            first_cells.emplace(&product, shelf_.size());
        for (size_t i = 0; is_new && i < product.operands.size(); ++i) {
          shelf_.put(shelf_.add_cells(1), std::move(product.operands[i]),
                     run.last_stage, node);
        }
        outcome.flops[edge] = is_new ? product.flops : 0;
        waiting.edges[edge] = {std::move(output), entry->second};
      } else if (run.wants[edge] == LATER && output.defined() &&
                 (!is_private(output) || is_foreign(*storage_of(output)))) {
        output = shelf_.copy(output); // it may lie in a buffer that is reused
      }
    }
    waiting.end = shelf_.size();
    // A backward that made one on a side stream took it to be freed by now.
    for (int32_t cell = first_operand; cell < waiting.end; ++cell) {
      streams_.record_use(shelf_.peek(cell));
    }
    copy_reachable(first_operand, waiting.end, given);
  }

  void fill(const Tensor& placeholder, int32_t first_cell) {
    Call* call = Placeholder::call_of(placeholder);
    if (!call) {
      return;
    }
    if (call->flops == 0) {
      fill(call->operands[0], first_cell);
    }
    for (size_t i = 0; call->flops > 0 && i < call->operands.size(); ++i) {
      shelf_.read(first_cell + i, Shelf::kSaved);
      call->operands[i] = shelf_.take(first_cell + i);
    }
    call->make();
  }

  // ---- Operands that others can reach
  //
  // The shelf and the write guard look after an incoming gradient and a
  // saved activation, as for any matmul. Anything else may be a workspace that
  // the next layer overwrites, unless nothing else refers to it.

  static Py_ssize_t python_holders(const at::TensorBase& tensor) {
    const PyObject* object =
        tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj();
    return object ? Py_REFCNT(const_cast<PyObject*>(object)) - 1 : 0;
  }

  static int64_t holders_of(const Tensor& tensor) {
    return tensor.storage().use_count() + python_holders(tensor) +
           (tensor.is_view() ? python_holders(tensor._base()) : 0);
  }

  static std::vector<Given> given_to(Node& node, const Tensors& gradients) {
    std::vector<Given> given;
    const SavedList saved(node);
    const auto add = [&](const Tensor& tensor, bool is_guarded) {
      if (storage_of(tensor) &&
          (is_guarded || (holders_of(tensor) == 1 + tensor.is_view() &&
                          !is_foreign(*storage_of(tensor))))) {
        given.push_back({tensor, holders_of(tensor)});
      }
    };
    for (const Tensor& gradient : gradients) {
      add(gradient, true);
    }
    for (const SavedVariable* variable : saved.variables) {
      const Tensor raw = variable->get_raw_data().value_or(Tensor());
      add(raw, raw.defined() && raw.requires_grad());
    }
    return given;
  }

  void copy_reachable(int32_t first, int32_t end,
                      const std::vector<Given>& given) {
    std::unordered_map<const c10::StorageImpl*, int64_t> ours;
    for (int32_t cell = first; cell < end; ++cell) {
      ++ours[storage_of(shelf_.peek(cell))];
    }
    std::vector<int32_t> reachable;
    for (int32_t cell = first; cell < end; ++cell) {
      const Tensor& operand = shelf_.peek(cell);
      const c10::StorageImpl* storage = storage_of(operand);
      if (!storage) {
        continue; // a subclass, for which a library's rule vouches
      }
      bool is_given = false, has_gained = false;
      for (const Given& entry : given) {
        if (storage_of(entry.tensor) == storage) {
          is_given = true;
          has_gained |=
              holders_of(entry.tensor) > entry.holders + ours[storage];
        }
      }
      if (is_given ? has_gained
                   : is_foreign(*storage) ||
                         static_cast<int64_t>(operand.storage().use_count()) >
                             ours[storage]) {
        reachable.push_back(cell);
      }
    }
    Copier copier(shelf_, streams_);
    for (const int32_t cell : reachable) {
      copier.copy(cell);
    }
  }

  std::optional<at::ScalarType> plain_product(Node& node, const Tensor& left,
                                              const Tensor& right) const {
    WithGil gil;
    const Object dtype = own(PyObject_CallFunctionObjArgs(
        plain_product_.get(), wrap(node).get(), wrap(left).get(),
        wrap(right).get(), nullptr));
    if (!THPDtype_Check(dtype.get())) {
      return std::nullopt;
    }
    return reinterpret_cast<THPDtype*>(dtype.get())->scalar_type;
  }

  Streams& streams_;
  Object plain_product_;
  std::unordered_map<const Node*, Waiting> waiting_;
  std::unordered_map<const Node*, Outcome> outcomes_;
};

} // namespace stagegrad
