#pragma once

#include "comm/subgroup.h"

#include <shardine/group.h>

#include <memory>
#include <vector>

namespace shardine::detail {

/// All ranks of a group as a grid of (replicas, shards), and this rank among them. It is cheap to
/// copy.
///
/// A row is a shard group: its ranks hold one copy of a tensor between them, and all-gather and
/// reduce-scatter it. A column is a replica group: its ranks hold the same shard, and all-reduce
/// its gradient.
class RankMesh {
 public:
  /// `ranks` lists each rank of the group once, row by row. `shards` must divide their number.
  RankMesh(int rank, std::vector<int> ranks, int shards);
  /// With the ranks in ascending order.
  RankMesh(const Group& group, int shards);

  /// The same order of ranks, in rows of another length.
  [[nodiscard]] RankMesh with_shards(int shards) const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const std::vector<int>& ranks() const { return table_->ranks; }
  [[nodiscard]] int size() const { return static_cast<int>(ranks().size()); }
  [[nodiscard]] int shards() const { return shards_; }
  [[nodiscard]] int replicas() const { return size() / shards_; }

  /// The index of a rank in `ranks()`. Gradients are summed in this order.
  [[nodiscard]] int position_of(int rank) const { return table_->positions[rank]; }
  /// Its column: which shard it holds.
  [[nodiscard]] int shard_index(int rank) const { return position_of(rank) % shards_; }
  /// Its row: which replica it belongs to.
  [[nodiscard]] int replica_index(int rank) const { return position_of(rank) / shards_; }

  [[nodiscard]] Subgroup shard_group(int rank) const;
  [[nodiscard]] Subgroup replica_group(int rank) const;

  bool operator==(const RankMesh& other) const {
    return shards_ == other.shards_ && (table_ == other.table_ || ranks() == other.ranks());
  }

 private:
  struct Table {
    std::vector<int> ranks;
    std::vector<int> positions;  ///< by rank
  };

  int rank_;
  int shards_;
  std::shared_ptr<const Table> table_;
};

}  // namespace shardine::detail
