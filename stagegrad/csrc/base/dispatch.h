// Calling kernels without autograd's wrappers, where those would do nothing.
//
// On small tensors the wrappers take a good part of an operator's time, most of
// all for views, whose base and version counter they track.
#pragma once

#include "base/memory.h"

namespace stagegrad {

class BelowAutograd {
public:
  // Has no effect unless `tensors` are all that the kernels will read. With
  // `track_views` off, a view that they return must be its storage's only user.
  BelowAutograd(std::initializer_list<c10::ArrayRef<Tensor>> tensors,
                bool track_views) {
    // A dispatch mode or a function transform shows as an included key.
    if (at::GradMode::is_enabled() || in_dual_level() ||
        c10::impl::tls_local_dispatch_key_set().included_ !=
            c10::default_included_set) {
      return;
    }
    for (const auto& list : tensors) {
      if (!std::all_of(list.begin(), list.end(), is_ordinary)) {
        return;
      }
    }
    excluded_.emplace(track_views
                          ? c10::autograd_dispatch_keyset
                          : c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  }

  bool is_on() const { return excluded_.has_value(); }

private:
  static bool is_ordinary(const Tensor& tensor) {
    return !tensor.defined() || (storage_of(tensor) && !tensor.is_nested() &&
                                 (tensor.is_cpu() || tensor.is_cuda()));
  }

  std::optional<c10::impl::ExcludeDispatchKeyGuard> excluded_;
};

} // namespace stagegrad
