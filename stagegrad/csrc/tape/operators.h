// What a tape must know of an operator: whether it multiplies matrices, and
// then what its result will look like. torch's meta kernels could say, but they
// are written in Python and take longer than a small matmul.
#pragma once

#include <unordered_map>

#include "base/memory.h"

namespace stagegrad {

using Arguments = c10::ArrayRef<c10::IValue>;

struct Geometry {
  static Geometry of(const Tensor& tensor) {
    return {at::DimVector(tensor.sizes()), at::DimVector(tensor.strides()),
            tensor.scalar_type()};
  }

  static Geometry
  dense(c10::IntArrayRef sizes, at::ScalarType dtype,
        at::MemoryFormat format = at::MemoryFormat::Contiguous) {
    Geometry dense{at::DimVector(sizes), c10::contiguous_strides(sizes), dtype};
    if (format != at::MemoryFormat::Contiguous) {
      const std::vector<int64_t> strides =
          sizes.size() == 4 ? c10::get_channels_last_strides_2d(sizes)
                            : c10::get_channels_last_strides_3d(sizes);
      dense.strides.assign(strides.begin(), strides.end());
    }
    return dense;
  }

  at::DimVector sizes;
  at::DimVector strides;
  at::ScalarType dtype;
};

struct Forecast {
  Geometry result;
  double flops; // as FlopCounterMode counts them
};

// Gives nothing for arguments that it does not understand, such as wrong ones.
// The operator then runs at once, and raises where the backward expects it to.
using Forecaster = std::optional<Forecast> (*)(Arguments);

namespace forecasts {

inline double product_of(c10::IntArrayRef sizes) {
  return static_cast<double>(c10::multiply_integers(sizes));
}

inline at::ScalarType dtype_or(const c10::IValue& given, at::ScalarType dtype) {
  return given.isNone() ? dtype : given.toScalarType();
}

inline std::optional<Forecast> matrices(const Tensor& left, const Tensor& right,
                                        int64_t dim, at::ScalarType dtype) {
  if (left.dim() != dim || right.dim() != dim ||
      left.size(-1) != right.size(-2) ||
      (dim == 3 && left.size(0) != right.size(0))) {
    return std::nullopt;
  }
  at::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  return Forecast{Geometry::dense(sizes, dtype),
                  2 * product_of(sizes) * left.size(-1)};
}

// mm and bmm, with `kAddends` tensors in front, and a batch that may be summed.
template <int64_t kDim, size_t kAddends = 0, bool kSumsBatch = false>
std::optional<Forecast> dense(Arguments given) {
  const Tensor &left = given[kAddends].toTensor(),
               &right = given[kAddends + 1].toTensor();
  const bool has_out_dtype = given.size() == (kAddends ? 6 : 3);
  // Only CUDA has the overloads with `out_dtype`, or any of them for integers.
  if (left.dtype() != right.dtype() || (has_out_dtype && left.is_cpu()) ||
      !(left.is_floating_point() || left.is_complex())) {
    return std::nullopt;
  }
  const at::ScalarType dtype =
      has_out_dtype ? given[kAddends + 2].toScalarType() : left.scalar_type();
  std::optional<Forecast> forecast = matrices(left, right, kDim, dtype);
  if (forecast && kSumsBatch) {
    forecast->result = Geometry::dense({left.size(1), right.size(2)}, dtype);
  }
  if (forecast && kAddends) {
    const Tensor& addend = given[0].toTensor();
    if (addend.scalar_type() != dtype ||
        !at::is_expandable_to(addend.sizes(), forecast->result.sizes)) {
      return std::nullopt;
    }
  }
  return forecast;
}

inline std::optional<Forecast> integer(Arguments given) {
  const Tensor &left = given[0].toTensor(), &right = given[1].toTensor();
  return left.scalar_type() == at::kChar && right.scalar_type() == at::kChar
             ? matrices(left, right, 2, at::kInt)
             : std::nullopt;
}

inline std::optional<Forecast> scaled(Arguments given) {
  const Tensor& left = given[0].toTensor();
  return matrices(left, given[1].toTensor(), 2,
                  dtype_or(given[6], left.scalar_type()));
}

inline std::optional<Forecast> scaled_v2(Arguments given) {
  if (given.size() != 12 || given[9].isNone() ||
      !given[10].toListRef().empty()) {
    return std::nullopt;
  }
  return matrices(given[0].toTensor(), given[1].toTensor(), 2,
                  given[9].toScalarType());
}

inline std::optional<Forecast>
groups(Arguments given, const c10::IValue& offsets, at::ScalarType dtype) {
  const Tensor &left = given[0].toTensor(), &right = given[1].toTensor();
  const auto is_matrices = [](const Tensor& t) {
    return t.dim() == 2 || t.dim() == 3;
  };
  const bool are_batches = left.dim() == 3 && right.dim() == 3;
  if (!is_matrices(left) || !is_matrices(right) ||
      left.size(-1) != right.size(-2) || offsets.isTensor() == are_batches) {
    return std::nullopt;
  }
  at::DimVector sizes{left.size(-2), right.size(-1)};
  const double flops =
      2 * product_of(sizes) * left.size(-1) * (are_batches ? left.size(0) : 1);
  if (left.dim() == right.dim()) {
    sizes.insert(sizes.begin(),
                 are_batches ? left.size(0) : offsets.toTensor().numel());
  }
  at::DimVector padded = sizes;
#ifndef USE_ROCM
  const int64_t step = std::max<int64_t>(16 / c10::elementSize(dtype), 1);
  padded.back() = (sizes.back() + step - 1) / step * step;
#endif
  return Forecast{{sizes, c10::contiguous_strides(padded), dtype}, flops};
}

inline std::optional<Forecast> grouped(Arguments given) {
  return groups(given, given[2],
                dtype_or(given[4], given[0].toTensor().scalar_type()));
}

inline std::optional<Forecast> scaled_grouped(Arguments given) {
  return groups(given, given[4], dtype_or(given[7], at::kBFloat16));
}

inline std::optional<Forecast> scaled_grouped_v2(Arguments given) {
  return given.size() == 13 && given[11].toListRef().empty()
             ? groups(given, given[8], dtype_or(given[10], at::kBFloat16))
             : std::nullopt;
}

inline at::MemoryFormat convolution_format(const Tensor& input,
                                           const Tensor& weight) {
  const at::MemoryFormat format = input.suggest_memory_format();
  return format == at::MemoryFormat::Contiguous ? weight.suggest_memory_format()
                                                : format;
}

inline bool can_convolve(const Tensor& input, const Tensor& weight) {
  return input.dim() >= 3 && input.dim() <= 5 && input.dim() == weight.dim() &&
         input.dtype() == weight.dtype() && input.is_floating_point();
}

inline double convolution_flops(c10::IntArrayRef swept, const Tensor& weight) {
  return 2 * swept[0] * product_of(swept.slice(2)) * product_of(weight.sizes());
}

// Some backwards write a weight's gradient as a forward convolution.
inline std::optional<Forecast> convolution(Arguments given) {
  const Tensor &input = given[0].toTensor(), &weight = given[1].toTensor();
  const bool is_transposed = given[6].toBool();
  const int64_t groups = given[8].toInt();
  if (!can_convolve(input, weight) || groups < 1 ||
      input.size(1) !=
          (is_transposed ? weight.size(0) : weight.size(1) * groups)) {
    return std::nullopt;
  }
  at::DimVector sizes{input.size(0),
                      is_transposed ? weight.size(1) * groups : weight.size(0)};
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    const auto setting = [&](size_t index) -> int64_t {
      const Arguments list = given[index].toListRef();
      return list.size() == 1 ? list[0].toInt()
             : static_cast<int64_t>(list.size()) == input.dim() - 2
                 ? list[dim - 2].toInt()
                 : -1;
    };
    const int64_t stride = setting(3), padding = setting(4),
                  reach = setting(5) * (weight.size(dim) - 1) + 1;
    const int64_t room = input.size(dim) + 2 * padding - reach;
    if (stride < 1 || padding < 0 || setting(5) < 1 ||
        (is_transposed ? setting(7) : room) < 0) {
      return std::nullopt;
    }
    sizes.push_back(is_transposed ? (input.size(dim) - 1) * stride -
                                        2 * padding + reach + setting(7)
                                  : room / stride + 1);
  }
  if (*std::min_element(sizes.begin(), sizes.end()) < 1) {
    return std::nullopt;
  }
  return Forecast{
      Geometry::dense(sizes, input.scalar_type(),
                      convolution_format(input, weight)),
      convolution_flops(is_transposed ? input.sizes() : sizes, weight)};
}

// Of the input's gradient. The tape derives the weight's from it.
inline std::optional<Forecast> convolution_backward(Arguments given) {
  const Tensor &gradient = given[0].toTensor(), &input = given[1].toTensor(),
               &weight = given[2].toTensor();
  if (!can_convolve(input, weight) || !can_convolve(gradient, weight)) {
    return std::nullopt;
  }
  return Forecast{Geometry::dense(input.sizes(), input.scalar_type(),
                                  convolution_format(input, weight)),
                  convolution_flops(
                      (given[7].toBool() ? input : gradient).sizes(), weight)};
}

// A copy, on the same device and maybe in another dtype.
inline std::optional<Forecast> cast(Arguments given) {
  const Tensor& source = given[0].toTensor();
  const bool is_clone = given.size() == 2;
  if (!is_clone &&
      (!(given[2].isNone() || given[2].toLayout() == at::kStrided) ||
       !(given[3].isNone() || given[3].toDevice() == source.device()) ||
       !(given[4].isNone() || !given[4].toBool()))) {
    return std::nullopt;
  }
  const at::ScalarType dtype = is_clone
                                   ? source.scalar_type()
                                   : dtype_or(given[1], source.scalar_type());
  Geometry result = Geometry::dense(source.sizes(), dtype);
  const auto format = given.back().toOptional<at::MemoryFormat>().value_or(
      at::MemoryFormat::Preserve);
  if (format == at::MemoryFormat::Preserve) {
    result.strides =
        source.is_non_overlapping_and_dense()
            ? at::DimVector(source.strides())
            : at::DimVector(c10::IntArrayRef(
                  at::infer_dense_strides(source.sizes(), source.strides())));
  } else if (format != at::MemoryFormat::Contiguous) {
    if (source.dim() != (format == at::MemoryFormat::ChannelsLast ? 4 : 5)) {
      return std::nullopt;
    }
    result = Geometry::dense(source.sizes(), dtype, format);
  }
  return Forecast{result, 0};
}

} // namespace forecasts

