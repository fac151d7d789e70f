// A c10d backend that orders its work as NCCL's does. A call that is not asynchronous runs on the
// current stream. Any other runs on a stream of its own, which waits for the current one, and which
// the current one waits for only when it is told to. It serves one device, and refuses ranks that
// have the same. Gloo carries the bytes.

#include "comm/c10d/process_group_backend.h"
#include "comm/communicator.h"
#include "comm/monitor.h"
#include "compat/gloo_backend.h"
#include "compat/process_group.h"
#include "timeline.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <future>
#include <thread>

namespace simulated {
namespace {

namespace detail = shardine::detail;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

class Work final : public c10d::Work {
 public:
  Work(c10::Device device, const Clock& end, std::vector<at::Tensor> in_use)
      : device_(device), end_(end), in_use_(std::move(in_use)) {}
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    const c10::DeviceGuard guard(device_);
    Timeline::get()->wait(Current::stream(), end_);
    return true;
  }

 private:
  c10::Device device_;
  Clock end_;
  std::vector<at::Tensor> in_use_;
};

class Backend final : public c10d::Backend {
 public:
  explicit Backend(const c10::intrusive_ptr<c10d::Backend>& gloo)
      : c10d::Backend(gloo->getRank(), gloo->getSize()),
        gloo_(detail::process_group_around(gloo, c10::kCPU)) {}

  // NOLINTNEXTLINE(*-const-return-type)
  const std::string getBackendName() const override { return "simulated"; }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input,
                              const c10d::AllgatherOptions& options) override {
    return run(options.asyncOp, output, input, [&](const at::Tensor& to, const at::Tensor& from) {
      return detail::all_gather_single(*gloo_, to, from, {});
    });
  }
  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    return run(options.asyncOp, output, input, [&](const at::Tensor& to, const at::Tensor& from) {
      return detail::reduce_scatter_single(*gloo_, to, from, options);
    });
  }
  // DTensor's all-gather.
  WorkPointer allgather_into_tensor_coalesced(std::vector<at::Tensor>& outputs,
                                              std::vector<at::Tensor>& inputs,
                                              const c10d::AllgatherOptions& options) override {
    TORCH_CHECK(inputs.size() == 1, "the backend coalesces nothing");
    return _allgather_base(outputs[0], inputs[0], options);
  }
  // And its reduce-scatter.
  WorkPointer reduce_scatter_tensor_coalesced(std::vector<at::Tensor>& outputs,
                                              std::vector<at::Tensor>& inputs,
                                              const c10d::ReduceScatterOptions& options) override {
    TORCH_CHECK(inputs.size() == 1, "the backend coalesces nothing");
    return _reduce_scatter_base(outputs[0], inputs[0], options);
  }
  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& /*sizes*/,
                            std::vector<int64_t>& /*sizes*/,
                            const c10d::AllToAllOptions& options) override {
    return run(options.asyncOp, output, input, [&](const at::Tensor& to, const at::Tensor& from) {
      return detail::all_to_all_single(*gloo_, to, from, {});
    });
  }
  WorkPointer allreduce(std::vector<at::Tensor>& tensors,
                        const c10d::AllreduceOptions& options) override {
    return run(options.asyncOp, tensors.at(0), tensors[0], [&](const at::Tensor& to, const auto&) {
      std::vector<at::Tensor> on_host{to};
      return gloo_->allreduce(on_host, options);
    });
  }
  WorkPointer broadcast(std::vector<at::Tensor>& tensors,
                        const c10d::BroadcastOptions& options) override {
    return run(options.asyncOp, tensors.at(0), tensors[0], [&](const at::Tensor& to, const auto&) {
      std::vector<at::Tensor> on_host{to};
      return gloo_->broadcast(on_host, options);
    });
  }

  void abort() override { is_aborted_ = true; }

 private:
  static at::Tensor reach(const at::Tensor& tensor, bool is_write) {
    TORCH_CHECK(tensor.is_privateuseone(), "the backend got a tensor on ", tensor.device());
    TORCH_CHECK(tensor.is_contiguous(), "the backend got a tensor that is not contiguous");
    Timeline::get()->touch_here(tensor.data_ptr(), tensor.nbytes(), is_write);
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.scalar_type());
  }

  WorkPointer run(bool is_async, const at::Tensor& output, const at::Tensor& input,
                  c10::function_ref<WorkPointer(const at::Tensor&, const at::Tensor&)> carry) {
    TORCH_CHECK(!is_aborted_, "the communicator was aborted");
    connect(output.device());
    const c10::DeviceGuard guard(output.device());
    int& stream = Current::streams.at(Current::device);
    const int outer = stream;
    if (is_async) {
      const auto timeline = Timeline::get();
      const Clock queued = timeline->now(Current::stream());
      stream = kBackendStream;
      timeline->wait(Current::stream(), queued);
    }
    const at::Tensor from = reach(input, /*is_write=*/false);
    const at::Tensor to = reach(output, /*is_write=*/true);
    const Clock end = Timeline::get()->now(Current::stream());
    stream = outer;
    const at::Tensor result = to.clone().view(-1);
    if (arrives(carry(result, input.is_same(output) ? result : from.clone().view(-1)))) {
      to.view(-1).copy_(result);
    }
    if (!is_async) {
      return {};
    }
    return c10::make_intrusive<Work>(output.device(), end, std::vector{input, output});
  }

  void connect(c10::Device device) {
    if (!device_) {
      const at::Tensor all = at::zeros({getSize()}, at::kLong);
      const int64_t own = static_cast<uint8_t>(device.index());
      const bool has_all =
          arrives(detail::all_gather_single(*gloo_, all, at::full({1}, own, at::kLong), {}));
      TORCH_CHECK(!has_all || getSize() > kDevices || all.eq(own).sum().item<int64_t>() == 1,
                  "two ranks have the device ", device);
    }
    device_ = device_.value_or(device);
    TORCH_CHECK(device == device_, "the backend of ", *device_, " got a tensor on ", device);
  }

  /// A GPU reports no error here: a kernel that lacks a peer waits until it is aborted.
  bool arrives(const WorkPointer& work) {
    std::packaged_task<void()> wait([work] { work->wait(); });
    std::future<void> done = wait.get_future();
    std::thread(std::move(wait)).detach();
    while (!is_aborted_ &&
           done.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
    }
    try {
      if (!is_aborted_) {
        done.get();
      }
      return !is_aborted_;
    } catch (const std::exception&) {
      return false;
    }
  }

  c10::intrusive_ptr<c10d::ProcessGroup> gloo_;
  std::optional<c10::Device> device_;
  std::atomic<bool> is_aborted_ = false;
};

std::unique_ptr<detail::Backend> make_backend(detail::Communicator& communicator,
                                              const detail::Rendezvous& at) {
  const detail::GlooOptions options{.rank = at.index,
                                    .size = at.size,
                                    .timeout = communicator.timeout(),
                                    .on_one_host = std::getenv("GLOO_SOCKET_IFNAME") == nullptr};
  const c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<Backend>(detail::make_gloo_backend(at.store, options));
  return detail::backend_on(communicator, backend, c10::kPrivateUse1);
}

}  // namespace
}  // namespace simulated

void simulated_offer_backend(bool on) {
  shardine::detail::register_backend(c10::kPrivateUse1, on ? simulated::make_backend : nullptr);
}

void simulated_attach(const char* group_name) {
  const auto group = c10d::resolve_process_group(group_name);
  const auto backend = c10::make_intrusive<simulated::Backend>(group->getBackend(c10::kCPU));
  backend->setGroupUid(group_name);
  group->setBackend(c10::kPrivateUse1, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}
