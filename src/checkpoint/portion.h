#pragma once

// Note [Who writes what]
// Each rank writes its own shard. Replicas of a shard each write a part of it. Rank 0 writes every
// value. Of a tensor that has copies, such as a buffer, the first is written, and any other only if
// it differs. So a run resumes on the same bits, and nothing is stored twice.

#include "checkpoint/format/manifest.h"
#include "checkpoint/item.h"
#include "checkpoint/stages.h"

namespace shardine::detail {

/// What one rank adds to a checkpoint.
struct Portion {
  struct Part {
    std::string key;
    TensorType type;  ///< of the full tensor
    Box box;
    at::Tensor tensor;               ///< that box; undefined if another rank writes it
    bool is_marked_sharded = false;  ///< see `StoredTensor`
  };

  std::vector<Part> parts;
  /// All on rank 0; on another, those whose value differs.
  std::map<std::string, StoredItem> items;
};

/// Collective.
Portion portion_of(const Stages& stages, const std::vector<Item>& items);

/// The CRC of each block, as the manifest has them. `visit` gets the bytes a few at a time, while
/// they are in the cache.
std::string checksums_of(std::string_view bytes, c10::function_ref<void(std::string_view)> visit);

}  // namespace shardine::detail
