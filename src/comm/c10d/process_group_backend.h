#pragma once

#include "comm/backend.h"
#include "comm/transport.h"

#include <vector>

namespace c10d {
class Backend;
class ProcessGroup;
}  // namespace c10d

namespace shardine::detail {

/// The collectives of one of the program's process groups. They show in torch's profiler and flight
/// recorder as the program's own do.
std::unique_ptr<Backend> backend_on(Communicator& communicator,
                                    c10::intrusive_ptr<c10d::ProcessGroup> group,
                                    c10::DeviceType type);

/// The same for a c10d backend that was made for Shardine, and ends with the result.
std::unique_ptr<Backend> backend_on(Communicator& communicator,
                                    const c10::intrusive_ptr<c10d::Backend>& made,
                                    c10::DeviceType type);

/// Messages on a Gloo process group whose members are these `ranks`, in ascending order. They have
/// tags of their own, so their order among the program's calls does not matter.
std::unique_ptr<Transport> transport_on(Communicator& communicator,
                                        const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                                        const std::vector<int>& ranks);

}  // namespace shardine::detail
