#pragma once

// Pretrained weights: safetensors files that have no manifest.

#include "checkpoint/files.h"
#include "checkpoint/manifest.h"

namespace shardine::detail {

struct WeightsFiles {
  Path path;          ///< of the one file, or of the index
  Path folder;        ///< what the names of the files are relative to
  Manifest manifest;  ///< made from their headers
};

/// The file of weights in a folder, or the index of several.
std::optional<Path> find_weights(const Path& folder);

/// From a safetensors file, an index of several, or a folder with either.
WeightsFiles read_weights_files(const Path& path);

}  // namespace shardine::detail
