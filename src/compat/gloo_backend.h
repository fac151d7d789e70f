#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>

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

}  // namespace shardine::detail
