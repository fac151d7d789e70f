#pragma once

// Pretrained weights: safetensors files that have no manifest.

#include "checkpoint/format/manifest.h"
#include "checkpoint/store/files.h"

#include <functional>

namespace shardine::detail {

/// How diffusers' names for files of weights start.
inline constexpr const char* kDiffusersStem = "diffusion_pytorch_model";

struct WeightsFiles {
  Path path;          ///< of the one file, or of the index
  Path folder;        ///< what the names of the files are relative to
  Manifest manifest;  ///< made from their headers
};

/// The file of weights in a folder, or the index of several.
std::optional<Path> find_weights(const Path& folder);

/// From a safetensors file, an index of several, or a folder with either.
WeightsFiles read_weights_files(const Path& path);

/// The model's name for a key of the files, or none to pass it over.
using Rename = std::function<std::optional<std::string>(const std::string&)>;

/// Throws a `Fault` if two keys get one name.
std::map<std::string, std::string> keys_by_name(const Manifest& manifest, const Rename& rename);

}  // namespace shardine::detail
