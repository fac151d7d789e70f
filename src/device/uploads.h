#pragma once

// Note [Uploads]
// An accelerator reads offloaded shards some time after the host has asked for it. A pass therefore
// waits for its last upload, so that the host may write them. A forward with gradients leaves that
// to its backward, if its front end can tell when a shard is about to be written in between.

#include "device/streams.h"

namespace shardine::detail {

/// Shards are being read until `end`, or until nothing else refers to it.
void note_uploads(const Mark& end);
/// Before the host writes a shard. In a steady step there is nothing to wait for.
void await_uploads();

}  // namespace shardine::detail
