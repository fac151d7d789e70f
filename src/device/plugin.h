#pragma once

#include <c10/core/DeviceType.h>

namespace shardine::detail {

/// Loads `libshardine_<type>.so` from beside this library, once, if it was built. Such a plugin
/// registers kernels and collectives for its type of device. It is a library of its own so that
/// other programs need none of that device's. Throws if it is there and cannot be loaded.
void load_plugin(c10::DeviceType type);

}  // namespace shardine::detail
