// All that decides what a matmul does, besides its arguments.
//
// One that is put off runs in the surroundings in which its backward began. So
// where the backward has changed those, it must run at once.
#pragma once

#include "base/memory.h"

namespace stagegrad {

// The switches that choose a matmul's kernel, and so its rounding.
inline auto kernel_switches() {
  using Backend = at::Float32Backend;
  const at::Context& context = at::globalContext();
  return std::tuple(
      context.float32Precision(Backend::CUDA, at::Float32Op::MATMUL),
      context.float32Precision(Backend::CUDA, at::Float32Op::CONV),
      context.float32Precision(Backend::MKLDNN, at::Float32Op::MATMUL),
      context.float32Precision(Backend::MKLDNN, at::Float32Op::CONV),
      context.allowBF16ReductionCuBLAS(), context.allowFP16ReductionCuBLAS(),
      context.userEnabledCuDNN(), context.userEnabledMkldnn(),
      context.deterministicCuDNN(), context.deterministicAlgorithms());
}

class MatmulContext {
public:
  explicit MatmulContext(OptionalStream stream) : stream_(stream) {}

  bool is_unchanged() const {
    return c10::impl::TorchDispatchModeTLS::stack_len() == mode_count_ &&
           !c10::InferenceMode::is_enabled() && !in_dual_level() &&
           (!stream_ || current_stream() == *stream_) &&
           kernel_switches() == switches_;
  }

  // Whether work on this device is ordered with the node's.
  bool covers(c10::Device device) const {
    return device.is_cpu() || (stream_ && stream_->device() == device);
  }

  template <class Work> void restore_for(const Work& work) const {
    const at::ThreadLocalStateGuard state(state_);
    const c10::OptionalStreamGuard on_stream(stream_);
    work();
  }

  // A side stream waited for the node's too soon to cover the calls made since.
  void await_stream() const {
    if (stream_ && current_stream() != *stream_) {
      c10::Event event(stream_->device_type());
      event.record(*stream_);
      current_stream().wait(event);
    }
  }

private:
  c10::Stream current_stream() const {
    return c10::impl::VirtualGuardImpl(stream_->device_type())
        .getStream(stream_->device());
  }

  const OptionalStream stream_; // the node's
  const at::ThreadLocalState state_;
  const int64_t mode_count_ = c10::impl::TorchDispatchModeTLS::stack_len();
  const decltype(kernel_switches()) switches_ = kernel_switches();
};

} // namespace stagegrad
