#pragma once

// Ranks with one seed that fill their shards at random would all draw the same rows. So the local
// tensor of a C++ shard has a dispatch key under which a random fill draws the full tensor and
// keeps this rank's rows. A fill of a part of the shard draws other values on each shard.
// Every other operation falls through that key at no cost.

#include "sharding/shard_spec.h"

#include <ATen/core/Tensor.h>

namespace shardine::detail {

void draw_as_full_tensor(const at::Tensor& local, const ShardSpec& spec);

/// `set_data`, after which the tensor still draws as it did.
void replace_data(const at::Tensor& tensor, const at::Tensor& data);

}  // namespace shardine::detail
