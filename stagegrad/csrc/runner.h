// One run of one node: hooks, the kernel, validation and release, in the order
// that torch's engine keeps.
#pragma once

#include "exec/anomalies.h"
#include "exec/nested_passes.h"
#include "exec/task.h"
#include "exec/validation.h"
#include "held/saved_guards.h"
#include "held/write_guard.h"
#include "split/deferred_matmuls.h"
#include "split/regions.h"
#include "split/splittables.h"
#include "split/twins.h"

namespace stagegrad {

class Runner {
public:
  Runner(Shelf& shelf, Streams& streams, Task& task, const Settings& settings)
      : write_guard(shelf, streams, settings.buffers_are_stable),
        saved_guard(shelf, write_guard, settings.hidden_tensors),
        matmuls(shelf, streams, settings.plain_product), shelf_(shelf),
        streams_(streams), task_(task), retain_graph_(settings.retain_graph),
        is_guarded_(settings.guarded), twins_(shelf, streams, fusion),
        regions_(shelf, settings.deferral) {}

  void begin_stage() {
    is_profiled_ = at::hasCallbacks();
    is_nested_ = NestedWatch::is_on();
  }

  // Null for a node that is called as it is, under the graph task's mask.
  Splitter* splitter_for(uint32_t traits) {
    if (traits & HEAVY) {
      return &twins_;
    }
    if (traits & TWO_PART) {
      return traits & DEFERS ? static_cast<Splitter*>(&matmuls) : &regions_;
    }
    return traits & SPLITTABLE ? &splittables_ : nullptr;
  }

  void run(Run& run) {
    Node& node = node_at(run.node);
    stream_ = streams_.of(node);
    const c10::OptionalStreamGuard on_stream(stream_);
    // GCC fills an empty optional with zeros, and these guards are large.
    std::unique_ptr<at::RecordFunction> event;
    if (C10_UNLIKELY(is_profiled_)) {
      event = std::make_unique<at::RecordFunction>(at::RecordScope::FUNCTION);
      announce(node, *event);
    }
    if (C10_UNLIKELY(is_nested_)) {
      NestedWatch::note(node);
    }
    explain_errors(node, [&] {
      gather(node, run.first_slot);
      const uint32_t hooked = hooks_of(node);
      // Custom code may leave a mode on, which must not reach the next node.
      std::unique_ptr<at::ThreadLocalStateGuard> modes;
      std::optional<NestedWatch> watch;
      if (hooked || !(run.traits & (BUILTIN | LEAF))) {
        lend_inputs();
        if ((hooked & USER_HOOK) || (run.traits & WRITES)) {
          modes = std::make_unique<at::ThreadLocalStateGuard>(
              at::ThreadLocalState());
          if (is_guarded_ && !(run.traits & LEAF)) {
            watch.emplace(nested);
          }
        }
      }
      if (hooked) {
        run_pre_hooks(run, node);
      }
      evaluate(run, node);
    });
  }

  // For a target whose node does not run.
  void run_tensor_hooks(Node& node, int32_t first_slot, bool retain_grad) {
    const c10::OptionalStreamGuard on_stream(streams_.of(node));
    explain_errors(node, [&] {
      gather(node, first_slot);
      lend_inputs();
      around_hooks(inputs_, [&] { apply_tensor_hooks(node, retain_grad); });
      // The node does not run, so hooks that were meant for it never fire.
      task_.take_pre_hooks();
      task_.take_post_hooks();
      stow(node, first_slot, /*until=*/-1);
    });
  }

  void deliver(uint32_t edge, Node& consumer, int32_t cell, int32_t until) {
    if (outputs[edge].defined()) {
      add(std::move(outputs[edge]), stream_, consumer, cell, until);
    }
  }

  void add(Tensor&& gradient, const OptionalStream& producer, Node& consumer,
           int32_t cell, int32_t until) {
    shelf_.put(cell,
               streams_.add(shelf_.take_gradient(cell), std::move(gradient),
                            producer, consumer),
               until, consumer);
  }

