// A backend of torch.distributed that keeps ProcessGroupNCCL's rules.
//
//  - An asynchronous collective runs on the group's own stream, after what the
//    current one has queued, and keeps its tensors until it is waited for. A
//    synchronous one runs on the current stream.
//  - A send or a receive runs on a stream for that peer, or in a batch on the
//    group's, and records that stream on its tensor.
//  - wait() only makes the current stream wait.
//  - Messages match by their order, whatever their tags, and memory is copied
//    as it lies, whatever the strides.
//  - Some dtypes are refused, and so are two ranks on one device.
//
// gloo carries the bytes. No send blocks here, so each message is logged, and
// messages.py works out whether the ranks would have waited for each other.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "tensors.h"

namespace simulator {

using Tensors = std::vector<Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class Work final : public c10d::Work {
public:
  // Call when its kernel has been launched. `deliver` brings what it receives.
  Work(Lane lane, const Tensors& results, Tensors kept,
       std::function<void()> deliver = {})
      : end_(the<Streams>().progress(lane)),
        stream_(the<Streams>().stream_of(lane)), kept_(std::move(kept)),
        deliver_(std::move(deliver)),
        future_(c10::make_intrusive<c10::ivalue::Future>(
            c10::ListType::ofTensors(), std::vector{stream_.device()})) {
    const c10::StreamGuard on_stream(stream_);
    future_->markCompleted(results);
  }

  // If nobody waits, NCCL's watchdog lets go of them once the kernel is over.
  ~Work() override {
    for (Tensor& tensor : kept_) {
      record_stream(tensor, stream_);
    }
  }

  bool wait(std::chrono::milliseconds) override {
    if (deliver_) {
      deliver_();
    }
    the<Streams>().wait(Streams::current(stream_.device()), end_);
    kept_.clear();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    return future_;
  }

  Tensors result() override { return future_->value().toTensorVector(); }

private:
  const Progress end_;
  const c10::Stream stream_;
  Tensors kept_;
  const std::function<void()> deliver_;
  const c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class Collectives final : public c10d::Backend {
public:
  explicit Collectives(c10::intrusive_ptr<c10d::Backend> carrier)
      : Backend(carrier->getRank(), carrier->getSize()),
        carrier_(std::move(carrier)) {
    setGroupUid(carrier_->getGroupUid());
  }

  const std::string getBackendName() const override { return "simulated"; }

  WorkPtr allreduce(Tensors& tensors,
                    const c10d::AllreduceOptions& options) override {
    return collective(
        "all_reduce", tensors.at(0), tensors, options.asyncOp,
        [&](const Tensor& all) { return reduced(all, options.reduceOp); });
  }

  WorkPtr broadcast(Tensors& tensors,
                    const c10d::BroadcastOptions& options) override {
    return collective("broadcast", tensors.at(0), tensors, options.asyncOp,
                      [&](const Tensor& all) { return all[options.rootRank]; });
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return collective("all_gather", inputs.at(0), outputs.at(0),
                      options.asyncOp, [](const Tensor& all) { return all; });
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return collective("all_gather", input, {output}, options.asyncOp,
                      [](const Tensor& all) { return all; });
  }

  WorkPtr
  _reduce_scatter_base(Tensor& output, Tensor& input,
                       const c10d::ReduceScatterOptions& options) override {
    return collective(
        "reduce_scatter", input, {output}, options.asyncOp,
        [&](const Tensor& all) {
          return reduced(all, options.reduceOp).view({size_, -1})[rank_];
        });
  }

  // DTensor comes by these, with one tensor at a time.
  WorkPtr allgather_into_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::AllgatherOptions& options) override {
    return _allgather_base(only(outputs), only(inputs), options);
  }

  WorkPtr reduce_scatter_tensor_coalesced(
      Tensors& outputs, Tensors& inputs,
      const c10d::ReduceScatterOptions& options) override {
    return _reduce_scatter_base(only(outputs), only(inputs), options);
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return carrier_->barrier(options);
  }

  WorkPtr send(Tensors& tensors, int peer, int /*tag*/) override {
    const Lane lane = post("send", tensors.at(0), Use::kRead, peer);
    Tensors bytes{memory_of(tensors[0]).view(at::kByte).clone()};
    sends_.push_back(carrier_->send(bytes, peer, 0));
    return batch_ ? WorkPtr() : message_work(lane, tensors);
  }

  WorkPtr recv(Tensors& tensors, int peer, int /*tag*/) override {
    const Lane lane = post("recv", tensors.at(0), Use::kWrite, peer);
    const Tensor place = memory_of(tensors[0]).view(at::kByte);
    Tensors bytes{place.clone()};
    receives_[lane].push_back({carrier_->recv(bytes, peer, 0), bytes[0], place,
                               tensors[0].storage().getWeakStorageImpl(),
                               kernels_});
    return batch_ ? WorkPtr() : message_work(lane, tensors);
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_ = ++kernels_; }

  WorkPtr endCoalescing() override {
    batch_ = 0;
    return message_work(lane_for(kWholeGroup), {});
  }

  // Four numbers for each: its kernel, its peer, whether it is a send, its
  // bytes. The messages of one batch share a kernel.
  std::vector<int64_t> take_messages() { return std::exchange(log_, {}); }

private:
  static constexpr int kWholeGroup = -1;

  struct Receive {
    WorkPtr arrival;
    Tensor bytes, place;
    c10::weak_intrusive_ptr<c10::StorageImpl> owner;
    int64_t kernel;
  };

  static Tensor& only(Tensors& tensors) {
    TORCH_CHECK(tensors.size() == 1, "coalescing is not simulated");
    return tensors[0];
  }

  static Tensor memory_of(const Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                      "a message must lie densely in memory");
    for (auto lacking : {at::kShort, at::kUInt16, at::kUInt32, at::kUInt64}) {
      TORCH_CHECK_TYPE(tensor.scalar_type() != lacking, "NCCL has no ",
                       lacking);
    }
    return on_host(tensor).as_strided({tensor.numel()}, {1});
  }

