#pragma once

#include <c10/util/FunctionRef.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <string>
#include <vector>

namespace shardine::detail {

struct GlooOptions {
  int rank;
  int size;
  std::chrono::milliseconds timeout;
  bool on_one_host;  ///< then it listens on loopback alone
};

/// Collective: a Gloo communicator. `GLOO_SOCKET_IFNAME` picks its interfaces, as it does torch's.
c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const GlooOptions& options);

/// The same, but two ranks connect when they first send or receive, and that call waits for the
/// peer without a deadline. In the place of a store it has `share`, which returns every rank's
/// text.
c10::intrusive_ptr<c10d::Backend> make_lazy_gloo_backend(
    const GlooOptions& options,
    c10::function_ref<std::vector<std::string>(const std::string&)> share);

/// Of the transports that `GLOO_DEVICE_TRANSPORT` can choose, only plain TCP can.
bool can_gloo_connect_lazily();

/// How many interfaces `GLOO_SOCKET_IFNAME` names, or 1.
int gloo_interfaces_in_environment();
/// How many a backend has. 1 if it is not Gloo.
int gloo_interfaces_of(c10d::Backend& backend);

/// Whether a Gloo backend's connection to that rank has closed. It never waits, and the peer need
/// not take part. False for any other backend, and for one that connects lazily.
bool has_gloo_lost(c10d::Backend& backend, int rank);

}  // namespace shardine::detail
