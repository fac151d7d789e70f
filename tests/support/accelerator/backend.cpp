// A c10d backend that orders its work as NCCL's does: on a stream of its own, which waits for the
// current one, and which the current one waits for only when it is told to.

#include "comm/communicator.h"
#include "timeline.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace simulated {
namespace {

using shardine::detail::Communicator;
using shardine::detail::Transfer;

class Work final : public c10d::Work {
 public:
  explicit Work(const Clock& end) : end_(end) {}
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    Timeline::get()->wait(Timeline::current_stream, end_);
    return true;
  }

 private:
  Clock end_;
};

class Backend final : public c10d::Backend {
 public:
  /// `carry` moves host memory, and returns when it has arrived.
  Backend(int rank, int size, std::function<void(const Transfer&)> carry)
      : c10d::Backend(rank, size), carry_(std::move(carry)) {}

  const std::string getBackendName() const override {
    return "simulated";
  }  // NOLINT(*-const-return-type)
  bool supportsCoalescing() const override { return true; }

  void startCoalescing() override {
    const auto timeline = Timeline::get();
    timeline->wait(kBackendStream, timeline->now(Timeline::current_stream));
  }
  c10::intrusive_ptr<c10d::Work> send(std::vector<at::Tensor>& tensors, int peer,
                                      int /*tag*/) override {
    batch_.sends.push_back({peer, reach(tensors.at(0), /*is_write=*/false)});
    return {};
  }
  c10::intrusive_ptr<c10d::Work> recv(std::vector<at::Tensor>& tensors, int peer,
                                      int /*tag*/) override {
    batch_.receives.push_back({peer, reach(tensors.at(0), /*is_write=*/true)});
    return {};
  }
  c10::intrusive_ptr<c10d::Work> endCoalescing() override {
    carry_(std::exchange(batch_, {}));
    return c10::make_intrusive<Work>(Timeline::get()->now(kBackendStream));
  }

 private:
  static at::Tensor reach(const at::Tensor& bytes, bool is_write) {
    TORCH_CHECK(bytes.is_privateuseone(), "the backend got a tensor on ", bytes.device());
    const int outer = std::exchange(Timeline::current_stream, kBackendStream);
    Timeline::get()->touch(bytes.data_ptr(), bytes.nbytes(), is_write);
    Timeline::current_stream = outer;
    return at::from_blob(bytes.data_ptr(), {static_cast<int64_t>(bytes.nbytes())}, at::kByte);
  }

  std::function<void(const Transfer&)> carry_;
  Transfer batch_;
};

std::unique_ptr<shardine::detail::DeviceTransport> make_transport(
    Communicator& communicator, const shardine::detail::Site& /*site*/, at::Device /*device*/) {
  return shardine::detail::make_backend_transport(c10::make_intrusive<Backend>(
      communicator.rank(), communicator.size(), [&communicator](const Transfer& transfer) {
        auto& transport = communicator.transport();
        transport.wait(transport.post(transfer),
                       shardine::detail::Clock::now() + communicator.timeout());
      }));
}

}  // namespace
}  // namespace simulated

void simulated_offer_transport(bool on) {
  shardine::detail::register_device_transport(c10::kPrivateUse1,
                                              on ? simulated::make_transport : nullptr);
}

void simulated_attach(const char* group_name) {
  const auto group = c10d::resolve_process_group(group_name);
  const auto carry = [gloo = group->getBackend(c10::kCPU)](const simulated::Transfer& transfer) {
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (const bool is_send : {false, true}) {
      for (const auto& [peer, bytes] : is_send ? transfer.sends : transfer.receives) {
        std::vector<at::Tensor> tensors{bytes};
        works.push_back(is_send ? gloo->send(tensors, peer, 0) : gloo->recv(tensors, peer, 0));
      }
    }
    for (const auto& work : works) {
      work->wait();
    }
  };
  const auto backend =
      c10::make_intrusive<simulated::Backend>(group->getRank(), group->getSize(), carry);
  backend->setGroupUid(group_name);
  group->setBackend(c10::kPrivateUse1, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}