  static Tensor reduced(const Tensor& all, const c10d::ReduceOp& op) {
    switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return all.sum(0);
    case c10d::ReduceOp::AVG:
      return all.mean(0);
    case c10d::ReduceOp::MAX:
      return all.amax(0);
    case c10d::ReduceOp::MIN:
      return all.amin(0);
    default:
      TORCH_CHECK(false, "this reduction is not simulated");
    }
  }

  // Only a collective has every rank at hand to compare with.
  void refuse_shared_device() {
    if (has_own_device_) {
      return;
    }
    const Tensor all = at::empty({size_, 1}, at::kLong);
    Tensors own{at::full({1}, device_->index(), at::kLong)};
    std::vector<Tensors> rows{all.unbind()};
    carrier_->allgather(rows, own)->wait();
    TORCH_CHECK(all.eq(all.t()).sum().item<int64_t>() == size_,
                "two ranks are on one device");
    has_own_device_ = true;
  }

  Lane lane_for(int peer) {
    if (!lanes_.count(peer)) {
      lanes_[peer] = the<Streams>().create(device_.value().index());
    }
    return lanes_[peer];
  }

  Lane fork(int peer) {
    const Lane lane = lane_for(peer);
    the<Streams>().wait(lane,
                        the<Streams>().progress(Streams::current(*device_)));
    return lane;
  }

  // `combine` makes this rank's outputs from a row of input for each rank.
  WorkPtr collective(const char* name, const Tensor& input,
                     const Tensors& outputs, bool is_async,
                     const std::function<Tensor(const Tensor&)>& combine) {
    device_ = input.device();
    refuse_shared_device();
    const Lane lane = is_async ? fork(kWholeGroup) : Streams::current(*device_);
    const Step step = the<Streams>().launch(lane, name);
    the<Memory>().use(input, Use::kRead, step, name);

    const Tensor all = at::empty({size_, input.numel()}, input.dtype());
    Tensors mine{memory_of(input).view(at::kByte)};
    std::vector<Tensors> rows{all.view(at::kByte).unbind()};
    carrier_->allgather(rows, mine)->wait();
    const Tensor parts = combine(all).view({int64_t(outputs.size()), -1});
    for (size_t i = 0; i < outputs.size(); ++i) {
      the<Memory>().use(outputs[i], Use::kWrite, step, name);
      memory_of(outputs[i]).copy_(parts[i]);
    }
    Tensors kept = outputs;
    kept.push_back(input);
    return is_async ? c10::make_intrusive<Work>(lane, outputs, kept) : nullptr;
  }

  Lane post(const char* name, Tensor& tensor, Use use, int peer) {
    device_ = tensor.device();
    const Lane lane = fork(batch_ ? kWholeGroup : peer);
    the<Memory>().use(tensor, use, the<Streams>().launch(lane, name), name);
    record_stream(tensor, the<Streams>().stream_of(lane));
    log_.insert(log_.end(), {batch_ ? batch_ : ++kernels_, peer,
                             use == Use::kRead, int64_t(tensor.nbytes())});
    return lane;
  }

  // Kernels run at once here, so a wait has to bring the bytes after all.
  WorkPtr message_work(Lane lane, const Tensors& tensors) {
    const auto deliver =
        [self = c10::intrusive_ptr<Collectives>::reclaim_copy(this), lane,
         last = kernels_] {
          auto& queue = self->receives_[lane];
          for (; !queue.empty() && queue[0].kernel <= last; queue.pop_front()) {
            queue[0].arrival->wait();
            if (!queue[0].owner.expired()) {
              queue[0].place.copy_(queue[0].bytes);
            }
          }
        };
    return c10::make_intrusive<Work>(lane, tensors, Tensors(), deliver);
  }

  const c10::intrusive_ptr<c10d::Backend> carrier_;
  std::optional<c10::Device> device_;
  bool has_own_device_ = false;
  std::map<int, Lane> lanes_; // by peer
  std::vector<WorkPtr> sends_;
  std::map<Lane, std::deque<Receive>> receives_;
  std::vector<int64_t> log_;
  int64_t kernels_ = 0; // that carry messages
  int64_t batch_ = 0;   // the kernel of the open batch
};

} // namespace simulator
