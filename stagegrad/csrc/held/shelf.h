// Every tensor that a backward pass holds, in numbered cells.
//
// Note [Deferred tensors]
// A tensor is deferred if it is held for a stage after the one that is running.
// torch's engine never meets such a tensor: it uses each gradient before the
// caller gets control back. We must keep it right across that gap. Take
// `y = x @ w + b`, where the addition hands one gradient to the matmul and to
// `b`. If the caller got that tensor for `b` and zeroed it, dW would be zero.
// So whoever may write to a tensor gets a copy if a deferred one shares its
// storage, and a deferred tensor that changed all the same raises an error.
#pragma once

#include <unordered_map>

#include "held/byte_counter.h"

namespace stagegrad {

class Shelf {
public:
  static constexpr const char* kGradient = "A seed or gradient that waits for";
  static constexpr const char* kSaved = "A tensor saved by";

  explicit Shelf(PyObject* subclasses) : memory_(subclasses) {}

  // Returns the first of `count` new, empty cells.
  int32_t add_cells(size_t count) {
    const size_t first = cells_.size();
    TORCH_CHECK(count <= INT32_MAX - first,
                "the graph is too large: stagegrad holds at most ", INT32_MAX,
                " tensors. Run the backward pass on smaller pieces of it.");
    cells_.resize(first + count);
    return static_cast<int32_t>(first);
  }

  void begin_stage(int32_t horizon, bool final) {
    is_first_stage_ = horizon_ < 0;
    horizon_ = horizon;
    final_ = final;
  }

  int32_t size() const { return static_cast<int32_t>(cells_.size()); }
  bool is_first_stage() const { return is_first_stage_; }
  bool is_last_stage() const { return final_; }
  bool may_defer_some() const { return latest_ > horizon_; }
  bool is_deferred(int32_t index) const {
    return cells_[index].until > horizon_;
  }
  Node& reader_of(int32_t index) const { return *cells_[index].reader; }

  // Each cell that has been deferred, in order, once for each time.
  const std::vector<int32_t>& deferrals() const { return deferred_; }

  void put(int32_t index, Tensor&& tensor, int32_t until, Node& reader) {
    Cell& cell = cells_[index];
    uncount(cell);
    cell.tensor = std::move(tensor);
    cell.until = -1;
    if (until > horizon_ && cell.tensor.defined()) {
      cell.parts.reset();
      if (!storage_of(cell.tensor)) {
        cell.parts = std::make_unique<Tensors>(memory_.parts_of(cell.tensor));
      }
      cell.until = until;
      cell.reader = &reader;
      cell.version = version_now(cell);
      cell.bytes = bytes_now(cell);
      deferred_.push_back(index);
      latest_ = std::max(latest_, until);
      if (C10_UNLIKELY(byte_counter_.has_value())) {
        count(index);
      }
    }
  }

  const Tensor& peek(int32_t index) const { return cells_[index].tensor; }

  Tensor& source_of(int32_t index) { return cells_[index].source; }

  bool lost_storage(int32_t index) const {
    const Cell& cell = cells_[index];
    return cell.until >= 0 && bytes_now(cell) < cell.bytes;
  }

  bool has_changed(int32_t index) const {
    return version_now(cells_[index]) != cells_[index].version ||
           lost_storage(index);
  }

  // Refuses a deferred tensor that has changed. `what` begins the message.
  const Tensor& read(int32_t index, const char* what) const {
    const Cell& cell = cells_[index];
    if (cell.until >= 0) {
      TORCH_CHECK(version_now(cell) == cell.version, what, " ",
                  cell.reader->name(),
                  " has been modified by an inplace operation while a later "
                  "stage still had to read it. Change a copy, or wait until "
                  "that stage has run.");
      refuse_freed(index, what);
    }
    return cell.tensor;
  }

  void refuse_freed(int32_t index, const char* what) const {
    TORCH_CHECK(!lost_storage(index), what, " ", reader_of(index).name(),
                " had its storage freed while a later stage still had to "
                "read it. Free it only after that stage has run.");
  }

  Tensor take_gradient(int32_t index) {
    read(index, kGradient);
    return take(index);
  }

  Tensor take(int32_t index) {
    Cell& cell = cells_[index];
    uncount(cell);
    cell.until = -1;
    cell.parts.reset();
    cell.source.reset();
    return std::move(cell.tensor);
  }

  Tensor copy(const Tensor& tensor) const { return memory_.copy(tensor); }

  // Puts an equal tensor in the place of a deferred one.
  void replace(int32_t index, Tensor copied) {
    put(index, std::move(copied), cells_[index].until, reader_of(index));
  }

  // Whether writing to `gradient` could change a deferred tensor.
  bool may_overlap_deferred(const Tensor& gradient) {
    return latest_ > horizon_ && gradient.defined() && !is_private(gradient) &&
           any_part(gradient, [&](const Tensor& part) {
             return !storage_of(part) || holds(storage_of(part)) ||
                    holds(nullptr);
           });
  }

  template <class Test>
  bool any_part(const Tensor& tensor, const Test& test) const {
    if (storage_of(tensor)) {
      return test(tensor);
    }
    const Tensors parts = memory_.parts_of(tensor);
    return std::any_of(parts.begin(), parts.end(), test);
  }

