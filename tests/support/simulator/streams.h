// Streams and events, as vector clocks.
//
// Note [Order, not time]
// A kernel runs on the host as soon as it is launched, so no missing wait can
// change a value here. Instead each stream knows how far every other stream
// must have got before its next kernel may start. Two kernels that neither
// knows of the other could overlap on a real device, however unlikely that is.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/StringUtil.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace simulator {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 4;

// Guards all of the device's state. torch's engine has a thread per device.
inline std::unique_lock<std::recursive_mutex> lock() {
  static auto* mutex = new std::recursive_mutex();
  return std::unique_lock(*mutex);
}

// Never destroyed: tensors are still freed while the process exits.
template <class T> T& the() {
  static auto* instance = new T();
  return *instance;
}

// What would be wrong on a real device. The program goes on.
struct Faults {
  template <class... Words> static void report(const Words&... words) {
    const auto held = lock();
    the<Faults>().found.insert(c10::str(words...));
  }

  std::set<std::string> found;
};

// Ignores one call of a kind, so that a test can show that it is missed.
struct Sabotage {
  bool ignores_call() { return calls++ == victim; }

  int64_t calls = 0;
  int64_t victim = -1;
};

// Streams are numbered across devices, and each device's default comes first.
using Lane = int;

// How many steps of each stream are known to be over.
class Clock {
public:
  uint32_t operator[](Lane lane) const {
    return lane < static_cast<Lane>(steps_.size()) ? steps_[lane] : 0;
  }

  uint32_t advance(Lane lane) {
    steps_.resize(std::max<size_t>(steps_.size(), lane + 1));
    return ++steps_[lane];
  }

  void learn(const Clock& other) {
    steps_.resize(std::max(steps_.size(), other.steps_.size()));
    std::transform(other.steps_.begin(), other.steps_.end(), steps_.begin(),
                   steps_.begin(),
                   [](uint32_t a, uint32_t b) { return a > b ? a : b; });
  }

private:
  std::vector<uint32_t> steps_;
};

// A place in one stream's queue.
struct Step {
  Lane lane;
  uint32_t number;
};

// The state of a stream, which is also what an event records of it.
struct Progress {
  Lane lane;
  Clock clock;
  int64_t kernels = 0; // on the longest path to here; serves as the time
  int capture = 0;     // the graph that it is being captured into, if any

  Step latest() const { return {lane, clock[lane]}; }
};

class Streams {
public:
  Streams() {
    for (int device = 0; device < kDevices; ++device) {
      create(device);
    }
  }

  static inline thread_local c10::DeviceIndex current_device = 0;
  static inline thread_local Lane current_lanes[kDevices] = {0, 1, 2, 3};

  static c10::DeviceIndex index_of(c10::Device device) {
    TORCH_CHECK(device.index() < kDevices, "there is no device ", device);
    return device.has_index() ? device.index() : current_device;
  }

  static Lane current(c10::Device device) {
    return current_lanes[index_of(device)];
  }

  // torch takes the id 0 for a default stream.
  static Lane lane_of(const c10::Stream& stream) {
    return stream.id() ? stream.id() : stream.device_index();
  }

  c10::Stream stream_of(Lane lane) const {
    const auto held = lock();
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, devices_[lane]),
                       lane < kDevices ? 0 : lane);
  }

  Lane create(c10::DeviceIndex device) {
    const auto held = lock();
    devices_.push_back(device);
    return lanes_.emplace_back(Progress{Lane(lanes_.size())}).lane;
  }

  Progress progress(Lane lane) const {
    const auto held = lock();
    return lanes_[lane];
  }

  Step launch(Lane lane, const std::string& kernel) {
    const auto held = lock();
    if (lanes_[lane].capture != capture_) {
      Faults::report("capture: ", kernel, " runs on stream ", lane,
                     ", outside the graph");
    }
    ++lanes_[lane].kernels;
    return {lane, lanes_[lane].clock.advance(lane)};
  }

  bool is_over(Step step) const { return step.number <= host_[step.lane]; }

  // Whether `step` is over before anything that is launched on `lane` next.
  bool precedes(Step step, Lane lane) const {
    return is_over(step) || step.number <= lanes_[lane].clock[step.lane];
  }

  void wait(Lane lane, const Progress& event) {
    const auto held = lock();
    Progress& waiter = lanes_[lane];
    if (waiter.capture != event.capture) {
      join_capture(waiter, event);
    }
    waiter.clock.learn(event.clock);
    waiter.kernels = std::max(waiter.kernels, event.kernels);
    waiter.clock.advance(lane); // so that what follows the wait is told apart
  }

  void synchronize(const Progress& event) {
    const auto held = lock();
    if (event.capture) {
      Faults::report("capture: the host waits for stream ", event.lane);
    }
    host_.learn(event.clock);
    ++host_waits;
  }

  int64_t host_waits = 0;

  void synchronize_device(c10::DeviceIndex device) {
    const auto held = lock();
    for (const Progress& lane : lanes_) {
      if (devices_[lane.lane] == device) {
        synchronize(lane);
      }
    }
  }

  void begin_capture(Lane origin) {
    const auto held = lock();
    TORCH_CHECK(!capture_, "a capture is under way already");
    TORCH_CHECK(origin >= kDevices, "a default stream cannot be captured");
    lanes_[origin].capture = capture_ = ++captures_;
  }

  void end_capture(Lane origin) {
    const auto held = lock();
    for (Progress& lane : lanes_) {
      if (std::exchange(lane.capture, 0) && !precedes(lane.latest(), origin)) {
        Faults::report("capture: stream ", lane.lane, " was never joined");
      }
    }
    capture_ = 0;
  }

private:
  // CUDA draws a stream into a capture when it waits for one that is in it.
  void join_capture(Progress& waiter, const Progress& event) const {
    if (event.capture != capture_ || waiter.capture) {
      Faults::report("capture: stream ", waiter.lane,
                     " waits across the edge of a graph");
    } else if (waiter.lane < kDevices) {
      Faults::report("capture: a default stream is drawn into the graph");
    } else {
      waiter.capture = capture_;
    }
  }

  std::deque<Progress> lanes_;
  std::vector<c10::DeviceIndex> devices_;
  Clock host_; // what the host has waited for, and so precedes all new work
  int capture_ = 0;
  int captures_ = 0;
};

} // namespace simulator
