// Sees each operator that one Python backward calls, and puts its matmuls off.
//
// Note [The tape]
// While a tape is open, its thread dispatches through a key of our own. That
// key comes before autocast, autograd and Python's dispatch modes, so a mode
// that counts FLOPs meets a matmul once, when it really runs. A mode of our own
// would cost tens of microseconds an operator, and turn torch.compile off.
//
// A matmul returns a placeholder, and so do views and casts of one. The call is
// made as soon as anything else reads the result or writes to an operand, so
// the backward cannot tell the difference. Operators declare their writes. From
// torch 2.13 a storage also tells us when somebody takes a writable pointer.
#pragma once

#include "held/shelf.h"
#include "tape/causes.h"
#include "tape/matmul_context.h"
#include "tape/placeholders.h"

namespace stagegrad {

class Tape : public std::enable_shared_from_this<Tape> {
public:
  // Returns the dtype of `mm` of two subclasses, if the result is a plain
  // tensor.
  using PlainProduct = std::function<std::optional<at::ScalarType>(
      const Tensor&, const Tensor&)>;

  Tape(const Shelf& shelf, OptionalStream stream, PlainProduct plain_product)
      : shelf_(shelf), context_(stream),
        plain_product_(std::move(plain_product)) {}

  // Calls `backward` with the tape open. After an error, whatever the
  // traceback or anything else still refers to has its values.
  template <class Backward> Tensors record(const Backward& backward) {
    Tape* const outer = current();
    if (outer) { // it cannot see what happens until this one is closed
      outer->make_all({causes::kContext});
    }
    open();
    try {
      const auto leave = c10::make_scope_exit([&] { current() = outer; });
      const c10::impl::ForceDispatchKeyGuard on(keys_with_ours());
      current() = this;
      return backward();
    } catch (...) {
      abandon();
      throw;
    }
  }

  // Makes a call now, with those that it casts.
  void make(Call& call, const Cause& cause) {
    const Lock lock(mutex_);
    if (call.is_made || !is_open_) {
      return;
    }
    const std::shared_ptr<Call> alive = call.shared_from_this();
    const InKernel in_kernel(true);
    for (const Tensor& operand : call.operands) {
      if (Call* source = Placeholder::call_of(operand)) {
        make(*source, cause);
      }
    }
    // Compiled code moves the version first, and takes its pointer after that.
    refuse_changed(call, /*by_version=*/!kStorageHooks<c10::StorageImpl>);
    context_.restore_for([&] {
      const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
      const Tensors operands = call.operands;
      const auto rewatch = c10::make_scope_exit([&] { watch_again(operands); });
      call.make();
    });
    const CauseTracker::Set sources = cause_tracker.ran(call.product, cause);
    call.for_results([&](const void* storage) {
      cause_tracker.set_sources(storage, sources);
    });
  }

  // The calls that something still refers to, and that have not been made.
  std::vector<std::shared_ptr<Call>> pending() {
    const Lock lock(mutex_);
    std::vector<std::shared_ptr<Call>> found;
    for (const std::weak_ptr<Call>& entry : calls_) {
      if (auto call = entry.lock(); call && !call->is_made) {
        found.push_back(std::move(call));
      }
    }
    return found;
  }

  // `settle` makes the calls that cannot wait. Those that are left, and their
  // operands, are the caller's from then on.
  template <class Settle> void close(const Settle& settle) {
    const Lock lock(mutex_);
    try {
      for (const auto& call : pending()) {
        refuse_changed(*call, /*by_version=*/true);
      }
      settle();
    } catch (...) {
      abandon();
      throw;
    }
    stop();
  }

  CauseTracker cause_tracker;

private:
  using Kind = OperatorKind;
  using Stack = torch::jit::Stack;

  // No build of torch registers anything for this key.
  static constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
  static constexpr c10::DispatchKeySet kAfterKey{
      c10::DispatchKeySet::FULL_AFTER, kKey};
  static constexpr c10::DispatchKeySet kAboveKernels =
      c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER,
                          c10::DispatchKey::BackendSelect);

