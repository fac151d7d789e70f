#include "comm/device_transport.h"

#include "device/memory.h"
#include "device/plugin.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <map>

namespace shardine::detail {
namespace {

std::map<c10::DeviceType, DeviceTransportFactory>& device_transport_factories() {
  static std::map<c10::DeviceType, DeviceTransportFactory> factories;
  return factories;
}

class BackendTransport final : public DeviceTransport {
 public:
  explicit BackendTransport(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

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

class HostCopyTransport final : public DeviceTransport {
 public:
  explicit HostCopyTransport(Transport& transport) : transport_(transport) {}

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

void register_device_transport(c10::DeviceType type, DeviceTransportFactory factory) {
  device_transport_factories()[type] = std::move(factory);
}

DeviceTransportFactory device_transport_factory(c10::DeviceType type) {
  load_plugin(type);
  const auto found = device_transport_factories().find(type);
  return found != device_transport_factories().end() ? found->second : nullptr;
}

std::unique_ptr<DeviceTransport> make_backend_transport(c10::intrusive_ptr<c10d::Backend> backend) {
  return std::make_unique<BackendTransport>(std::move(backend));
}

std::unique_ptr<DeviceTransport> make_host_copy_transport(Transport& transport) {
  return std::make_unique<HostCopyTransport>(transport);
}

}  // namespace shardine::detail
