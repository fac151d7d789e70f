#include "checkpoint/rank_values.h"

namespace shardine::detail {

const Json& value_for_rank(const Item& /*item*/, const StoredItem& stored, const Manifest& manifest,
                           const Group& group) {
  const auto own = stored.rank_values.find(group.rank());
  const bool is_same_job = manifest.world_size == group.size();
  return own != stored.rank_values.end() && (is_same_job || stored.kind == kinds::kRandom)
             ? own->second
             : stored.value;
}

}  // namespace shardine::detail