struct OperatorKind {
  enum Role : uint8_t {
    OTHER,
    COMPOSITE, // it only calls other operators
    VIEW,
    CAST,
    PRODUCT,
    CONVOLUTION_BACKWARD,
    PRODUCT_IN_PLACE, // `addmm_`, or `out=`
  };

  // Kinds of torch's own operators are remembered. Others may be unregistered.
  static OperatorKind of(const c10::OperatorHandle& op) {
    const c10::FunctionSchema& schema = op.schema();
    if (schema.name().rfind("aten::", 0) != 0) {
      // Collectives, for one, do not declare what they write.
      return {is_composite(op) ? COMPOSITE : OTHER, nullptr, ~uint64_t{0},
              /*is_aten=*/false};
    }
    static thread_local std::unordered_map<const void*, OperatorKind> known;
    const auto found = known.find(&schema);
    return found != known.end() ? found->second : known[&schema] = classify(op);
  }

  bool may_write(size_t argument) const {
    return written >> std::min<size_t>(argument, 63) & 1;
  }

  Role role = OTHER;
  Forecaster forecast = nullptr;
  uint64_t written = 0; // a bit per argument
  bool is_aten = true;

private:
  static bool is_composite(const c10::OperatorHandle& op) {
    return op.hasKernelForDispatchKey(
        c10::DispatchKey::CompositeImplicitAutograd);
  }

