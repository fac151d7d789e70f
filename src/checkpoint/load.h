#pragma once

// Note [Loading]
// Each rank reads its rows into new host memory, and checks them. Only when all ranks have is
// anything of the program's written, by copies that cannot fail. For a model, that memory is as
// large as its gradients; an optimizer keeps it as its state.

#include "checkpoint/item.h"
#include "checkpoint/stages.h"

#include <functional>

namespace shardine::detail {

/// What a checkpoint holds for an item, before anything is changed.
struct Loaded {
  struct Tensor {
    at::Tensor rows;
    /// The item's tensor that it is cut like: the one in its place, or for an optimizer's state its
    /// parameter. Without one it is whole.
    std::optional<size_t> like;
  };

  Json value = {};  ///< null for random state that this rank did not save
  std::vector<Tensor> tensors = {};
  /// Of a model that is not loaded strictly.
  std::vector<std::string> missing = {};
  std::vector<std::string> unexpected = {};

  /// The tensor that a part of the value stands for. Throws a `Fault` if it is none.
  [[nodiscard]] const at::Tensor& tensor(const Json& reference) const;
};

struct LoadRequest {
  Group group;
  Path path;
  /// Describes what is to be filled. If it throws, all ranks do.
  std::function<std::vector<Item>()> items;
  /// Gets what was read, for each item. It may throw, if it can undo what it has done.
  std::function<void(std::vector<Loaded>)> prepare;
  bool strict = true;
  /// Unset, random state is restored if an optimizer is.
  std::optional<bool> random_state = {};

  /// Set for pretrained weights, which go into one model: the name that a key has there, or none to
  /// pass it over.
  std::function<std::optional<std::string>(const std::string&)> rename = {};
  /// Whether a name of the model may be missing even from a strict load.
  std::function<bool(const std::string&)> may_lack = {};
};

/// Collective: when it returns, all ranks have prepared, and torch's random state is restored.
void load_items(const LoadRequest& request);

/// Collective: the keys of pretrained weights, from their headers.
std::vector<std::string> keys_of_weights(const Group& group, const Path& path);

}  // namespace shardine::detail
