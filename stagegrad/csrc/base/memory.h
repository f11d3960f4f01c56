// Which memory a tensor lies in, whatever kind of tensor it is.
#pragma once

#include "base/python.h"

namespace stagegrad {

// Null unless the tensor is a plain one that lies in a storage of its own.
inline c10::StorageImpl* storage_of(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet wrappers(
      {Key::Python, Key::Batched, Key::FuncTorchBatched,
       Key::FuncTorchGradWrapper, Key::Functionalize});
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (impl->key_set().has_any(wrappers)) {
    return nullptr;
  }
  return impl->unsafe_storage().unsafeGetStorageImpl();
}

inline int64_t bytes_of(const c10::StorageImpl* storage) {
  return storage ? storage->sym_nbytes().maybe_as_int().value_or(0) : 0;
}

// How many elements of its storage a strided tensor reaches across.
inline int64_t span_of(const Tensor& tensor) {
  int64_t span = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    span += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return tensor.numel() ? span : 0;
}

// Whether a plain tensor can be read. Its storage may have been shrunk.
inline bool fits_storage(const Tensor& tensor) {
  const c10::StorageImpl* storage = storage_of(tensor);
  if (!storage) {
    return false;
  }
  const int64_t end = tensor.is_nested()
                          ? tensor.numel()
                          : tensor.storage_offset() + span_of(tensor);
  return end * tensor.element_size() <= bytes_of(storage);
}

// Inference tensors have no version counter.
inline uint32_t version_of(const Tensor& tensor) {
  const auto& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

// Whether tensors may carry forward-mode tangents. Asking each would be slower.
inline bool in_dual_level() {
  return autograd::ForwardADLevel::try_get_by_idx(0) != nullptr;
}

// Whether the tensor is plain and nothing else can reach its memory. A view
// keeps its base, and with it a second reference to the storage.
inline bool is_private(const Tensor& tensor) {
  using autograd::impl::is_tensor_stealable;
  if (!storage_of(tensor) || !is_tensor_stealable(tensor)) {
    return false;
  }
  const size_t users = tensor.storage().use_count();
  return users == 1 ||
         (users == 2 && tensor.is_view() &&
          is_tensor_stealable(static_cast<const Tensor&>(tensor._base())));
}

// An alias with the same version counter, which `operand.data = ...` leaves
// as it is. Sharded optimizers free their weights that way.
inline Tensor pinned(const Tensor& operand) {
  const bool needs_history = at::GradMode::is_enabled() || !operand.defined() ||
                             !storage_of(operand) || in_dual_level();
  return needs_history ? operand : operand.tensor_data();
}

// Whether two plain tensors show the same elements of the same storage.
inline bool is_same_view(const Tensor& a, const Tensor& b) {
  return storage_of(a) == storage_of(b) &&
         (!storage_of(a) || a.is_nested() ||
          (a.sym_storage_offset() == b.sym_storage_offset() &&
           a.sym_sizes() == b.sym_sizes() &&
           a.sym_strides() == b.sym_strides()));
}

// The tensor that this one is a view of, or else itself.
inline Tensor base_of(const Tensor& tensor) {
  return tensor.is_view() ? Tensor(tensor._base()) : tensor;
}

inline bool is_held_by_python(c10::TensorImpl* impl) {
  return impl->pyobj_slot()->load_pyobj() &&
         !impl->pyobj_slot()->has_unique_reference();
}

// Whether the tensor is an nn.Parameter, or a view of one.
inline bool is_parameter(const Tensor& tensor) {
  WithGil gil;
  return PyObject_IsInstance(wrap(base_of(tensor)).get(), ParameterClass) > 0;
}

// Whether the memory belongs to numpy or to a library, which may reuse it.
inline bool is_foreign(const c10::StorageImpl& storage) {
  return !storage.resizable();
}

// Looks into sparse tensors and, through _torch/subclasses.py, into wrappers.
class Memory {
public:
  explicit Memory(PyObject* subclasses) : subclasses_(Py_NewRef(subclasses)) {}

  // The tensors that hold the values of one that is not plain. Those that are
  // not plain either stand for memory that cannot be seen.
  Tensors parts_of(const Tensor& tensor) const {
    if (is_subclass(tensor)) {
      WithGil gil;
      const Object list = call("value_tensors", tensor);
      Tensors parts;
      for (Py_ssize_t i = 0; i < PyList_Size(list.get()); ++i) {
        parts.push_back(unwrap(PyList_GET_ITEM(list.get(), i)));
      }
      return parts;
    }
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    if (auto* sparse = dynamic_cast<at::SparseTensorImpl*>(impl)) {
      return {sparse->values()};
    }
    if (auto* compressed = dynamic_cast<at::SparseCsrTensorImpl*>(impl)) {
      return {compressed->values()};
    }
    return {tensor};
  }

  Tensor copy(const Tensor& tensor) const {
    if (!is_subclass(tensor)) {
      return has_padded_rows(tensor) ? copy_padded(tensor) : tensor.clone();
    }
    WithGil gil;
    return unwrap(call("copy", tensor).get());
  }

private:
  static constexpr int64_t kRowAlignment = 16; // bytes

  // A grouped matmul pads its result's rows, and wants its gradient's padded.
  static bool has_padded_rows(const Tensor& tensor) {
    if (!storage_of(tensor) || tensor.is_nested() ||
        tensor.layout() != at::kStrided || tensor.dim() < 2 ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
      return false;
    }
    const int64_t item = tensor.element_size(), row = tensor.stride(-2);
    return tensor.stride(-1) == 1 && row > tensor.size(-1) &&
           row * item % kRowAlignment == 0 &&
           (row - tensor.size(-1)) * item < kRowAlignment;
  }

  static Tensor copy_padded(const Tensor& tensor) {
    const int64_t width = tensor.size(-1);
    return at::constant_pad_nd(tensor, {0, tensor.stride(-2) - width})
        .contiguous()
        .narrow(-1, 0, width);
  }

  static bool is_subclass(const Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->is_python_dispatch();
  }

  Object call(const char* function, const Tensor& tensor) const {
    return own(PyObject_CallMethod(subclasses_.get(), function, "(O)",
                                   wrap(tensor).get()));
  }

  Object subclasses_;
};

} // namespace stagegrad