  template <class Action>
  void for_parts(const Tensor& tensor, const Action& action) const {
    any_part(tensor, [&](const Tensor& part) { return action(part), false; });
  }

  c10::ArrayRef<Tensor> parts_in(int32_t index) const {
    return parts_in(cells_[index]);
  }

  // Whether a deferred tensor lies in `storage`; null stands for memory that
  // cannot be seen. Stale entries are dropped as they are met, so that no pass
  // is quadratic.
  bool holds(const c10::StorageImpl* storage) {
    std::vector<int32_t>* users = users_of(storage);
    while (users && !users->empty() && !lies_in(users->back(), storage)) {
      users->pop_back();
    }
    return users && !users->empty();
  }

  // The deferred cells whose tensors lie in `storage`.
  std::vector<int32_t> cells_in(const c10::StorageImpl* storage) {
    std::vector<int32_t>* users = users_of(storage);
    if (!users) {
      return {};
    }
    const auto is_stale = [&](int32_t index) {
      return !lies_in(index, storage);
    };
    users->erase(std::remove_if(users->begin(), users->end(), is_stale),
                 users->end());
    std::sort(users->begin(), users->end());
    users->erase(std::unique(users->begin(), users->end()), users->end());
    return *users;
  }

  // From now on, keep count of what waits for a stage after the first.
  ByteCounter& byte_counter() {
    if (!byte_counter_) {
      byte_counter_.emplace();
      for (const int32_t index : deferred_) {
        count(index);
      }
    }
    return *byte_counter_;
  }

  bool counts_bytes() const { return byte_counter_.has_value(); }

  // About what would be freed if the node ran now.
  double bytes_held_for(const Node& reader) {
    double bytes = 0;
    std::vector<int32_t>& cells = by_reader_[&reader];
    std::sort(cells.begin(), cells.end());
    cells.erase(std::unique(cells.begin(), cells.end()), cells.end());
    for (const int32_t index : cells) {
      for (const Tensor& part : parts_in(index)) {
        bytes += cells_[index].is_counted ? byte_counter_->share_of(part) : 0;
      }
    }
    return bytes;
  }

private:
  // All but `tensor` is kept only for one that is, or was, deferred.
  struct Cell {
    Tensor tensor;
    int32_t until = -1; // the last stage to read it
    uint32_t version = 0;
    int64_t bytes = 0;
    Node* reader = nullptr;
    std::unique_ptr<Tensors> parts; // null for a plain tensor
    bool is_counted = false;        // by the byte counter
    Tensor
        source; // what `tensor` began as an alias of, if a node still has that
  };

  static c10::ArrayRef<Tensor> parts_in(const Cell& cell) {
    return cell.parts ? c10::ArrayRef<Tensor>(*cell.parts)
                      : c10::ArrayRef<Tensor>(&cell.tensor, 1);
  }

  static uint32_t version_now(const Cell& cell) {
    uint32_t version = cell.parts ? version_of(cell.tensor) : 0;
    for (const Tensor& part : parts_in(cell)) {
      version += version_of(part);
    }
    return version;
  }

  static int64_t bytes_now(const Cell& cell) {
    int64_t bytes = 0;
    for (const Tensor& part : parts_in(cell)) {
      bytes += bytes_of(storage_of(part));
    }
    return bytes;
  }

  void count(int32_t index) {
    Cell& cell = cells_[index];
    if (cell.until > 0 && !cell.is_counted) {
      cell.is_counted = true;
      by_reader_[cell.reader].push_back(index);
      for (const Tensor& part : parts_in(cell)) {
        byte_counter_->add(part);
      }
    }
  }

  void uncount(Cell& cell) {
    if (C10_UNLIKELY(cell.is_counted)) {
      cell.is_counted = false;
      for (const Tensor& part : parts_in(cell)) {
        byte_counter_->remove(part);
      }
    }
  }

  bool lies_in(int32_t index, const c10::StorageImpl* storage) const {
    const auto parts = parts_in(index);
    return is_deferred(index) &&
           std::any_of(parts.begin(), parts.end(), [&](const Tensor& part) {
             return storage_of(part) == storage;
           });
  }

  // The index is filled only when asked, so the usual pass hashes nothing.
  std::vector<int32_t>* users_of(const c10::StorageImpl* storage) {
    for (; indexed_ < deferred_.size(); ++indexed_) {
      if (is_deferred(deferred_[indexed_])) {
        for (const Tensor& part : parts_in(deferred_[indexed_])) {
          by_storage_[storage_of(part)].push_back(deferred_[indexed_]);
        }
      }
    }
    const auto found = by_storage_.find(storage);
    return found == by_storage_.end() ? nullptr : &found->second;
  }

  const Memory memory_;
  std::vector<Cell> cells_;
  std::vector<int32_t> deferred_; // each cell that was deferred, in order
  size_t indexed_ = 0;            // how much of it `by_storage_` has seen
  std::unordered_map<const c10::StorageImpl*, std::vector<int32_t>> by_storage_;
  std::optional<ByteCounter> byte_counter_;
  std::unordered_map<const Node*, std::vector<int32_t>>
      by_reader_;        // counted cells
  int32_t horizon_ = -1; // the last stage that is running or has run
  int32_t latest_ = -1;  // the last stage that anything was deferred to
  bool final_ = false;
  bool is_first_stage_ = true;
};

} // namespace stagegrad
