#pragma once

#include "comm/backend.h"

namespace shardine::detail {

/// For any accelerator: copies to the host, runs the collective `on_host`, and copies back. The
/// host waits for each. `index` is this rank's among the members.
std::unique_ptr<Backend> through_host(Communicator& communicator, std::shared_ptr<Backend> on_host,
                                      int index, int size);

}  // namespace shardine::detail
