#pragma once

#include "optim/grid/table.h"

#include <c10/core/Device.h>

namespace shardine::detail::grid {

/// How a type of device runs the grid. Each queues a kernel on the current stream of the current
/// device.
struct Launchers {
  /// Runs `update_share`, or `update_coded_share`, for the rule with that index in SHARDINE_RULES.
  void (*update)(size_t rule, Format format, const Table& table);
  /// Writes to `sums`, for each block, the total of `squares_of_share` over its threads.
  void (*squares)(const Table& table, double* sums);
};

/// For a plugin.
void register_launchers(c10::DeviceType type, const Launchers& launchers);
/// Null if that device has none, or cannot run them.
const Launchers* launchers_for(c10::Device device);

}  // namespace shardine::detail::grid
