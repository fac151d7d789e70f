#pragma once

#include "base/range.h"
#include "sharding/box.h"
#include "sharding/rank_mesh.h"

#include <ATen/core/Tensor.h>
#include <c10/util/DimVector.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace shardine::detail {

/// The `index`-th of `chunks` parts of `size` items, as `torch.chunk` splits them. It may be empty.
inline Range chunk_of(int64_t size, int chunks, int index) {
  const int64_t each = (size + chunks - 1) / chunks;
  const int64_t begin = std::min(each * index, size);
  return {.begin = begin, .size = std::min(each, size - begin)};
}

/// One dimension of a tensor in so many parts, as `torch.chunk` splits it.
struct DimSplit {
  int64_t dim;
  int parts;

  bool operator==(const DimSplit&) const = default;
};

/// Which box of a tensor each rank holds, and among which groups. A scalar is never sharded.
///
/// Where a method takes a rank, that is any rank of the group. Its overload without one answers for
/// this rank.
class ShardSpec {
 public:
  /// Sharded on one dimension, as all that the engine holds is.
  ShardSpec(c10::IntArrayRef shape, const RankMesh& mesh, int64_t dim = 0);
  /// Each split divides the parts of those before it, as tensor parallelism and then sharding do.
  /// The ranks of a shard group count through the parts of the last one first.
  ShardSpec(c10::IntArrayRef shape, const RankMesh& mesh, c10::ArrayRef<DimSplit> splits);

  // The full tensor.
  [[nodiscard]] c10::IntArrayRef shape() const { return shape_; }
  [[nodiscard]] int64_t numel() const { return row_count() * row_size_; }

  // The ranks.
  [[nodiscard]] const RankMesh& mesh() const { return mesh_; }
  [[nodiscard]] Subgroup shard_group(int rank) const { return mesh_.shard_group(rank); }
  [[nodiscard]] Subgroup shard_group() const { return shard_group(mesh_.rank()); }
  [[nodiscard]] Subgroup replica_group(int rank) const { return mesh_.replica_group(rank); }
  [[nodiscard]] Subgroup replica_group() const { return replica_group(mesh_.rank()); }
  /// Whether each rank holds the full tensor.
  [[nodiscard]] bool is_replicated() const { return mesh_.shards() == 1; }
  /// "dim 1 in 2 parts, dim 0 in 4 parts, 2 replicas"
  [[nodiscard]] std::string text() const;

  [[nodiscard]] c10::ArrayRef<DimSplit> splits() const { return splits_; }
  [[nodiscard]] Box box(int rank) const;
  [[nodiscard]] Box box() const { return box(mesh_.rank()); }
  /// The box of a full tensor, as a view.
  [[nodiscard]] at::Tensor shard_of(const at::Tensor& full, int rank) const {
    return is_replicated() ? full : box(rank).of(full);
  }
  [[nodiscard]] at::Tensor shard_of(const at::Tensor& full) const {
    return shard_of(full, mesh_.rank());
  }
  /// Whether the shards, one after the other, are a row-major full tensor.
  [[nodiscard]] bool is_by_rows() const {
    return is_replicated() || (splits_.size() == 1 && dim() == 0);
  }

  // The rest is for one split. Its *packed* form is the shards one after the other, which is how
  // the engine stores and moves a full tensor.

  /// The sharded dimension.
  [[nodiscard]] int64_t dim() const { return splits_.back().dim; }
  /// The same tensor over smaller shard groups, as `reshard_after_forward=<int>` keeps it.
  [[nodiscard]] ShardSpec resharded(int shards) const {
    return {shape_, mesh_.with_shards(shards), dim()};
  }

  /// The box along the sharded dimension. A scalar counts as one row.
  [[nodiscard]] Range rows(int rank) const {
    return chunk_of(row_count(), mesh_.shards(), mesh_.shard_index(rank));
  }
  [[nodiscard]] Range rows() const { return rows(mesh_.rank()); }

  /// The bytes of the box in the packed form.
  [[nodiscard]] Range bytes(int rank, size_t element_size) const {
    const Range range = rows(rank);
    const int64_t row_bytes = row_size_ * static_cast<int64_t>(element_size);
    return {.begin = range.begin * row_bytes, .size = range.size * row_bytes};
  }
  [[nodiscard]] Range bytes(size_t element_size) const { return bytes(mesh_.rank(), element_size); }

  /// The bytes of the largest shard. Collectives pad the others to this, so that shard i starts at
  /// i times as much, as it does in the packed form.
  [[nodiscard]] int64_t padded_bytes(size_t element_size) const {
    return bytes(mesh_.ranks()[0], element_size).size;
  }

  /// Views with the same elements of a flat tensor in packed form, and of a full tensor.
  struct Twins {
    at::Tensor packed;
    at::Tensor full;
  };
  /// They cover both tensors.
  [[nodiscard]] std::vector<Twins> twins_in(const at::Tensor& packed, const at::Tensor& full) const;

 private:
  [[nodiscard]] int64_t row_count() const { return shape_.empty() ? 1 : shape_[dim()]; }

  c10::DimVector shape_;
  RankMesh mesh_;
  c10::SmallVector<DimSplit, 2> splits_;
  int64_t row_size_ = 1;
};

}  // namespace shardine::detail
