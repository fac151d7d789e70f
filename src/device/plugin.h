#pragma once

#include <c10/core/Device.h>

#include <string>

namespace shardine::detail {

/// Loads `libshardine_<type>.so` from beside this library, once, if it was built. Such a plugin
/// registers kernels and collectives for its type of device. It is a library of its own so that
/// other programs need none of that device's. Throws if it is there and cannot be loaded.
void load_plugin(c10::DeviceType type);

/// For a plugin: says why one of its devices cannot run its kernels, or nothing if it can.
using KernelProbe = std::string (*)(c10::Device device);
void register_kernel_probe(c10::DeviceType type, KernelProbe probe);
/// Whether this device can run the kernels of a plugin. Where there is one and it cannot, the first
/// call prints why.
bool can_run_kernels(c10::Device device);

}  // namespace shardine::detail