  static bool is_in(std::string_view name,
                    std::initializer_list<std::string_view> names) {
    return std::find(names.begin(), names.end(), name) != names.end();
  }

  static Forecaster product_named(std::string_view name) {
    using namespace forecasts;
    static const std::unordered_map<std::string_view, Forecaster> products{
        {"mm", dense<2>},
        {"bmm", dense<3>},
        {"addmm", dense<2, 1>},
        {"baddbmm", dense<3, 1>},
        {"addbmm", dense<3, 1, true>},
        {"_int_mm", integer},
        {"_scaled_mm", scaled},
        {"_scaled_mm_v2", scaled_v2},
        {"_grouped_mm", grouped},
        {"_scaled_grouped_mm", scaled_grouped},
        {"_scaled_grouped_mm_v2", scaled_grouped_v2},
        {"convolution", convolution},
        {"convolution_backward", convolution_backward},
    };
    const auto found = products.find(name);
    return found == products.end() ? nullptr : found->second;
  }

  static OperatorKind classify(const c10::OperatorHandle& op) {
    const c10::FunctionSchema& schema = op.schema();
    const std::string_view name = std::string_view(schema.name()).substr(6);
    OperatorKind kind;
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
      kind.written |= uint64_t{alias && alias->isWrite()}
                      << std::min<size_t>(i, 63);
    }
    if (is_in(name, {"_lazy_clone", "native_batch_norm", "cudnn_batch_norm",
                     "miopen_batch_norm"})) {
      kind.written = ~uint64_t{0}; // they change more than they declare
    } else if (name == "_has_compatible_shallow_copy_type") {
      // `x.data = placeholder` asks this first, which computes the placeholder.
    } else if (is_composite(op)) {
      kind.role = COMPOSITE;
    } else if (kind.written) {
      const bool is_product = product_named(name) ||
                              (name.back() == '_' &&
                               product_named(name.substr(0, name.size() - 1)));
      kind.role = is_product ? PRODUCT_IN_PLACE : OTHER;
    } else if ((kind.forecast = product_named(name))) {
      kind.role =
          name == "convolution_backward" ? CONVOLUTION_BACKWARD : PRODUCT;
    } else if (is_in(name, {"_to_copy", "clone"})) {
      kind.role = CAST;
      kind.forecast = forecasts::cast;
    } else if (is_in(name,
                     {"view", "_unsafe_view", "_reshape_alias", "t",
                      "transpose", "permute", "expand", "squeeze", "unsqueeze",
                      "select", "slice", "as_strided", "diagonal", "split",
                      "split_with_sizes", "unbind", "detach", "alias"})) {
      kind.role = VIEW;
    }
    return kind;
  }
};

// Calls `action` with each defined tensor in a value, which may be a list.
template <class Action>
void for_tensors(const c10::IValue& value, const Action& action) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      action(value.toTensor());
    }
  } else if (value.isList() && !value.isIntList()) {
    for (const c10::IValue& item : value.toListRef()) {
      for_tensors(item, action);
    }
  }
}

} // namespace stagegrad
