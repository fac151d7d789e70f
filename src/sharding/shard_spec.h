#pragma once

#include "base/range.h"
#include "sharding/rank_mesh.h"

#include <ATen/core/Tensor.h>
#include <c10/util/DimVector.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdint>

namespace shardine::detail {

/// The `index`-th of `chunks` parts of `size` items, as `torch.chunk` splits them. It may be empty.
inline Range chunk_of(int64_t size, int chunks, int index) {
  const int64_t each = (size + chunks - 1) / chunks;
  const int64_t begin = std::min(each * index, size);
  return {.begin = begin, .size = std::min(each, size - begin)};
}

/// A rectangular part of a tensor.
struct Box {
  c10::DimVector offsets;
  c10::DimVector sizes;
};

/// Which box of a tensor each rank holds, and among which groups. A scalar is never sharded.
///
/// Where a method takes a rank, that is any rank of the group. Its overload without one answers for
/// this rank.
class ShardSpec {
 public:
  /// The sharded dimension.
  static constexpr int64_t kDim = 0;

  ShardSpec(c10::IntArrayRef shape, const RankMesh& mesh)
      : shape_(shape),
        mesh_(shape.empty() ? mesh.with_shards(1) : mesh),
        row_size_(shape.empty() ? 1 : c10::multiply_integers(shape.slice(1))) {}

  /// The same tensor over smaller shard groups, as `reshard_after_forward=<int>` keeps it.
  [[nodiscard]] ShardSpec resharded(int shards) const {
    return {shape_, mesh_.with_shards(shards)};
  }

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

  [[nodiscard]] Box box(int rank) const {
    Box box{.offsets = c10::DimVector(shape_.size(), 0), .sizes = shape_};
    if (!shape_.empty()) {
      box.offsets[kDim] = rows(rank).begin;
      box.sizes[kDim] = rows(rank).size;
    }
    return box;
  }
  [[nodiscard]] Box box() const { return box(mesh_.rank()); }

  /// The box along the sharded dimension. A scalar counts as one row.
  [[nodiscard]] Range rows(int rank) const {
    return chunk_of(row_count(), mesh_.shards(), mesh_.shard_index(rank));
  }
  [[nodiscard]] Range rows() const { return rows(mesh_.rank()); }

  /// The bytes of the box, in a dense full tensor whose outermost dimension is the sharded one.
  [[nodiscard]] Range bytes(int rank, size_t element_size) const {
    const Range range = rows(rank);
    const int64_t row_bytes = row_size_ * static_cast<int64_t>(element_size);
    return {.begin = range.begin * row_bytes, .size = range.size * row_bytes};
  }
  [[nodiscard]] Range bytes(size_t element_size) const { return bytes(mesh_.rank(), element_size); }

  /// The bytes of the largest shard. Collectives pad the others to this, so that shard i starts at
  /// i times as much, as it does in the full tensor.
  [[nodiscard]] int64_t padded_bytes(size_t element_size) const {
    return bytes(mesh_.ranks()[0], element_size).size;
  }

  /// The box of a full tensor, as a view.
  [[nodiscard]] at::Tensor shard_of(const at::Tensor& full, int rank) const {
    return is_replicated() ? full : full.narrow(kDim, rows(rank).begin, rows(rank).size);
  }
  [[nodiscard]] at::Tensor shard_of(const at::Tensor& full) const {
    return shard_of(full, mesh_.rank());
  }

 private:
  [[nodiscard]] int64_t row_count() const { return shape_.empty() ? 1 : shape_[kDim]; }

  c10::DimVector shape_;
  RankMesh mesh_;
  int64_t row_size_;
};

}  // namespace shardine::detail
