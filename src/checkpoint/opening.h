#pragma once

#include "checkpoint/source.h"
#include "checkpoint/stages.h"

namespace shardine::detail {

enum class SourceKind : uint8_t { kCheckpoint, kWeights };

/// Collective: all ranks run `read` on the same files, whose path it returns.
Path read_together(const Stages& stages, const Path& path, SourceKind kind,
                   c10::function_ref<void(Source&)> read);

}  // namespace shardine::detail