  Tensors outputs; // of the latest run
  NestedWatch::Nodes
      nested; // what a pass nested in it ran, if that filled a `.grad`
  Fusion fusion;
  WriteGuard write_guard;
  SavedTensorGuard saved_guard;
  DeferredMatmuls matmuls;

private:
  static void announce(Node& node, at::RecordFunction& event) {
    if (event.isActive()) {
      event.before(
          c10::str("autograd::engine::evaluate_function: ", node.name()));
    }
  }

  // In anomaly mode, an error comes with the forward call that made the node.
  template <class Function>
  static void explain_errors(Node& node, const Function& work) {
    const auto explain = [&] {
      if (autograd::AnomalyMode::is_enabled()) {
        node.metadata()->print_stack(node.name());
      }
    };
    try {
      work();
    } catch (python_error& error) {
      error.persist();
      explain();
      throw;
    } catch (const std::exception&) {
      explain();
      throw;
    }
  }

  void gather(Node& node, int32_t first_slot) {
    inputs_.clear();
    for (uint32_t slot = 0; slot < node.num_inputs(); ++slot) {
      inputs_.push_back(shelf_.take_gradient(first_slot + slot));
    }
  }

  void stow(Node& node, int32_t first_slot, int32_t until) {
    for (size_t slot = 0; slot < inputs_.size(); ++slot) {
      shelf_.put(first_slot + slot, std::move(inputs_[slot]), until, node);
    }
  }

  // See Note [Deferred tensors].
  void lend_inputs() {
    for (Tensor& input : inputs_) {
      write_guard.lend(input);
    }
  }

  // See Note [Raw writes]. `call` replaces `gradients` by what hooks return.
  template <class Call>
  void around_hooks(Tensors& gradients, const Call& call) {
    if (!is_guarded_) {
      return call();
    }
    write_guard.before_hooks();
    const WriteGuard::Storages given = write_guard.storages_of(gradients);
    call();
    write_guard.mark_buffers(gradients, given);
  }

  // By index, because a hook may register another.
  template <class Hooks> void apply_hooks(const Hooks& hooks) {
    for (size_t i = 0; i < hooks.size(); ++i) {
      inputs_ = (*hooks[i])(inputs_);
    }
  }

  void apply_tensor_hooks(Node& node, bool retain_grad) {
    apply_hooks(node.tensor_pre_hooks());
    if (retain_grad) {
      for (const auto& entry : node.retains_grad_hooks()) {
        inputs_ = (*entry.second)(inputs_);
      }
    }
  }

  void run_pre_hooks(Run& run, Node& node) {
    if (run.first) {
      around_hooks(inputs_, [&] {
        apply_tensor_hooks(node, /*retain_grad=*/true);
        apply_hooks(node.pre_hooks());
        apply_hooks(task_.take_pre_hooks());
      });
    }
    if ((run.traits & LEAF) ||
        (node.post_hooks().empty() && !task_.has_gained_post_hooks())) {
      return;
    }
    TORCH_CHECK(run.first, "A post-hook was registered on ", node.name(),
                " after some of its gradients had been computed. Register it "
                "before the backward pass starts.");
    // A post-hook sees all the outputs at once. A pre-hook may just have added
    // it.
    for (uint32_t edge = 0; edge < node.num_outputs(); ++edge) {
      run.wants[edge] = run.wants[edge] == UNWANTED ? UNWANTED : NOW;
    }
    run.last = true;
  }

