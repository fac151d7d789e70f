#pragma once

#include <shardine/group.h>

#include <c10/core/Device.h>

#include <span>

namespace shardine::detail {

/// Collective, before a model is sharded to compute on `wanted`. If that is an accelerator without
/// an index, this makes the rank's own the current device.
///
/// A process starts on device 0. So a program has chosen if its current device is another, or if
/// one of `hints` is, such as the devices of its weights. If no rank has, each takes the device of
/// its local rank. That is settled once for a group.
void pick_accelerator(const Group& group, c10::Device wanted, std::span<const c10::Device> hints);

}  // namespace shardine::detail
