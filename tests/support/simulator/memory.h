// The allocator, which checks every use of a block against the earlier ones.
//
// Note [When a block may be freed]
// The rule is that of c10/cuda/CUDACachingAllocator.cpp. A block belongs to the
// stream that was current when it was allocated, and once freed may be handed
// out on that stream at once. record_stream puts that off until each recorded
// stream has finished what it had queued at the time of the free. So every use
// must precede the free on one of those streams. And since a new block may be
// such a block, other streams must wait for its own before they touch it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <cstring>
#include <unordered_map>

#include "streams.h"

namespace simulator {

using at::Tensor;

enum class Use { kRead, kWrite };

class Memory final : public c10::DeviceAllocator {
public:
  c10::DataPtr allocate(size_t bytes) override {
    const auto held = lock();
    const c10::Device device(kType, Streams::current_device);
    void* address = nullptr;
    if (bytes) {
      address = ::operator new(bytes, kAlignment);
      std::memset(address, 0xff, bytes); // NaN in every floating type
      const Lane home = Streams::current(device);
      const Access last_owner{the<Streams>().progress(home).latest(),
                              Use::kWrite, 0, bytes, "its last owner"};
      blocks_[address] = {device.index(), bytes, {home}, {last_owner}};
      allocated_[device.index()].increase(bytes);
    }
    return {address, address, &release, device};
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    const auto held = lock();
    const auto found = blocks_.find(data.get());
    if (found != blocks_.end() && !records.ignores_call()) {
      found->second.streams.push_back(Streams::lane_of(stream));
    }
  }

  // Call for each tensor of a kernel, with the step that it was launched as.
  void use(const Tensor& tensor, Use use, Step step, const std::string& name) {
    const auto held = lock();
    const auto found = blocks_.find(tensor.storage().data());
    if (found == blocks_.end() || tensor.numel() == 0) {
      return;
    }
    const Streams& streams = the<Streams>();
    const Access now = access_to(tensor, use, step, name);
    std::vector<Access> open;
    for (Access& before : found->second.accesses) {
      if (now.conflicts_with(before) &&
          !streams.precedes(before.step, step.lane)) {
        Faults::report("race: ", now, " while ", before);
      }
      if (!streams.is_over(before.step) && !now.repeats(before)) {
        open.push_back(std::move(before));
      }
    }
    open.push_back(now);
    found->second.accesses = std::move(open);
  }

  // A graph's kernels keep their addresses, so that memory is never given back.
  void pin(const Tensor& tensor) {
    const auto held = lock();
    if (auto found = blocks_.find(tensor.storage().data());
        found != blocks_.end()) {
      found->second.is_pinned = true;
    }
  }

  c10::CachingDeviceAllocator::DeviceStats
  getDeviceStats(c10::DeviceIndex device) override {
    const auto held = lock();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = allocated_[device];
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const auto held = lock();
    return {kCapacity - allocated_[device].current, kCapacity};
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    const auto held = lock();
    allocated_[device].reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void emptyCache(c10::MempoolId_t) override {}
  bool initialized() override { return true; }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  Sabotage records;

private:
  static constexpr size_t kCapacity = size_t{1} << 32;
  static constexpr std::align_val_t kAlignment{64};

  struct Access {
    Step step;
    Use use;
    size_t begin, end; // in bytes
    std::string kernel;

    bool conflicts_with(const Access& other) const {
      return (use == Use::kWrite || other.use == Use::kWrite) &&
             begin < other.end && other.begin < end;
    }

    bool repeats(const Access& other) const {
      return step.lane == other.step.lane && use == other.use &&
             begin == other.begin && end == other.end;
    }

    friend std::ostream& operator<<(std::ostream& out, const Access& access) {
      return out << access.kernel
                 << (access.use == Use::kWrite ? " writes" : " reads")
                 << " on stream " << access.step.lane;
    }
  };

  struct Block {
    c10::DeviceIndex device;
    size_t bytes;
    std::vector<Lane> streams; // its own, and then those recorded
    std::vector<Access> accesses;
    bool is_pinned = false;
  };

  static Access access_to(const Tensor& tensor, Use use, Step step,
                          const std::string& name) {
    const size_t first = tensor.storage_offset(), item = tensor.itemsize();
    size_t last = first;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      last += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
    return {step, use, first * item, (last + 1) * item, name};
  }

  // See Note [When a block may be freed].
  static void release(void* address) {
    if (!address) {
      return;
    }
    const auto held = lock();
    Memory& memory = the<Memory>();
    const Block block = std::move(memory.blocks_.extract(address).mapped());
    for (const Access& access : block.accesses) {
      if (std::none_of(block.streams.begin(), block.streams.end(),
                       [&](Lane lane) {
                         return the<Streams>().precedes(access.step, lane);
                       })) {
        Faults::report("early free: a block of stream ", block.streams[0],
                       " is freed while ", access);
      }
    }
    memory.allocated_[block.device].decrease(block.bytes);
    if (!block.is_pinned) {
      ::operator delete(address, kAlignment);
    }
  }

  std::unordered_map<const void*, Block> blocks_;
  c10::CachingAllocator::Stat allocated_[kDevices];
};

} // namespace simulator
