#include "comm/device_link.h"

#include "device/memory.h"
#include "device/plugin.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <map>

namespace shardine::detail {
namespace {

std::map<c10::DeviceType, LinkFactory>& link_factories() {
  static std::map<c10::DeviceType, LinkFactory> factories;
  return factories;
}

class BackendLink final : public DeviceLink {
 public:
  explicit BackendLink(c10::intrusive_ptr<c10d::Backend> backend) : backend_(std::move(backend)) {}

  [[nodiscard]] std::string name() const override { return backend_->getBackendName(); }

  void post(const Transfer& transfer, Clock::time_point /*deadline*/) override {
    backend_->startCoalescing();
    for (const Message& message : transfer.receives) {
      std::vector<at::Tensor> tensors{message.bytes};
      backend_->recv(tensors, message.peer, /*tag=*/0);
    }
    for (const Message& message : transfer.sends) {
      std::vector<at::Tensor> tensors{message.bytes};
      backend_->send(tensors, message.peer, /*tag=*/0);
    }
    if (const auto work = backend_->endCoalescing()) {
      work->wait();  // without a timeout, it is the stream that waits
    }
  }

  void close() override { backend_->abort(); }

 private:
  c10::intrusive_ptr<c10d::Backend> backend_;
};

class HostLink final : public DeviceLink {
 public:
  explicit HostLink(Transport& transport) : transport_(transport) {}

  [[nodiscard]] std::string name() const override { return "the host"; }

  void post(const Transfer& transfer, Clock::time_point deadline) override {
    Transfer on_host;
    for (const auto& [peer, bytes] : transfer.sends) {
      on_host.sends.push_back({peer, bytes.cpu()});
    }
    for (const auto& [peer, bytes] : transfer.receives) {
      on_host.receives.push_back({peer, host_bytes(bytes.nbytes())});
    }
    transport_.wait(transport_.post(on_host), deadline);
    for (size_t i = 0; i < transfer.receives.size(); ++i) {
      transfer.receives[i].bytes.copy_(on_host.receives[i].bytes);
    }
  }

 private:
  Transport& transport_;
};

}  // namespace

void register_link(c10::DeviceType type, LinkFactory factory) {
  link_factories()[type] = std::move(factory);
}

LinkFactory link_factory(c10::DeviceType type) {
  load_plugin(type);
  const auto found = link_factories().find(type);
  return found != link_factories().end() ? found->second : nullptr;
}

std::unique_ptr<DeviceLink> make_backend_link(c10::intrusive_ptr<c10d::Backend> backend) {
  return std::make_unique<BackendLink>(std::move(backend));
}

std::unique_ptr<DeviceLink> make_host_link(Transport& transport) {
  return std::make_unique<HostLink>(transport);
}

}  // namespace shardine::detail
