#pragma once

#include "comm/transport.h"

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>
#include <string>

namespace c10d {
class Backend;
}  // namespace c10d

namespace shardine::detail {

class Communicator;
struct Site;

/// Ordered messages in an accelerator's memory. Agreements stay on the host, so ranks know that
/// they agree before anything is queued on a device.
class DeviceTransport {
 public:
  DeviceTransport() = default;
  DeviceTransport(const DeviceTransport&) = delete;
  DeviceTransport& operator=(const DeviceTransport&) = delete;
  virtual ~DeviceTransport() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  /// Queues a transfer on the current stream. Later work on that stream sees what has arrived.
  virtual void post(const Transfer& transfer, Clock::time_point deadline) = 0;
  /// Throws if a transfer has failed since it was queued.
  virtual void check() const {}
  /// Gives up all transfers, so that nothing waits for the device forever.
  virtual void close() {}
};

/// Collective.
using DeviceTransportFactory =
    std::function<std::unique_ptr<DeviceTransport>(Communicator&, const Site&, at::Device)>;

/// For a plugin: how to make the transport of its devices.
void register_device_transport(c10::DeviceType type, DeviceTransportFactory factory);
/// Empty if there is none.
DeviceTransportFactory device_transport_factory(c10::DeviceType type);

/// Through the send and receive of a c10d backend that can batch them.
std::unique_ptr<DeviceTransport> make_backend_transport(c10::intrusive_ptr<c10d::Backend> backend);

/// Through copies in host memory. It works on any device, and makes the host wait.
std::unique_ptr<DeviceTransport> make_host_copy_transport(Transport& transport);

}  // namespace shardine::detail
