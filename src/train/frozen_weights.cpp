#include "train/frozen_weights.h"

#include "comm/exchanges.h"
#include "device/memory.h"
#include "frontend/saving/state_access.h"
#include "sharding/shard_spec.h"

#include <numeric>

namespace shardine::detail {
namespace {

/// Adds up the elements' bits as integers, which is exact in any order. Along each dimension, they
/// count by their index in the full tensor, so that swapped rows or columns show.
uint64_t digest_of_part(const Shard& shard) {
  const at::Tensor& local = shard.local();
  if (local.numel() == 0) {
    return 0;
  }
  const std::array kIntegers{at::kChar, at::kShort, at::kInt, at::kLong};
  const size_t width =
      std::min<size_t>(std::bit_width<size_t>(local.element_size()), kIntegers.size());
  const at::Tensor bits = elements_of(local.contiguous(), kIntegers.at(width - 1));
  const Box box = shard.spec().box();
  uint64_t digest = local.dim() == 0 ? bits.sum().item<int64_t>() : 0;
  for (int64_t dim = 0, outer = 1; dim < local.dim(); outer *= local.size(dim++)) {
    const at::Tensor sums =
        bits.view({outer, local.size(dim), -1}).sum(at::IntArrayRef{0, 2}).cpu();
    for (int64_t index = 0; index < sums.numel(); ++index) {
      digest += (hash_of(serialize(std::pair(dim, box.offsets[dim] + index))) | 1) *
                sums.const_data_ptr<int64_t>()[index];
    }
  }
  return digest;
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
      own += (hash_of(name) | 1) * digest_of_part(shard);
    }
  }
  const std::vector<uint64_t> all =
      model_.group().communicator().agree({"fit", "the digest of the frozen weights"}, own);
  return c10::str(std::hex, std::accumulate(all.begin(), all.end(), uint64_t{0}));
}

}  // namespace shardine::detail
