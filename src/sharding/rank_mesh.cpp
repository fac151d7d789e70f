#include "sharding/rank_mesh.h"

#include <numeric>
#include <utility>

namespace shardine::detail {
namespace {

std::vector<int> ascending_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

RankMesh::RankMesh(int rank, std::vector<int> ranks, int shards) : rank_(rank), shards_(shards) {
  std::vector<int> positions(ranks.size());
  for (int position = 0; position < std::ssize(ranks); ++position) {
    positions.at(ranks[position]) = position;
  }
  table_ =
      std::make_shared<Table>(Table{.ranks = std::move(ranks), .positions = std::move(positions)});
}

RankMesh::RankMesh(const Group& group, int shards)
    : RankMesh(group.rank(), ascending_ranks(group.size()), shards) {}

RankMesh RankMesh::with_shards(int shards) const {
  RankMesh mesh = *this;
  mesh.shards_ = shards;
  return mesh;
}

Subgroup RankMesh::shard_group(int rank) const {
  return {{table_, &table_->ranks},
          {.first = replica_index(rank) * shards_, .stride = 1, .size = shards_},
          shard_index(rank)};
}

Subgroup RankMesh::replica_group(int rank) const {
  return {{table_, &table_->ranks},
          {.first = shard_index(rank), .stride = shards_, .size = replicas()},
          replica_index(rank)};
}

}  // namespace shardine::detail
