// Checking gradients against the slots that they flow into.
#pragma once

#include "base/dispatch.h"

namespace stagegrad {

// True only where torch's validation would leave `gradient` as it is.
inline bool already_fits(const Tensor& gradient,
                         const autograd::InputMetadata& slot) {
  const c10::TensorImpl& impl = *gradient.unsafeGetTensorImpl();
  if (!storage_of(gradient) || impl.is_nested() ||
      impl.has_symbolic_sizes_strides() || slot.was_default_constructed() ||
      slot.is_nested_tensor() || slot.is_tensor_subclass() ||
      impl.dtype() != slot.dtype() || slot.layout() != at::kStrided ||
      slot.grad_dtype() != gradient.scalar_type() ||
      impl.device() != slot.device()) {
    return false;
  }
  const c10::IntArrayRef sizes = impl.sizes();
  const c10::SymIntArrayRef shape = slot.shape_as_dim_vector();
  return std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(),
                    [](int64_t size, const c10::SymInt& expected) {
                      return size == expected.as_int_unchecked();
                    });
}

// Reduces broadcasts and casts dtypes, or raises, as torch's engine does.
inline void validate(Node& node, Tensors& outputs) {
  const auto& edges = node.next_edges();
  bool fits = outputs.size() == edges.size();
  for (size_t i = 0; fits && i < edges.size(); ++i) {
    fits = !outputs[i].defined() || !edges[i].is_valid() ||
           already_fits(outputs[i],
                        edges[i].function->input_metadata(edges[i].input_nr));
  }
  if (!fits) {
    const BelowAutograd below({outputs}, /*track_views=*/false);
    autograd::validate_outputs(edges, outputs, [&](const std::string& fault) {
      return "Function " + node.name() + " returned an " + fault;
    });
  }
}

// Why `seed` cannot flow into `slot`, or "". An undefined seed means ones.
inline std::string seed_fault(const autograd::InputMetadata& slot,
                              const Tensor& root, const Tensor& seed) {
  if (slot.was_default_constructed()) {
    return "its root is an output that is not differentiable";
  }
  if (!seed.defined()) {
    const bool can_make_ones =
        root.defined()
            ? root.layout() == at::kStrided || root.is_nested()
            : slot.layout() == at::kStrided && !slot.is_tensor_subclass() &&
                  !slot.is_nested_tensor();
    return can_make_ones ? ""
                         : "a tensor of ones cannot be made for its root; "
                           "pass the gradient";
  }
  if (seed.is_nested() != slot.is_nested_tensor() ||
      !slot.is_same_shape(seed)) {
    return seed.is_nested() || slot.is_nested_tensor()
               ? "it is not nested as its root is"
               : c10::str("it has shape ", seed.sym_sizes(),
                          ", but its root has shape ",
                          slot.shape_as_dim_vector());
  }
  if (seed.is_complex() != c10::isComplexType(slot.dtype().toScalarType())) {
    return c10::str("it has dtype ", seed.dtype(), ", but its root has dtype ",
                    slot.dtype());
  }
  if (seed.device() != slot.device() && seed.dim() > 0 && storage_of(seed) &&
      !slot.is_tensor_subclass()) {
    return c10::str("it is on ", seed.device(), ", but its root is on ",
                    slot.device());
  }
  if (seed.layout() != slot.layout() && !seed.is_sparse() &&
      (seed.layout() != at::kStrided || slot.layout() == at::kMkldnn)) {
    return c10::str("it has layout ", seed.layout(),
                    ", but its root has layout ", slot.layout());
  }
  return "";
}

} // namespace stagegrad
