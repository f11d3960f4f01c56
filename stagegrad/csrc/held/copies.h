// Replaces deferred tensors by copies, and keeps what was shared shared.
#pragma once

#include <map>

#include "base/streams.h"
#include "held/shelf.h"

namespace stagegrad {

// Lives no longer than the memory that it copies stays as it is.
class Copier {
public:
  Copier(Shelf& shelf, Streams& streams) : shelf_(shelf), streams_(streams) {}

  void copy(int32_t cell) {
    // One that has already changed stays, so that reading it raises.
    if (!shelf_.is_deferred(cell) || shelf_.has_changed(cell)) {
      return;
    }
    const OptionalStream stream = streams_.of(shelf_.reader_of(cell));
    {
      const auto guard = streams_.enter(stream);
      shelf_.replace(cell, copy_of(shelf_.peek(cell), stream));
    }
    streams_.await(stream); // the current stream may be about to write
  }

private:
  // A stretch of a storage, as one stream sees it.
  using Key =
      std::tuple<const void*, at::ScalarType, int64_t, int64_t, uint64_t>;

  struct Entry {
    Tensor original; // keeps the key's address from being reused
    Tensor copy;
  };

  Tensor copy_of(const Tensor& tensor, const OptionalStream& stream) {
    const uint64_t on = stream ? stream->hash() : 0;
    const int64_t span = gapless_span(tensor);
    const Key key = span ? Key(storage_of(tensor), tensor.scalar_type(),
                               tensor.storage_offset(), span, on)
                         : Key(tensor.unsafeGetTensorImpl(), {}, 0, 0, on);
    Entry& entry = copies_[key];
    if (!entry.copy.defined()) {
      entry = {tensor, span ? tensor.as_strided({span}, {1}).clone()
                            : shelf_.copy(tensor)};
    }
    return span ? entry.copy.as_strided(tensor.sizes(), tensor.strides())
                : entry.copy;
  }

  // How many elements a plain tensor's memory spans, or 0 if copying them all
  // would be wasteful or would lose something.
  static int64_t gapless_span(const Tensor& tensor) {
    if (!storage_of(tensor) || tensor.is_nested() || tensor.is_conj() ||
        tensor.is_neg() || tensor.layout() != at::kStrided ||
        tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() ||
        at::GradMode::is_enabled() || in_dual_level()) {
      return 0;
    }
    const int64_t span = span_of(tensor);
    return span <= tensor.numel() ? span : 0;
  }

  Shelf& shelf_;
  Streams& streams_;
  std::map<Key, Entry> copies_;
};

} // namespace stagegrad
