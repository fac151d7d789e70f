#pragma once

// The calls of `c10d::ProcessGroup` that torch has renamed, and the making of one.

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace shardine::detail {

auto all_gather_single(auto& group, at::Tensor output, at::Tensor input,
                       const c10d::AllgatherOptions& options) {
  if constexpr (requires { group.all_gather_single(output, input, options); }) {
    return group.all_gather_single(output, input, options);
  } else {
    return group._allgather_base(output, input, options);
  }
}

auto reduce_scatter_single(auto& group, at::Tensor output, at::Tensor input,
                           const c10d::ReduceScatterOptions& options) {
  if constexpr (requires { group.reduce_scatter_single(output, input, options); }) {
    return group.reduce_scatter_single(output, input, options);
  } else {
    return group._reduce_scatter_base(output, input, options);
  }
}

auto all_to_all_single(auto& group, at::Tensor output, at::Tensor input,
                       const c10d::AllToAllOptions& options) {
  std::vector<int64_t> evenly;
  if constexpr (requires { group.all_to_all_single(output, input, evenly, evenly, options); }) {
    return group.all_to_all_single(output, input, evenly, evenly, options);
  } else {
    return group.alltoall_base(output, input, evenly, evenly, options);
  }
}

/// A process group that sends this type of device to `backend`.
inline c10::intrusive_ptr<c10d::ProcessGroup> process_group_around(
    const c10::intrusive_ptr<c10d::Backend>& backend, c10::DeviceType type) {
  auto group = c10::make_intrusive<c10d::ProcessGroup>(backend->getRank(), backend->getSize());
  group->setBackend(type, c10d::ProcessGroup::BackendType::CUSTOM, backend);
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::CUSTOM);
  return group;
}

/// The name of the backend that serves this type of device; empty if there is none. A group that is
/// written in Python has no backends, and serves all.
inline std::string backend_name(c10d::ProcessGroup& group, c10::DeviceType type) {
  if (!group.hasBackends()) {
    return group.getBackendName();
  }
  const std::vector<c10::Device> devices = group.getDeviceTypes();
  return std::ranges::count(devices, type, &c10::Device::type) > 0
             ? group.getBackend(type)->getBackendName()
             : "";
}

}  // namespace shardine::detail
