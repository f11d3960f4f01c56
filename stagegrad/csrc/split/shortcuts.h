// Quicker ways through a linear layer and the views around it.
//
// Note [Shortcuts]
// On small tensors, making a view costs about half as much as a matmul, and
// torch's formulas make five for each linear layer. A shortcut launches the
// same kernels on the same layouts, so it gives the same bits, but it changes
// sizes and strides by hand. It is taken only for dense real tensors, and only
// while no profiler, mode or transform could see that operators are missing.
// Each returns false, having done nothing, where it does not apply.
#pragma once

#include "base/dispatch.h"
#include "nodes/kinds.h"

namespace stagegrad::shortcuts {

inline bool are_unseen(const BelowAutograd& below) {
  return below.is_on() && !at::hasCallbacks() &&
         !autograd::AnomalyMode::is_enabled();
}

inline bool is_dense(const Tensor& tensor) {
  using Keys = c10::DispatchKeySet;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const Keys keys = impl.key_set() -
                    c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                    c10::autocast_dispatch_keyset;
  return (keys == Keys(c10::DispatchKey::CPU) ||
          keys == Keys(c10::DispatchKey::CUDA)) &&
         !impl.has_symbolic_sizes_strides() && impl.numel() > 0;
}

// Whether nothing can tell if the tensor's sizes and strides change.
inline bool is_unshared(const Tensor& tensor) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return is_dense(tensor) && tensor.use_count() == 1 &&
         tensor.weak_use_count() == 1 && tensor.storage().use_count() == 1 &&
         !impl.autograd_meta() && !impl.pyobj_slot()->load_pyobj() &&
         impl.allow_tensor_metadata_change();
}

// Gives `result`, which may be `matrix`, the layout of its transpose.
inline void lay_out_transposed(const Tensor& matrix, const Tensor& result) {
  const c10::IntArrayRef sizes = matrix.sizes(), strides = matrix.strides();
  result.unsafeGetTensorImpl()->set_sizes_and_strides(
      c10::IntArrayRef({sizes[1], sizes[0]}),
      c10::IntArrayRef({strides[1], strides[0]}), matrix.storage_offset());
}

inline bool reshape(const Tensor& tensor, c10::SymIntArrayRef wanted) {
  const auto sizes = c10::asIntArrayRefSlowOpt(wanted);
  if (!sizes || c10::multiply_integers(*sizes) != tensor.numel()) {
    return false;
  }
  const auto strides = at::detail::computeStride(
      tensor.sizes(), tensor.strides(), at::DimVector(*sizes));
  if (strides) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(*sizes, *strides);
  }
  return strides.has_value();
}

// Turns the gradient of a view into that of its base.
inline bool undo_view(Node& node, const Tensor& gradient) {
  using namespace autograd::generated;
  if (!is_unshared(gradient)) {
    return false;
  }
  if (is_one_of<TBackward0>(node) && gradient.dim() == 2) {
    lay_out_transposed(gradient, gradient);
    return true;
  }
  if (is_one_of<ViewBackward0>(node)) {
    return reshape(gradient, static_cast<ViewBackward0&>(node).self_sym_sizes);
  }
  return is_one_of<UnsafeViewBackward0>(node) &&
         reshape(gradient,
                 static_cast<UnsafeViewBackward0&>(node).self_sym_sizes);
}

// The backward of `left @ right`, with or without a bias.
class Product {
public:
  // `now` has a bit for each edge that is due.
  static bool run(Node& node, EdgeSet now, const Tensor& gradient,
                  const Tensor& left, const Tensor& right, Tensors& outputs) {
    using namespace autograd::generated;
    if (is_one_of<MmBackward0>(node)) {
      const auto& mm = static_cast<MmBackward0&>(node);
      return Product({mm.self_layout, mm.self_sym_sizes, mm.self_sym_strides},
                     {mm.mat2_layout, mm.mat2_sym_sizes, mm.mat2_sym_strides})
          .compute(node, now, gradient, left, right, outputs);
    }
    if (!is_one_of<AddmmBackward0>(node)) {
      return false;
    }
    const auto& mm = static_cast<AddmmBackward0&>(node);
    return mm.alpha.equal(1) && mm.beta.equal(1) &&
           Product({mm.mat1_layout, mm.mat1_sym_sizes, mm.mat1_sym_strides},
                   {mm.mat2_layout, mm.mat2_sym_sizes, mm.mat2_sym_strides})
               .compute(node, now, gradient, left, right, outputs);
  }

private:
  // An operand as the forward pass saw it.
  struct Factor {
    at::Layout layout;
    c10::SymIntArrayRef sizes, strides;

    bool is_known() const {
      return layout == at::kStrided && sizes.size() == 2 &&
             strides.size() == 2 && c10::asIntArrayRefSlowOpt(sizes) &&
             c10::asIntArrayRefSlowOpt(strides);
    }

    // torch gives such an operand a gradient that is laid out likewise.
    bool is_by_columns() const {
      return strides[0] == 1 && strides[1] == sizes[0];
    }
  };

  Product(Factor left, Factor right) : left_(left), right_(right) {}

  bool compute(Node& node, EdgeSet now, const Tensor& gradient,
               const Tensor& left, const Tensor& right,
               Tensors& outputs) const {
    const size_t first = node.num_outputs() - 2; // after the bias, if any
    const bool wants_left = now >> first & 1, wants_right = now >> first & 2;
    const auto fits = [&](const Tensor& matrix) {
      return is_dense(matrix) && matrix.dim() == 2 &&
             matrix.dtype() == gradient.dtype();
    };
    if (!fits(gradient) || !gradient.is_floating_point() ||
        (wants_left && !(left_.is_known() && fits(right))) ||
        (wants_right && !(right_.is_known() && fits(left)))) {
      return false;
    }
    const AsBackwardKernel in_backward;
    outputs.resize(first + 2);
    if (wants_left) {
      outputs[first] = left_.is_by_columns()
                           ? turned(at::mm(right, transposed(gradient)))
                           : at::mm(gradient, transposed(right));
    }
    if (wants_right) {
      outputs[first + 1] = right_.is_by_columns()
                               ? turned(at::mm(transposed(gradient), left))
                               : at::mm(transposed(left), gradient);
    }
    if (first && (now & 1)) {
      outputs[0] = for_bias(node.next_edge(0), gradient);
    }
    return true;
  }

  // Validation sums the gradient of a bias that is not one row.
  static Tensor for_bias(const Edge& edge, const Tensor& gradient) {
    const auto& slot = edge.function->input_metadata(edge.input_nr);
    if (slot.was_default_constructed() || slot.is_nested_tensor() ||
        slot.shape_as_dim_vector() != gradient.sym_sizes().slice(1)) {
      return gradient;
    }
    Tensor sums = at::sum(gradient, {0}, /*keepdim=*/true);
    sums.unsafeGetTensorImpl()->set_sizes_contiguous({gradient.size(1)});
    return sums;
  }

  // An alias that only a kernel sees, so autograd need not know of it.
  static Tensor transposed(const Tensor& matrix) {
    Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(matrix.storage()), matrix.key_set(),
        matrix.dtype());
    lay_out_transposed(matrix, alias);
    return alias;
  }

  static Tensor turned(Tensor made) {
    lay_out_transposed(made, made);
    return made;
  }

  Factor left_, right_;
};

} // namespace stagegrad::shortcuts
