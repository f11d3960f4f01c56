// The bytes that wait for later stages, with each storage counted once.
#pragma once

#include <unordered_set>

#include "base/memory.h"

namespace stagegrad {

class ByteCounter {
public:
  int64_t total() const { return total_; }

  void add(const Tensor& part) {
    const c10::StorageImpl* storage = storage_of(part);
    if (storage && !exempt_.count(storage)) {
      Entry& entry = entries_[storage];
      if (entry.holders++ == 0) {
        total_ += entry.bytes = bytes_of(storage);
      }
    }
  }

  void remove(const Tensor& part) {
    const auto found = entries_.find(storage_of(part));
    if (found != entries_.end() && --found->second.holders == 0) {
      erase(found);
    }
  }

  // A weight costs nothing to hold.
  void exempt(const Tensor& part) {
    exempt_.insert(storage_of(part));
    if (const auto found = entries_.find(storage_of(part));
        found != entries_.end()) {
      erase(found);
    }
  }

  // A storage's bytes, divided among those that hold it.
  double share_of(const Tensor& part) const {
    const auto found = entries_.find(storage_of(part));
    return found == entries_.end() ? 0
                                   : static_cast<double>(found->second.bytes) /
                                         found->second.holders;
  }

private:
  struct Entry {
    int64_t bytes = 0;
    int32_t holders = 0;
  };
  using Entries = std::unordered_map<const c10::StorageImpl*, Entry>;

  void erase(Entries::iterator entry) {
    total_ -= entry->second.bytes;
    entries_.erase(entry);
  }

  Entries entries_;
  std::unordered_set<const c10::StorageImpl*> exempt_;
  int64_t total_ = 0;
};

} // namespace stagegrad
