// Calls of operators that have been put off, and the tensors that stand for
// their results.
//
// Note [Placeholders]
// A placeholder is an ordinary tensor to Python, with its true shape and
// strides, but its storage has no memory yet. Its views are placeholders in the
// same storage. Every way to a tensor's memory leads through two virtual
// functions, and here those make the call first. So `data_ptr()`, `numpy()` and
// a C++ extension all get the right values, without being known to us.
#pragma once

#include "tape/operators.h"

namespace stagegrad {

// An alias that shares the version counter, and that no dispatch mode sees.
inline Tensor quiet_alias(const Tensor& tensor) {
  const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::DispatchKey::Python);
  return tensor.tensor_data();
}

class Call : public std::enable_shared_from_this<Call> {
public:
  Call(const c10::OperatorHandle& op, Arguments given, double flops)
      : op(op), flops(flops), arguments_(given.begin(), given.end()) {}

  // The kernel reads only the shape of this argument, so it is not kept.
  void keep_shape_only(size_t argument) {
    const Tensor tensor = std::move(arguments_[argument]).toTensor();
    arguments_[argument] = c10::IValue();
    shape_only_ = {argument, Geometry::of(tensor)};
  }

  void set_argument(size_t argument, c10::IValue value) {
    arguments_[argument] = std::move(value);
  }

  // Moves the tensors to `operands`, as aliases that `.data = ...` cannot
  // reach.
  void gather_operands() {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const size_t first = operands.size();
      for_tensors(arguments_[i], [&](const Tensor& tensor) {
        operands.push_back(storage_of(tensor) ? quiet_alias(tensor) : tensor);
      });
      if (operands.size() > first) {
        slots_.push_back({i, operands.size() - first, arguments_[i].isList()});
        arguments_[i] = c10::IValue();
      }
    }
  }

  // Returns a placeholder for the operator's result with this index.
  inline Tensor promise(size_t index, const Geometry& geometry,
                        c10::Device device);

  // Makes the call, once the operands have their values.
  void make() {
    torch::jit::Stack stack = arguments_;
    const Tensor* next = operands.data();
    for (const Slot& slot : slots_) {
      stack[slot.argument] = slot.is_list
                                 ? c10::IValue(Tensors(next, next + slot.count))
                                 : c10::IValue(*next);
      next += slot.count;
    }
    if (shape_only_) {
      const Geometry& shape = shape_only_->second;
      stack[shape_only_->first] = at::empty_strided(
          shape.sizes, shape.strides, operands[0].options().dtype(shape.dtype));
    }
    {
      // It was recorded after autocast had cast its operands.
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(
          c10::autocast_dispatch_keyset);
      const AsBackwardKernel in_backward;
      op.callBoxed(stack);
    }
    for (const Result& result : results_) {
      if (const auto storage = result.storage.lock()) {
        fill(*storage, result.geometry,
             std::move(stack[result.index]).toTensor());
      }
    }
    is_made = true;
    operands.clear();
  }

  template <class Action> void for_results(const Action& action) const {
    for (const Result& result : results_) {
      action(result.storage._unsafe_get_target());
    }
  }

  void demand() {
    if (!is_made && on_demand) {
      on_demand(*this);
    }
    TORCH_CHECK(is_made, "This result of ", op.schema().name(),
                " has no values: stagegrad.defer_matmuls put the call off, and "
                "then it failed or its backward pass ended. Use a result only "
                "inside the backward that made it, or remove defer_matmuls.");
  }

  const c10::OperatorHandle op;
  const double flops;
  Tensors operands;
  std::atomic<bool> is_made = false;
  std::function<void(Call&)> on_demand;
  size_t product =
      0; // a tape's number for it, or for the product that it casts
  std::pair<uint64_t, int64_t> mark; // their versions and bytes, for a tape

