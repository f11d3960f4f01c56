// Registers the device with torch. This is the only translation unit.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include "collectives.h"
#include "guard.h"
#include "kernels.h"

namespace simulator {
namespace {

class Hooks final : public at::PrivateUse1HooksInterface {
public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetCPUAllocator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage,
                              size_t bytes) const override {
    resize_storage(storage, bytes);
  }

  const at::Generator&
  getDefaultGenerator(c10::DeviceIndex device) const override {
    return Generator::default_for({kType, device});
  }

  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(Streams::index_of({kType, device}));
  }
};

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

void add_backend(const Group& group) {
  group->setBackend(
      kType, c10d::ProcessGroup::CUSTOM,
      c10::make_intrusive<Collectives>(group->getBackend(at::kCPU)));
}

std::vector<int64_t> take_messages(const Group& group) {
  return dynamic_cast<Collectives&>(*group->getBackend(kType)).take_messages();
}

std::vector<std::string> take_faults() {
  const auto held = lock();
  const auto found = std::exchange(the<Faults>().found, {});
  return {found.begin(), found.end()};
}

// Returns how many calls of that kind there have been since the last time.
int64_t sabotage(const std::string& kind, int64_t victim) {
  const auto held = lock();
  Sabotage& calls = kind == "wait" ? Guard::waits : the<Memory>().records;
  return std::exchange(calls, {0, victim}).calls;
}

template <auto* function> torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<function>();
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

} // namespace

TORCH_LIBRARY(simulator, m) {
  c10::SetAllocator(kType, &the<Memory>());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  m.def("take_faults", take_faults);
  m.def("host_waits", [] { return the<Streams>().host_waits; });
  m.def("sabotage", sabotage);
  m.def("add_backend", add_backend);
  m.def("take_messages", take_messages);
  m.def("begin_capture",
        [] { the<Graphs>().begin(Streams::current(c10::Device(kType))); });
  m.def("end_capture", [] { return the<Graphs>().end(); });
  m.def("replay", [](int64_t graph) { the<Graphs>().replay(graph); });
  m.def("default_generator", [](int64_t device) {
    return Generator::default_for(c10::Device(kType, device));
  });
  m.def("in_rocm_backward",
        [] { return at::ROCmBackwardPassGuard::is_backward_pass(); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", simulator::empty);
  m.impl("empty_strided", simulator::empty_strided);
  m.impl("resize_", simulator::resize_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("as_strided", simulator::as_strided);
  m.impl("view", at::native::view);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("record_stream", simulator::record_stream);
  m.impl("_copy_from", simulator::copy);
  // These would look for kernels that are particular to the device.
  m.impl("convolution", boxed<&Launch::run>());
  m.impl("convolution_backward", boxed<&Launch::run>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(boxed<&Launch::run>()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  for (const char* name : {"mm", "bmm", "addmm", "baddbmm", "matmul", "linear",
                           "conv1d", "conv2d", "conv3d", "convolution"}) {
    m.impl(name, boxed<&autocast>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFallthrough());
}

} // namespace simulator
