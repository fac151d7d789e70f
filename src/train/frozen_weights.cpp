#include "train/frozen_weights.h"

#include "comm/exchanges.h"
#include "device/memory.h"
#include "frontend/saving/state_access.h"
#include "sharding/shard_spec.h"

#include <numeric>

namespace shardine::detail {
namespace {

/// The sum of the elements' bits as integers, which is exact in any order.
uint64_t sum_of_bits(const at::Tensor& values) {
  const std::array kIntegers{at::kChar, at::kShort, at::kInt, at::kLong};
  const size_t width =
      std::min<size_t>(std::bit_width<size_t>(values.element_size()), kIntegers.size());
  return values.numel() == 0 ? 0
                             : elements_of(values, kIntegers.at(width - 1)).sum().item<int64_t>();
}

}  // namespace

FrozenWeights::FrozenWeights(const ShardedModel& model) : model_(model) {
  for (const auto& [name, weight] : StateAccess::weights_by_name(model)) {
    if (!weight.requires_grad()) {
      names_.insert(name);
    }
  }
}

Stateful FrozenWeights::rest_of_model() const {
  return StateAccess::leaving_out(
      model_, [names = names_](const std::string& name) { return names.contains(name); });
}

std::string FrozenWeights::digest() const {
  const PlainTensorScope plain;
  uint64_t own = 0;
  for (const auto& [name, shard] : model_.named_parameters()) {
    const RankMesh& mesh = shard.spec().mesh();
    if (names_.contains(name) && mesh.replica_index(mesh.rank()) == mesh.replica_index(0)) {
      own += (hash_of(name) | 1) * sum_of_bits(shard.local());
    }
  }
  const std::vector<uint64_t> all =
      model_.group().communicator().agree({"fit", "the digest of the frozen weights"}, own);
  return c10::str(std::hex, std::accumulate(all.begin(), all.end(), uint64_t{0}));
}

}  // namespace shardine::detail
