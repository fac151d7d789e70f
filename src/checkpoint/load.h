#pragma once

// Note [Loading]
// Each rank reads its shards into a temporary buffer in host memory, and checks them, so that a
// failed load changes nothing. See Note [Load transaction] for what follows. For a model, the
// buffer is the size of this rank's shards. An optimizer keeps it as its state.

#include "checkpoint/item.h"
#include "checkpoint/load_transaction.h"
#include "checkpoint/reading/source.h"

#include <functional>

namespace shardine::detail {

/// The names that only a model has, and that only the files have. Empty after a strict load.
struct UnmatchedNames {
  std::vector<std::string> missing = {};
  std::vector<std::string> unexpected = {};
};

/// What a checkpoint holds for an item, before anything is changed.
struct Loaded {
  struct Tensor {
    at::Tensor rows;
    /// The item's tensor that it is sharded like: the one that it fills, or for an optimizer's
    /// state its parameter. Without one, it is the full tensor.
    std::optional<size_t> like;
  };

  Json value = {};  ///< null for random state that this rank did not save
  std::vector<Tensor> tensors = {};
  OptimizerState optimizer = {};
  UnmatchedNames unmatched = {};

  /// The tensor that a part of the value stands for. Throws a `Fault` if it is none.
  [[nodiscard]] const at::Tensor& tensor(const Json& reference) const;
};

/// One entry of the state that a load fills.
struct LoadTarget {
  Item item;
  /// Gets what was read for the item. It throws if that does not fit.
  std::function<void(Loaded, LoadTransaction&)> prepare;
};

struct LoadRequest {
  Group group;
  Path path;
  /// Describes what is to be filled. If it throws, all ranks do.
  std::function<std::vector<LoadTarget>()> targets;
  bool strict = true;
  /// Unset, random state is restored if an optimizer is.
  std::optional<bool> random_state = {};

  /// Set for pretrained weights, which go into one model: the name that a key has there, or none to
  /// pass it over.
  std::function<std::optional<std::string>(const std::string&)> rename = {};
  /// Whether a name of the model may be missing even from a strict load.
  std::function<bool(const std::string&)> may_lack = {};
  /// Opens the path if it is a checkpoint of another format. It runs after `targets`.
  std::function<std::optional<Source>()> open_foreign = {};
};

/// Collective: fills the targets and restores torch's random state, or throws on all ranks.
UnmatchedNames load_items(const LoadRequest& request);

/// Collective: the keys of pretrained weights, from their headers.
std::vector<std::string> keys_of_weights(const Group& group, const Path& path);

}  // namespace shardine::detail