  void evaluate(Run& run, Node& node) {
    const bool whole = run.first && run.last;
    Splitter* splitter = splitter_for(run.traits);
    splitter = splitter && splitter->takes(run) ? splitter : nullptr;
    const bool done_with_node =
        splitter && splitter->properties.reads_node_once ? run.first : run.last;
    const bool release = done_with_node && !retain_graph_;
    task_.set_keep_graph(!release);
    if (release) {
      node.will_release_variables();
    }

    // An AccumulateGrad allows for exactly this one extra reference.
    const bool post_hooked =
        !node.post_hooks().empty() || task_.has_gained_post_hooks();
    const Tensors seen_by_post_hooks = post_hooked ? inputs_ : Tensors();
    // The later runs of a node whose matmuls wait call none of its code.
    const bool is_taped = splitter == &matmuls;
    const bool writes =
        is_guarded_ && (run.traits & WRITES) && (run.first || !is_taped);
    const WriteGuard::Storages given =
        writes ? write_guard.storages_of(inputs_) : WriteGuard::Storages();
    const int32_t first_new_cell = shelf_.size();
    const bool seeks_anomalies = autograd::AnomalyMode::is_enabled();
    const uint64_t first_new_node =
        seeks_anomalies ? at::sequence_number::peek() : 0;
    if (is_taped &&
        run.first) { // so that it can tell saved tensors from others
      saved_guard.unpack_hooked(node, /*until=*/-1);
    }
    if (splitter == &twins_ && run.first && !run.last) {
      write_guard.find_inputs(SavedList(node));
    }
    if (writes || (run.traits & SPLITTABLE) || saved_guard.has(node)) {
      compute_with_stand_ins(run, node, splitter, writes);
    } else {
      compute(run, node, splitter);
    }
    if (is_taped &&
        std::count(run.wants, run.wants + node.num_outputs(), LATER) == 0) {
      run.last = true;
    }
    if (done_with_node) {
      saved_guard.forget(node);
      if (!run.last) {
        write_guard.note_operands(node, first_new_cell);
      }
    } else if (run.first && !(run.traits & LEAF)) {
      saved_guard.watch(node, run.last_stage);
    }
    if (!run.last && !(run.traits & LEAF) &&
        (!splitter || splitter->properties.rereads_gradients)) {
      stow(node, run.first_slot, run.last_stage);
    }
    inputs_.clear();

    for (size_t edge = 0; !whole && edge < outputs.size(); ++edge) {
      if (edge < node.num_outputs() && run.wants[edge] < NOW) {
        outputs[edge].reset();
      }
    }
    validate(node, outputs);
    if (!node.post_hooks().empty() || task_.has_gained_post_hooks()) {
      around_hooks(outputs,
                   [&] { run_post_hooks(run, node, seen_by_post_hooks); });
    }
    if (release) {
      node.release_variables();
    }
    if (writes) {
      write_guard.mark_buffers(outputs, given);
    }
    if (seeks_anomalies) {
      adopt_new_nodes(node, outputs, first_new_node);
      if (autograd::AnomalyMode::should_check_nan()) {
        refuse_nans(node, outputs);
      }
    }
  }

  void compute(const Run& run, Node& node, Splitter* splitter) {
    if (splitter) {
      outputs = splitter->run(run, inputs_);
    } else if (run.traits & LEAF) {
      accumulate(run, node);
    } else if (run.traits & STATELESS) {
      call_stateless(node);
    } else {
      outputs = call(run, node);
    }
  }

  void compute_with_stand_ins(const Run& run, Node& node, Splitter* splitter,
                              bool writes) {
    const bool is_splittable = run.traits & SPLITTABLE;
    // A run rewrites `ctx`, which threads share along with a retained graph.
    // Taking the lock before the GIL keeps the two from waiting for each other.
    std::unique_lock<std::mutex> lock(mutex_of(node), std::defer_lock);
    if (is_splittable) {
      lock.lock();
    }
    // A splittable backward needs its saved tensors again, so it leaves them
    // alone.
    const bool may_write_saved = writes &&
                                 (!is_splittable || (run.first && run.last)) &&
                                 shelf_.may_defer_some();
    if (run.first && splitter != &matmuls &&
        (may_write_saved || (is_splittable && !run.last))) {
      saved_guard.unpack_hooked(node, run.last ? -1 : run.last_stage);
    }
    std::optional<SavedTensorGuard::StandIns> stand_ins;
    if (saved_guard.has(node)) {
      stand_ins.emplace(saved_guard, node, may_write_saved);
    }
    if (writes) {
      write_guard.before_node(node, may_write_saved);
    }
    compute(run, node, splitter);
  }

