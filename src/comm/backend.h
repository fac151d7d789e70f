#pragma once

#include "comm/transport.h"

#include <ATen/core/Tensor.h>
#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>
#include <string>

namespace c10d {
class Store;
}  // namespace c10d

namespace shardine::detail {

class Communicator;

/// What is left to do of a collective that has been posted. Either part may be empty, and each may
/// throw `Unreachable`.
struct Unfinished {
  using Stage = std::function<void(Clock::time_point deadline)>;
  /// Waits for the first of two stages, and posts the second.
  Stage relay = {};
  Stage finish = {};

  void complete(Clock::time_point deadline) const {
    for (const Stage* stage : {&relay, &finish}) {
      if (*stage) {
        (*stage)(deadline);
      }
    }
  }
};

/// Carries the collectives of one subgroup, for one type of device. `Collectives` is its only user.
///
/// Tensors are 1-D and not empty, and a tensor of "rows" has one part for each member. On an
/// accelerator a call is queued on the current stream, and leaves nothing unfinished.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string name() const = 0;

  /// In these two, `SendBackend` leaves this rank's own row of the output as it is.
  virtual Unfinished all_gather(const at::Tensor& rows, const at::Tensor& own) = 0;
  virtual Unfinished all_to_all(const at::Tensor& received_rows, const at::Tensor& sent_rows) = 0;
  virtual Unfinished broadcast(const at::Tensor& tensor, int from) = 0;
  /// Sums, in the backend's own order.
  virtual Unfinished reduce_scatter(const at::Tensor& own, const at::Tensor& rows) = 0;
  virtual Unfinished all_reduce(const at::Tensor& tensor) = 0;

  /// Throws if a collective has failed since it was queued.
  virtual void check() const {}
  /// Gives up all collectives, so that nothing waits for them forever.
  virtual void abort() {}
};

/// Where the members of a subgroup rendezvous, to make a backend.
struct Rendezvous {
  c10::intrusive_ptr<c10d::Store> store;
  int index;
  int size;
  at::Device device;
};

/// Collective among the members. It returns null if it cannot serve that device.
using BackendFactory = std::function<std::unique_ptr<Backend>(Communicator&, const Rendezvous&)>;

/// For a plugin: how to make the backend of its devices.
void register_backend(c10::DeviceType type, BackendFactory factory);

}  // namespace shardine::detail
