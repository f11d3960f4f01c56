// The device's random state, which generators can share as CUDA's do.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "tensors.h"

namespace simulator {

class Generator final : public c10::GeneratorImpl {
public:
  explicit Generator(c10::DeviceIndex device,
                     at::Generator state = at::detail::createCPUGenerator())
      : GeneratorImpl({kType, device}, kKeys), state_(std::move(state)) {}

  static const at::Generator& default_for(c10::Device device) {
    static const auto* defaults = new std::array<at::Generator, kDevices>{
        at::make_generator<Generator>(0), at::make_generator<Generator>(1),
        at::make_generator<Generator>(2), at::make_generator<Generator>(3)};
    return (*defaults)[Streams::index_of(device)];
  }

  // Not every CPU kernel takes a generator, so the CPU's own lends its place.
  static void draw_on(c10::Device device, const std::function<void()>& kernel) {
    const auto held = lock();
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    at::Generator own = default_for(device);
    const Tensor saved = cpu.get_state();
    cpu.set_state(own.get_state());
    kernel();
    own.set_state(cpu.get_state());
    cpu.set_state(saved);
  }

  void set_current_seed(uint64_t seed) override {
    state_.set_current_seed(seed);
  }
  uint64_t current_seed() const override { return state_.current_seed(); }
  uint64_t seed() override { return state_.seed(); }
  void set_offset(uint64_t offset) override { state_.set_offset(offset); }
  uint64_t get_offset() const override { return state_.get_offset(); }

  void set_state(const c10::TensorImpl& state) override {
    state_.unsafeGetGeneratorImpl()->set_state(state);
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return state_.unsafeGetGeneratorImpl()->get_state();
  }

  void
  graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state_ = static_cast<Generator&>(*other).state_;
  }

  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device().index(), state_);
  }

private:
  Generator* clone_impl() const override {
    return new Generator(device().index(), state_.clone());
  }

  at::Generator state_;
};

} // namespace simulator
