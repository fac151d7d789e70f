#pragma once

// Note [Load hooks]
// A module's load hook may rename, combine or change any tensor, so it must be given full tensors,
// as `load_state_dict` would give it. For such a model the files are mapped, copy on write. A rank
// then reads only the pages that it touches: its own rows, and what a hook computes with.

#include "checkpoint/load_transaction.h"
#include "checkpoint/model_fit.h"
#include "checkpoint/weights/weights_files.h"

namespace shardine::detail {

using MappedWeights = std::map<std::string, at::Tensor>;

struct MappedRequest {
  Group group;
  Path path;
  /// Each is a safetensors file, an index, or a folder with either. All are local. There is none
  /// if `fill` has opened files of another format itself.
  std::vector<Path> files;
  /// Gets the tensors of each, by name, and changes the model.
  std::function<ModelFit(const std::vector<MappedWeights>&, LoadTransaction*)> fill;
  bool strict = true;
  Rename rename;
  std::function<bool(const std::string&)> may_lack;
};

/// Collective. A tensor whose dtype is not supported comes as its bytes, in `bits8`.
void load_mapped(const MappedRequest& request);

}  // namespace shardine::detail