  // A backward may hand a tensor to another thread, which may hold the GIL.
  class Lock {
  public:
    explicit Lock(std::recursive_mutex& mutex)
        : lock_(mutex, std::try_to_lock) {
      if (!lock_) {
        std::optional<pybind11::gil_scoped_release> no_gil;
        if (PyGILState_Check()) {
          no_gil.emplace();
        }
        lock_.lock();
      }
    }

  private:
    std::unique_lock<std::recursive_mutex> lock_;
  };

  // Many of torch's kernels take writable pointers to what they only read.
  class InKernel {
  public:
    explicit InKernel(bool value) : before_(std::exchange(is_on(), value)) {}
    ~InKernel() { is_on() = before_; }
    static bool& is_on() {
      static thread_local bool value = false;
      return value;
    }

  private:
    bool before_;
  };

  struct Operand {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage; // keeps its address
    c10::SmallVector<std::weak_ptr<Call>, 2> readers;
    bool is_watched = false;
  };

  struct OpenTapes {
    std::mutex mutex;
    std::vector<std::shared_ptr<Tape>> tapes;
  };

  static OpenTapes& open_tapes() {
    static auto* all = new OpenTapes();
    return *all;
  }

  static Tape*& current() {
    static thread_local Tape* tape = nullptr;
    return tape;
  }

  static c10::impl::LocalDispatchKeySet keys_with_ours() {
    c10::impl::LocalDispatchKeySet keys =
        c10::impl::tls_local_dispatch_key_set();
    keys.included_ = keys.included_.add(kKey);
    keys.excluded_ = keys.excluded_.remove(kKey);
    return keys;
  }

