// Adding gradients up, and ordering the streams of an accelerator.
//
// Note [Stages fork and join]
// A node runs on its forward stream, and a gradient in a cell is always ready
// on the stream of the node that reads it. Each stream waits for the caller's
// before its first node of a stage, and the caller's waits for each at the end
// of the stage. So no event outlives its stage: one recorded in a CUDA graph
// could not be waited for in the next graph. It also orders a stage after
// whatever the caller queued before it, such as an optimizer step.
//
// Note [Sums across streams]
// torch's InputBuffer adds in place into a gradient that nothing else refers
// to. Take `a + b`, which hands one tensor to a node on each of two streams.
// The first is launched and drops its reference, but its kernel may not have
// read the tensor when the other stream adds into it. torch's own engine has
// that race. Holding a reference makes the sum go into new memory.
#pragma once

#include "base/memory.h"

namespace stagegrad {

class Streams {
public:
  // The stream that the node runs on in this stage.
  OptionalStream of(Node& node) {
    if (!accelerator_) {
      return std::nullopt;
    }
    return on_accelerator(node);
  }

  OptionalStream current_for(const Tensor& tensor) const {
    if (tensor.device().type() != accelerator_) {
      return std::nullopt;
    }
    return current(tensor.device());
  }

  // Call while the caller's stream is the current one.
  void fork(const OptionalStream& stream) {
    if (stream && add_once(forked_, *stream)) {
      wait(*stream, current(stream->device()));
      add_once(used_, *stream);
    }
  }

  // Makes `stream` the current one for as long as the guard lives.
  c10::OptionalStreamGuard enter(const OptionalStream& stream) {
    fork(stream);
    return c10::OptionalStreamGuard(stream);
  }

  // Lets the current stream read what is ready on another.
  void await(const OptionalStream& other) {
    if (other) {
      wait(current(other->device()), *other);
      add_once(used_, current(other->device()));
    }
  }

  // Tells the allocator that the current stream uses a plain tensor, which may
  // then be freed as if it were that stream's own.
  void record_use(const Tensor& tensor) const {
    const OptionalStream user =
        storage_of(tensor) ? current_for(tensor) : std::nullopt;
    if (user) {
      c10::impl::VirtualGuardImpl(user->device_type())
          .recordDataPtrOnStream(tensor.storage().data_ptr(), *user);
    }
  }

  static bool is_elsewhere(const OptionalStream& stream) {
    return stream && *stream != current(stream->device());
  }

  void join() {
    for (const c10::Stream& stream : used_) {
      wait(current(stream.device()), stream);
    }
    used_.clear();
    forked_.clear();
    choices_.clear();
  }

  // The caller may go on, and free what the other streams still read.
  void join_after_error() noexcept {
    try {
      join();
    } catch (...) {
      // The device has failed, which the error in flight tells.
    }
  }

  // Returns `held + arrived`, ready on the stream of `consumer`. torch's own
  // InputBuffer decides between adding in place and out of place, and tells the
  // allocator which streams use each tensor.
  Tensor add(Tensor&& held, Tensor&& arrived, const OptionalStream& producer,
             Node& consumer) {
    const OptionalStream stream = of(consumer);
    if (!held.defined() && producer == stream) {
      return std::move(arrived);
    }
    if (!producer && !stream && arrived.is_cpu()) {
      host_buffer_.buffer[0] = std::move(held);
      host_buffer_.add(0, std::move(arrived), {}, {}, &consumer);
      return std::move(host_buffer_.buffer[0]);
    }
    // See Note [Sums across streams].
    const Tensors shared = held.defined() && has_run_beside(stream)
                               ? Tensors{held, arrived}
                               : Tensors();
    autograd::InputBuffer buffer(1);
    buffer.add(0, std::move(held), stream, stream, &consumer);
    buffer.add(0, std::move(arrived), producer, stream, &consumer);
    if (const OptionalStream& ready = buffer.ready_streams[0]) {
      const c10::Stream reader = stream ? *stream : current(ready->device());
      wait(reader, *ready);
      add_once(used_, reader);
    }
    return std::move(buffer.buffer[0]);
  }

private:
  C10_NOINLINE OptionalStream on_accelerator(Node& node) {
    const OptionalStream own = node.stream();
    if (!own) {
      return std::nullopt;
    }
    for (const auto& [forward, chosen] : choices_) {
      if (forward == *own) {
        return chosen;
      }
    }
    return choices_.emplace_back(*own, choose(*own, node)).second;
  }

  static c10::Stream current(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }

  // A node from before a capture remembers a stream that is no part of it.
  static c10::Stream choose(const c10::Stream& own, const Node& node) {
    const c10::Stream now = current(own.device());
    if (own == now || !StaleStreams::is_stale(own, now)) {
      return own;
    }
    if (StaleStreams::are_overridden()) {
      return now;
    }
    // Any other stream is drawn into the capture when it is forked.
    TORCH_CHECK(
        own.id() != 0, node.name(),
        " was made on the default stream, which cannot be captured into a "
        "graph. Run the forward pass and the warm-up on another stream, or "
        "call torch.autograd.graph.set_override_stale_capture_stream(True).");
    return own;
  }

  bool has_run_beside(const OptionalStream& stream) const {
    return std::any_of(
        forked_.begin(), forked_.end(),
        [&](const c10::Stream& other) { return other != stream; });
  }

  static void wait(const c10::Stream& waiter, const c10::Stream& awaited) {
    if (waiter != awaited) {
      c10::Event event(awaited.device_type());
      event.record(awaited);
      waiter.wait(event);
    }
  }

  static bool add_once(std::vector<c10::Stream>& streams, c10::Stream stream) {
    if (std::find(streams.begin(), streams.end(), stream) != streams.end()) {
      return false;
    }
    streams.push_back(stream);
    return true;
  }

  const std::optional<c10::DeviceType> accelerator_ = at::getAccelerator();
  // What stands for each forward stream. Forking one changes the answer.
  std::vector<std::pair<c10::Stream, c10::Stream>> choices_;
  std::vector<c10::Stream> forked_;
  std::vector<c10::Stream> used_;
  autograd::InputBuffer host_buffer_{1};
};

} // namespace stagegrad
