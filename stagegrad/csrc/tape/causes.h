// Finds out why a backward's matmuls ran early, for the plan.
//
// Most matmuls that run at once are no obstacle: the input's gradient needs
// them. So each is followed through the operators that read its result, and
// those that reach no gradient that is due are the ones to report.
#pragma once

#include "tape/operators.h"

namespace stagegrad {

// The names are the keys of `reasons.ran_early`, in _engine/reasons.py.
namespace causes {
inline constexpr char kEmpty[] = "empty"; // no work, so never reported
inline constexpr char kUsed[] = "used";
inline constexpr char kRead[] = "read";
inline constexpr char kKept[] = "kept";
inline constexpr char kOverwritten[] = "overwritten";
inline constexpr char kExposed[] = "exposed";
inline constexpr char kInPlace[] = "in place";
inline constexpr char kOperands[] = "operands";
inline constexpr char kContext[] = "context";
inline constexpr char kUnseen[] = "unseen";
} // namespace causes

struct Cause {
  const char* kind = nullptr; // null for none
  std::string culprit;        // the name of an operator, if one is to blame
};

class CauseTracker {
public:
  using Set = uint64_t; // a bit per product; the last stands for all the rest

  static Set set_of(size_t product) {
    return Set{1} << std::min<size_t>(product, 63);
  }

  // Returns the number of a new product, whose operands derive from `sources`.
  size_t add(Set sources) {
    products_.push_back({{}, sources | set_of(products_.size())});
    return products_.size() - 1;
  }

  // Returns the products from which its result derives, itself among them.
  Set ran(size_t product, Cause cause) {
    if (!products_[product].cause.kind && cause.kind != causes::kEmpty) {
      products_[product].cause = std::move(cause);
    }
    has_run_some_ = true;
    return products_[product].lineage;
  }

  bool has_run_some() const { return has_run_some_; }

  Set sources_of(const Tensor& tensor) const {
    const auto found = sources_.find(address_of(tensor));
    return found == sources_.end() ? 0 : found->second;
  }

  Set sources_of(Arguments values) const {
    Set sources = 0;
    for (size_t i = 0; has_run_some_ && i < values.size(); ++i) {
      for_tensors(values[i],
                  [&](const Tensor& tensor) { sources |= sources_of(tensor); });
    }
    return sources;
  }

  void set_sources(const void* storage, Set sources) {
    if (storage) {
      sources_[storage] = sources;
    }
  }

  void set_sources(Arguments values, Set sources) {
    for (const c10::IValue& value : values) {
      for_tensors(value, [&](const Tensor& tensor) {
        set_sources(address_of(tensor), sources);
      });
    }
  }

  // Why the first of `among` that has run did so.
  Cause cause_among(Set among) const {
    for (size_t i = 0; i < products_.size(); ++i) {
      if (products_[i].cause.kind && (among & set_of(i))) {
        return products_[i].cause;
      }
    }
    return {};
  }

private:
  struct Product {
    Cause cause;
    Set lineage;
  };

  // An address that is used again is given its sources again.
  static const void* address_of(const Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()
        ->unsafe_storage()
        .unsafeGetStorageImpl();
  }

  std::vector<Product> products_;
  std::unordered_map<const void*, Set> sources_;
  bool has_run_some_ = false;
};

} // namespace stagegrad