  void run_post_hooks(const Run& run, Node& node, const Tensors& inputs) {
    const auto& own_hooks = node.post_hooks();
    for (size_t i = 0; i < own_hooks.size(); ++i) {
      if (run.traits & LEAF) {
        // A leaf that accumulates early leaves DDP's hook for its own stage.
        if (!(is_reducer_hook(*own_hooks[i]) ? run.last : run.first)) {
          continue;
        }
      } else {
        TORCH_CHECK(run.first && run.last, "A post-hook was registered on ",
                    node.name(),
                    " while it was split. Register it before the backward pass "
                    "starts.");
      }
      outputs = (*own_hooks[i])(outputs, inputs);
    }
    while (task_.has_gained_post_hooks()) {
      for (const auto& hook : task_.take_post_hooks()) {
        const auto before = fingerprint(outputs);
        const Tensors held = outputs; // so that no address is reused
        outputs = (*hook)(outputs, inputs);
        TORCH_CHECK(
            (run.first && run.last) || fingerprint(outputs) == before,
            "A hook that was put on the running node changed a gradient of ",
            node.name(),
            ", which is split, so it cannot see them all. Register it with "
            "Node.register_hook before the backward pass starts.");
      }
    }
    TORCH_CHECK(outputs.size() == node.num_outputs(), "A post-hook of ",
                node.name(), " changed the number of its gradients.");
  }

  static std::vector<std::pair<const void*, uint32_t>>
  fingerprint(const Tensors& tensors) {
    std::vector<std::pair<const void*, uint32_t>> marks;
    for (const Tensor& tensor : tensors) {
      marks.emplace_back(tensor.unsafeGetTensorImpl(),
                         tensor.defined() ? version_of(tensor) : 0);
    }
    return marks;
  }

  Tensors call(const Run& run, Node& node) {
    std::optional<Task::Mask> mask;
    if (!(run.traits & PYTHON) && skips_an_edge(run)) {
      mask.emplace(task_, node);
      for (uint32_t edge = 0; edge < node.num_outputs(); ++edge) {
        // CopySlices asserts that the base is wanted if its view is.
        if (run.wants[edge] >= NOW ||
            (edge == 0 && is_one_of<autograd::CopySlices>(node))) {
          mask->allow(node.next_edge(edge));
        }
      }
    }
    return run.last ? node(std::move(inputs_)) : node(Tensors(inputs_));
  }

  void call_stateless(Node& node) {
    const BelowAutograd below({inputs_},
                              /*track_views=*/!is_private(inputs_.at(0)));
    if (shortcuts::are_unseen(below) &&
        shortcuts::undo_view(node, inputs_[0])) {
      outputs.swap(inputs_);
    } else {
      outputs = node(std::move(inputs_));
    }
  }

  void accumulate(const Run& run, Node& leaf) {
    Tensor& gradient = inputs_.at(0);
    if (!run.first) {
      return;
    }
    // The node asks whether the leaf is frozen now, but the first stage
    // decides.
    if (!shelf_.is_first_stage()) {
      if (run.traits & FROZEN) {
        return;
      }
      TORCH_CHECK(
          variable_of(leaf).requires_grad(), "A leaf of shape ",
          variable_of(leaf).sym_sizes(),
          " was frozen while its gradient still waited for a later stage, "
          "so that gradient would be lost. Finish the pass before you "
          "call requires_grad_(False), or close() it.");
    }
    // Releases differ in whether the node calls this hook for no gradient.
    if (!gradient.defined() && fusion.has_added_into(leaf)) {
      if (const auto& hook = leaf.tensor_post_acc_grad_hooks()) {
        (*hook)(variable_of(leaf));
      }
      return;
    }
    // A first gradient becomes `.grad` without a copy, even if it is a view.
    if (!variable_of(leaf).grad().defined() &&
        shelf_.may_overlap_deferred(gradient)) {
      gradient = shelf_.copy(gradient);
    }
    outputs = leaf(std::move(inputs_));
  }

  Shelf& shelf_;
  Streams& streams_;
  Task& task_;
  const bool retain_graph_;
  const bool is_guarded_;
  bool is_profiled_ = false;
  bool is_nested_ = false; // inside a node of another pass of ours
  Twins twins_;
  Regions regions_;
  Splittables splittables_;
  Tensors inputs_; // reused, so that a run allocates no list
  OptionalStream stream_;
};

} // namespace stagegrad
