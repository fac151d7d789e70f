#pragma once

// What the `shardine` command says of a checkpoint. These throw `Fault`s.

#include "checkpoint/reading/source.h"

namespace shardine::detail {

/// Its items and tensors, from the manifest alone.
Json inspect_checkpoint(const Path& path);

/// Reads every byte, and lists what is wrong with each file under "faults".
Json verify_checkpoint(const Path& path, const OnBytes& progress);

}  // namespace shardine::detail
