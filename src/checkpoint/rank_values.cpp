#include "checkpoint/rank_values.h"

#include "checkpoint/format/values.h"
#include "checkpoint/generators.h"
#include "comm/offer.h"

#include <algorithm>

namespace shardine::detail {
namespace {

/// A generator stores all of its state, and another object the states of those that it holds.
bool generators_differed(const Item& item, const StoredItem& stored, const Manifest& manifest) {
  if (item.kind != kinds::kObject || stored.rank_values.empty()) {
    return false;
  }
  if (item.type == "Generator") {
    return true;
  }
  const Json first = generator_states_in(stored.value, manifest);
  return std::ranges::any_of(stored.rank_values, [&](const auto& own) {
    return generator_states_in(own.second, manifest) != first;
  });
}

const Json& own_value(const Item& item, const StoredItem& stored, const Manifest& manifest,
                      const Group& group) {
  // A launched rank needs no other to find its own values.
  const Group ranks = group.size() > 1 ? group : launched_world();
  if (manifest.world_size == ranks.size() || stored.kind == kinds::kRandom) {
    const auto own = stored.rank_values.find(ranks.rank());
    return own != stored.rank_values.end() ? own->second : stored.value;
  }
  if (generators_differed(item, stored, manifest)) {
    throw Fault("its random generator differed between the ", manifest.world_size,
                " ranks that saved it, and the world size is now ", ranks.size(),
                ". Leave it out of the state that you load, and seed it anew on each rank. With "
                "None in its place, a load gives you rank 0's state");
  }
  return stored.value;
}

}  // namespace

const Json& value_for_rank(const Item& item, const StoredItem& stored, const Manifest& manifest,
                           const Group& group) {
  const Json& value = own_value(item, stored, manifest, group);
  // A model also takes a state dict that was saved as an OrderedDict.
  return item.kind == kinds::kModel && stored.kind != kinds::kModel ? untagged(value) : value;
}

void check_own_copy(const std::string& key, const Shard& target, const Manifest& manifest,
                    const Group& group) {
  const std::string first = without_rank(key);
  const auto* other = manifest.later_copy_of(first);
  if (other == nullptr) {
    return;
  }
  if (!other->second.was_sharded() && (!is_distributed(target) || target.group() == group)) {
    return;  // as a buffer is
  }
  const std::string owners = first + suffix_of_rank(owner_of(target, group));
  if (manifest.world_size != group.size() ||
      key != (manifest.tensors.contains(owners) ? owners : first)) {
    throw Fault("the ranks that saved ", in_quotes(first), " had copies of it that differ, as ",
                in_quotes(other->first), " shows. Load it on the mesh that saved it. To open it ",
                "under another, give the weights of pipeline stages the names of the whole model, ",
                "and start tensor-parallel ranks from the same weights");
  }
}

}  // namespace shardine::detail
