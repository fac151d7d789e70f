#pragma once

// Note [Who writes what]
// Each rank writes its own rows. Where several hold the same rows, they split them. A tensor that
// is not sharded, such as a buffer, and any value, is written by rank 0, and by another rank only
// if its own differs. So a run resumes on the same bits, and nothing is stored twice.

#include "base/range.h"
#include "checkpoint/item.h"
#include "checkpoint/manifest.h"
#include "checkpoint/stages.h"

namespace shardine::detail {

/// What one rank adds to a checkpoint.
struct Portion {
  struct Part {
    std::string key;
    TensorType type;  ///< of the full tensor
    Range rows;
    at::Tensor tensor;  ///< those rows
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
