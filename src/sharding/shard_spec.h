#pragma once

#include "base/range.h"

#include <shardine/shard.h>

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace shardine::detail {

/// Which rows of a tensor each rank owns. Each run of `shards` ranks holds one replica of it.
class ShardSpec {
 public:
  ShardSpec(c10::IntArrayRef shape, int shards)
      : shape_(shape.vec()),
        shards_(shape.empty() ? 1 : shards),
        row_size_(shape.empty() ? 1 : c10::multiply_integers(shape.slice(1))) {}

  [[nodiscard]] c10::IntArrayRef shape() const { return shape_; }
  [[nodiscard]] int64_t numel() const { return shape_.empty() ? 1 : shape_[0] * row_size_; }
  /// 1 for a scalar, which is not cut.
  [[nodiscard]] int shards() const { return shards_; }
  /// Whether each rank holds all of it.
  [[nodiscard]] bool is_replicated() const { return shards_ == 1; }
  /// The first of the ranks that hold a replica together with `rank`.
  [[nodiscard]] int first_beside(int rank) const { return rank - (rank % shards_); }

  [[nodiscard]] Range rows(int rank) const {
    if (shape_.empty()) {
      return {.begin = 0, .size = 1};
    }
    const int64_t each = (shape_[0] + shards_ - 1) / shards_;
    const int64_t begin = std::min(each * (rank % shards_), shape_[0]);
    return {.begin = begin, .size = std::min(each, shape_[0] - begin)};
  }

  /// Those rows of a whole, as a view.
  [[nodiscard]] at::Tensor rows_of(const at::Tensor& whole, int rank) const {
    return is_replicated() ? whole : whole.narrow(0, rows(rank).begin, rows(rank).size);
  }

  /// The bytes of those rows, in memory whose outermost dimension is dim 0.
  [[nodiscard]] Range bytes(int rank, size_t element_size) const {
    const Range range = rows(rank);
    const int64_t row_bytes = row_size_ * static_cast<int64_t>(element_size);
    return {.begin = range.begin * row_bytes, .size = range.size * row_bytes};
  }

  [[nodiscard]] std::vector<int64_t> local_shape(int rank) const {
    std::vector<int64_t> shape = shape_;
    if (!shape.empty()) {
      shape[0] = rows(rank).size;
    }
    return shape;
  }

 private:
  std::vector<int64_t> shape_;
  int shards_;
  int64_t row_size_;
};

inline ShardSpec spec_of(const Shard& shard) {
  return {shard.shape(), shard.group().size() / shard.replicas()};
}

}  // namespace shardine::detail