  void open() {
    // It stays registered until the process ends.
    [[maybe_unused]] static const auto* library = [] {
      auto* made = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__,
                                      __LINE__);
      made->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
      return made;
    }();
    is_open_ = true;
    const std::lock_guard<std::mutex> lock(open_tapes().mutex);
    open_tapes().tapes.push_back(shared_from_this());
  }

  void abandon() noexcept {
    const Lock lock(mutex_);
    for (const auto& call : pending()) {
      try {
        make(*call, {causes::kKept});
      } catch (...) {
        // Reading this result raises. The first error is the one to report.
      }
    }
    stop();
  }

  void stop() noexcept {
    is_open_ = false;
    auto& [mutex, tapes] = open_tapes();
    const std::lock_guard<std::mutex> lock(mutex);
    for (const auto& [storage, operand] : operands_) {
      if (operand.is_watched) {
        unwatch_writes(*storage);
      }
    }
    operands_.clear();
    tapes.erase(std::remove(tapes.begin(), tapes.end(), shared_from_this()),
                tapes.end());
  }

  static void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        Stack* stack) {
    if (Tape* tape = current()) {
      tape->see(op, keys & kAfterKey, *stack);
    } else { // on a thread that was given a copy of this one's state
      op.redispatchBoxed(keys & kAfterKey, stack);
    }
  }

  void see(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
           Stack& stack) {
    const Kind kind = Kind::of(op);
    const Arguments given =
        torch::jit::last(stack, op.schema().arguments().size());
    if (kind.written) {
      before_writes(op, kind, given);
    }
    // These call the dispatcher again, and we see what they call.
    if (kind.role == Kind::COMPOSITE ||
        keys.has_any(c10::autocast_dispatch_keyset)) {
      return op.redispatchBoxed(keys, &stack);
    }
    const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
    CauseTracker::Set sources = 0;
    Tensors touched;
    {
      const Lock lock(mutex_);
      if ((kind.role == Kind::VIEW && put_off_view(op, given, stack)) ||
          (kind.role == Kind::CAST && put_off_cast(op, kind, given, stack))) {
        return;
      }
      for (const c10::IValue& value : given) {
        for_tensors(value, [&](const Tensor& tensor) {
          if (Call* call = Placeholder::call_of(tensor)) {
            make(*call, {causes::kUsed, op.schema().name()});
          }
          if (!kind.is_aten || operands_.count(storage_of(tensor))) {
            touched.push_back(tensor);
          }
        });
      }
      await_calls();
      sources = cause_tracker.sources_of(given);
      if (kind.role >= Kind::PRODUCT) {
        const size_t product = cause_tracker.add(sources);
        const char* refusal = put_off_product(op, kind, given, stack, product);
        if (!refusal) {
          return;
        }
        sources = cause_tracker.ran(product, {refusal, op.schema().name()});
      }
    }
    {
      const InKernel in_kernel(kind.is_aten);
      const auto rewatch = c10::make_scope_exit([&] { watch_again(touched); });
      op.redispatchBoxed(keys, &stack);
    }
    const Lock lock(mutex_);
    if (cause_tracker.has_run_some()) {
      cause_tracker.set_sources(
          torch::jit::last(stack, op.schema().returns().size()), sources);
      for (size_t i = 0; !kind.is_aten && i < touched.size(); ++i) {
        cause_tracker.set_sources(storage_of(touched[i]), sources);
      }
    }
  }

  // ---- Putting calls off

  static bool records_history(const Tensor& tensor) {
    return at::GradMode::is_enabled() && tensor.requires_grad();
  }

  static Call* plain_call_of(const Tensor& tensor) {
    return storage_of(tensor) && !records_history(tensor) &&
                   !c10::InferenceMode::is_enabled()
               ? Placeholder::call_of(tensor)
               : nullptr;
  }

  bool put_off_view(const c10::OperatorHandle& op, Arguments given,
                    Stack& stack) {
    const Tensor base = given[0].toTensor();
    Call* call = plain_call_of(base);
    if (!call) {
      return false;
    }
    stack[stack.size() - given.size()] = Placeholder::unguarded(base);
    {
      const c10::impl::ExcludeDispatchKeyGuard bare(kAboveKernels);
      op.callBoxed(stack);
    }
    Tensors views;
    for_tensors(stack.back(), [&](const Tensor& view) {
      views.push_back(Placeholder::make(view, call->shared_from_this()));
      autograd::impl::set_version_counter(
          views.back(), autograd::impl::version_counter(base));
    });
    stack.back() =
        stack.back().isList() ? c10::IValue(views) : c10::IValue(views[0]);
    return true;
  }

  bool put_off_cast(const c10::OperatorHandle& op, const Kind& kind,
                    Arguments given, Stack& stack) {
    const Call* source = plain_call_of(given[0].toTensor());
    const auto forecast =
        source && context_.is_unchanged() ? kind.forecast(given) : std::nullopt;
    if (!forecast || given[0].toTensor().numel() == 0) {
      return false;
    }
    const auto call = std::make_shared<Call>(op, given, 0);
    enlist(call, source->product);
    Tensor result =
        call->promise(0, forecast->result, given[0].toTensor().device());
    torch::jit::drop(stack, given.size());
    stack.emplace_back(std::move(result));
    return true;
  }

  // Returns why it must run now, or null if `stack` now holds its placeholders.
  const char* put_off_product(const c10::OperatorHandle& op, const Kind& kind,
                              Arguments given, Stack& stack, size_t product) {
    if (kind.role == Kind::PRODUCT_IN_PLACE) {
      return causes::kInPlace;
    }
    const c10::Device device = given[0].toTensor().device();
    bool are_plain = true, needs_history = false;
    for (const c10::IValue& value : given) {
      for_tensors(value, [&](const Tensor& tensor) {
        are_plain &= is_plain(tensor) && tensor.device() == device;
        needs_history |= records_history(tensor);
      });
    }
    if (!has_ordinary_storages(device)) {
      return causes::kOperands;
    }
    if (needs_history || !context_.is_unchanged() || !context_.covers(device)) {
      return causes::kContext;
    }
    const auto forecast =
        are_plain ? kind.forecast(given) : forecast_for_subclasses(op, given);
    if (!forecast || forecast->flops == 0) {
      return forecast ? causes::kEmpty : causes::kOperands;
    }
    Tensors results;
    if (kind.role == Kind::PRODUCT) {
      const auto call = std::make_shared<Call>(op, given, forecast->flops);
      enlist(call, product);
      results.push_back(call->promise(0, forecast->result, device));
    } else if (!put_off_convolution(op, given, *forecast, product, results)) {
      return causes::kOperands;
    }
    torch::jit::drop(stack, given.size());
    stack.insert(stack.end(), results.begin(), results.end());
    return nullptr;
  }

  // One call for the input, and one for the weight and the bias, which some
  // kernels can only make together.
  bool put_off_convolution(const c10::OperatorHandle& op, Arguments given,
                           const Forecast& for_input, size_t product,
                           Tensors& results) {
    constexpr size_t kInput = 1, kWeight = 2, kGroups = 9, kMask = 10;
    const c10::List<bool> mask = given[kMask].toBoolList();
    const Tensor &input = given[kInput].toTensor(),
                 &weight = given[kWeight].toTensor();
    if (mask.size() != 3 || (mask[2] && !mask[1])) {
      return false;
    }
    results.resize(3);
    if (mask[0]) {
      const auto call = std::make_shared<Call>(op, given, for_input.flops);
      call->set_argument(kMask, c10::List<bool>({true, false, false}));
      enlist(call, cause_tracker.add(cause_tracker.sources_of(given)));
      results[0] = call->promise(0, for_input.result, input.device());
    }
    if (mask[1]) {
      const auto call = std::make_shared<Call>(
          op, given, for_input.flops * given[kGroups].toInt());
      call->set_argument(kMask, c10::List<bool>({false, true, mask.get(2)}));
      call->keep_shape_only(kWeight);
      enlist(call, product);
      const at::ScalarType dtype = weight.scalar_type();
      const auto format = forecasts::convolution_format(input, weight);
      results[1] = call->promise(
          1, Geometry::dense(weight.sizes(), dtype, format), input.device());
      if (mask[2]) {
        results[2] = call->promise(
            2, Geometry::dense({given[0].toTensor().size(1)}, dtype),
            input.device());
      }
    }
    return true;
  }

  std::optional<Forecast> forecast_for_subclasses(const c10::OperatorHandle& op,
                                                  Arguments given) const {
    if (op.schema().name() != "aten::mm" || given.size() != 2) {
      return std::nullopt;
    }
    const Tensor &left = given[0].toTensor(), &right = given[1].toTensor();
    const auto dtype = plain_product_(left, right);
    return dtype ? forecasts::matrices(left, right, 2, *dtype) : std::nullopt;
  }

  static bool is_plain(const Tensor& tensor) {
    return storage_of(tensor) && tensor.layout() == at::kStrided &&
           !tensor.is_nested() && !tensor.is_quantized() &&
           !tensor._is_zerotensor();
  }

  static bool has_ordinary_storages(c10::Device device) {
    return device.is_cpu() || device.is_cuda() || device.is_xpu() ||
           (device.is_privateuseone() &&
            !c10::GetStorageImplCreate(device.type()));
  }

  void enlist(const std::shared_ptr<Call>& call, size_t product) {
    call->gather_operands();
    for (Tensor& operand : call->operands) {
      // numpy, say, writes through a pointer that it took long ago.
      if (call->flops > 0 && storage_of(operand) &&
          is_foreign(*storage_of(operand))) {
        operand = shelf_.copy(operand);
      }
    }
    call->product = product;
    call->mark = mark_of(*call);
    call->on_demand = [tape = weak_from_this()](Call& demanded) {
      if (const std::shared_ptr<Tape> open = tape.lock()) {
        open->make(demanded, {causes::kRead});
        open->await_calls();
      }
    };
    calls_.push_back(call);
    for (const Tensor& operand : call->operands) {
      shelf_.for_parts(operand, [&](const Tensor& part) {
        if (c10::StorageImpl* storage = storage_of(part)) {
          const Operand added{part.unsafeGetTensorImpl()
                                  ->unsafe_storage()
                                  .getWeakStorageImpl()};
          Operand& entry = operands_.emplace(storage, added).first->second;
          entry.readers.push_back(call);
          watch(*storage, entry);
        }
      });
    }
  }

  // ---- Keeping operands as they were

  void before_writes(const c10::OperatorHandle& op, const Kind& kind,
                     Arguments given) {
    const Lock lock(mutex_);
    const c10::impl::ExcludeDispatchKeyGuard unseen(kKey);
    for (size_t i = 0; i < given.size(); ++i) {
      if (!kind.may_write(i)) {
        continue;
      }
      for_tensors(given[i], [&](const Tensor& tensor) {
        const Cause cause{causes::kOverwritten, op.schema().name()};
        if (storage_of(tensor)) {
          make_readers(storage_of(tensor), cause);
        } else { // there is no telling what lies inside
          make_all(cause);
        }
      });
    }
  }

  static void before_raw_write(c10::StorageImpl* storage) {
    if (InKernel::is_on()) {
      return;
    }
    std::vector<std::shared_ptr<Tape>> tapes;
    {
      const std::lock_guard<std::mutex> lock(open_tapes().mutex);
      tapes = open_tapes().tapes;
    }
    for (const std::shared_ptr<Tape>& tape : tapes) {
      tape->make_readers(storage, {causes::kExposed});
    }
  }

  void make_readers(c10::StorageImpl* storage, const Cause& cause) {
    const Lock lock(mutex_);
    const auto found = operands_.find(storage);
    if (found == operands_.end()) {
      return;
    }
    for (const std::weak_ptr<Call>& reader : found->second.readers) {
      if (const std::shared_ptr<Call> call = reader.lock()) {
        make(*call, cause);
      }
    }
    if (found->second.is_watched) {
      unwatch_writes(*storage);
    }
    operands_.erase(found);
    await_calls();
  }

  void make_all(const Cause& cause) {
    for (const auto& call : pending()) {
      make(*call, cause);
    }
    await_calls();
  }

  static void watch(c10::StorageImpl& storage, Operand& operand) {
    const std::lock_guard<std::mutex> lock(open_tapes().mutex);
    operand.is_watched |= watch_writes(storage, &before_raw_write);
  }

  // A storage tells of one pointer only, and a kernel may have taken that.
  void watch_again(const Tensors& tensors) {
    const Lock lock(mutex_);
    for (const Tensor& tensor : tensors) {
      if (const auto found = operands_.find(storage_of(tensor));
          found != operands_.end()) {
        watch(*found->first, found->second);
      }
    }
  }

  // Those of a cast are not marked: they get their memory later.
  std::pair<uint64_t, int64_t> mark_of(const Call& call) const {
    std::pair<uint64_t, int64_t> mark;
    for (size_t i = 0; call.flops > 0 && i < call.operands.size(); ++i) {
      shelf_.for_parts(call.operands[i], [&](const Tensor& part) {
        mark.first += version_of(part);
        mark.second += bytes_of(storage_of(part));
      });
    }
    return mark;
  }

  void refuse_changed(const Call& call, bool by_version) const {
    const auto [versions, bytes] = mark_of(call);
    TORCH_CHECK(bytes == call.mark.second &&
                    (!by_version || versions == call.mark.first),
                "An operand of ", call.op.schema().name(),
                " was freed or modified while the call was put off, in a way "
                "that stagegrad.defer_matmuls cannot see. Work on a copy, or "
                "remove defer_matmuls from this Function.");
  }

  void await_calls() const {
    if (cause_tracker.has_run_some()) {
      context_.await_stream();
    }
  }

  const Shelf& shelf_;
  const MatmulContext context_;
  const PlainProduct plain_product_;
  std::recursive_mutex mutex_;
  bool is_open_ = false;
  std::vector<std::weak_ptr<Call>> calls_;
  std::unordered_map<c10::StorageImpl*, Operand> operands_;
};

} // namespace stagegrad