private:
  struct Slot {
    size_t argument;
    size_t count;
    bool is_list;
  };

  struct Result {
    size_t index;
    Geometry geometry;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  };

  // Moves the result's memory into the placeholder's storage.
  void fill(c10::StorageImpl& storage, const Geometry& promised,
            Tensor result) const {
    TORCH_CHECK(result.defined() && storage_of(result) &&
                    result.sizes() == c10::IntArrayRef(promised.sizes) &&
                    result.scalar_type() == promised.dtype &&
                    result.device() == storage.device(),
                op.schema().name(),
                " was put off by stagegrad.defer_matmuls, "
                "but its result is not the plain ",
                promised.dtype,
                " tensor "
                "of shape ",
                c10::IntArrayRef(promised.sizes),
                " that stood in "
                "for it. Remove defer_matmuls from this Function.");
    if (result.strides() != c10::IntArrayRef(promised.strides) ||
        result.storage_offset() != 0 || !is_private(result) ||
        is_foreign(*storage_of(result))) {
      const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks);
      result =
          at::empty_strided(promised.sizes, promised.strides, result.options())
              .copy_(result);
    }
    c10::StorageImpl& source = *storage_of(result);
    allow_access(storage);
    storage.set_nbytes(source.nbytes());
    storage.set_allocator(source.allocator());
    storage.set_resizable(source.resizable());
    storage.set_data_ptr_noswap(
        source.set_data_ptr(at::DataPtr(nullptr, source.device())));
    source.set_nbytes(0);
  }

  torch::jit::Stack arguments_;
  c10::SmallVector<Slot, 4> slots_;
  std::optional<std::pair<size_t, Geometry>> shape_only_;
  std::vector<Result> results_;
};

class Placeholder final : public c10::TensorImpl {
public:
  // Returns an alias of `like` whose values `call` will give.
  static Tensor make(const Tensor& like, std::shared_ptr<Call> call) {
    const c10::TensorImpl& model = *like.unsafeGetTensorImpl();
    return Tensor(copy_of(model, std::move(call), model.version_counter(),
                          /*allow_change=*/true));
  }

  // Null unless the tensor is a placeholder that has no values yet.
  static Call* call_of(const Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (typeid(impl) != typeid(Placeholder)) {
      return nullptr;
    }
    Call* call = static_cast<const Placeholder&>(impl).call_.get();
    return call->is_made ? nullptr : call;
  }

  // An alias that a view's kernel can take apart without making the call.
  static Tensor unguarded(const Tensor& tensor) {
    const c10::TensorImpl& model = *tensor.unsafeGetTensorImpl();
    auto impl = c10::make_intrusive<c10::TensorImpl>(
        c10::Storage(model.unsafe_storage()), model.key_set(), model.dtype());
    copy_tensor_metadata(&model, impl.get(), model.version_counter(), true);
    return Tensor(std::move(impl));
  }

  Placeholder(const c10::TensorImpl& model, std::shared_ptr<Call> call)
      : TensorImpl(c10::Storage(model.unsafe_storage()), model.key_set(),
                   model.dtype()),
        call_(std::move(call)) {}

  bool has_storage() const override {
    call_->demand();
    return TensorImpl::has_storage();
  }

  const c10::Storage& storage() const override {
    call_->demand();
    return TensorImpl::storage();
  }

  // `.data` comes here.
  c10::intrusive_ptr<c10::TensorImpl>
  shallow_copy_and_detach(const c10::VariableVersion& version,
                          bool allow_change) const override {
    if (!call_->is_made && !is_python_dispatch()) {
      return copy_of(*this, call_, version, allow_change);
    }
    call_->demand();
    return TensorImpl::shallow_copy_and_detach(version, allow_change);
  }

  c10::intrusive_ptr<c10::TensorImpl>
  shallow_copy_and_detach(c10::VariableVersion&& version,
                          bool allow_change) const override {
    return shallow_copy_and_detach(std::as_const(version), allow_change);
  }

private:
  static c10::intrusive_ptr<c10::TensorImpl>
  copy_of(const c10::TensorImpl& model, std::shared_ptr<Call> call,
          const c10::VariableVersion& version, bool allow_change) {
    auto copy = c10::make_intrusive<Placeholder>(model, std::move(call));
    copy_tensor_metadata(&model, copy.get(), version, allow_change);
    copy->refresh_numel();
    copy->refresh_contiguous();
    return copy;
  }

  std::shared_ptr<Call> call_;
};

inline Tensor Call::promise(size_t index, const Geometry& geometry,
                            c10::Device device) {
  const auto dtype = c10::scalarTypeToTypeMeta(geometry.dtype);
  const auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(),
      at::detail::computeStorageNbytes(geometry.sizes, geometry.strides,
                                       dtype.itemsize()),
      at::DataPtr(nullptr, device), /*allocator=*/nullptr, /*resizable=*/false);
  forbid_access(*storage, "This tensor is a matmul's result that "
                          "stagegrad.defer_matmuls has not computed yet.");
  results_.push_back(
      {index, geometry, c10::weak_intrusive_ptr<c10::StorageImpl>(storage)});
  const Tensor plain = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage),
      c10::DispatchKeySet(c10::computeDispatchKey(geometry.dtype, {}, device)),
      dtype);
  plain.unsafeGetTensorImpl()->set_sizes_and_strides(geometry.sizes,
                                                     geometry.strides);
  return Placeholder::make(plain, shared_from_this());
}

} // namespace stagegrad
