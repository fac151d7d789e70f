#pragma once

#include "checkpoint/reading/source.h"

namespace shardine::detail {

/// The weights at a path, if `torch.save` wrote them: a file, an index of several, or a folder
/// with either and no safetensors. They are mapped, so a rank reads only its rows.
std::optional<Source> open_pickled_weights(const Path& path);

}  // namespace shardine::detail
