#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace shardine::detail {

struct Range {
  int64_t begin = 0;
  int64_t size = 0;
};

/// Which rows of a tensor each rank owns.
class Cut {
 public:
  Cut(c10::IntArrayRef shape, int ranks)
      : shape_(shape.vec()),
        ranks_(ranks),
        row_size_(shape.empty() ? 1 : c10::multiply_integers(shape.slice(1))) {}

  [[nodiscard]] c10::IntArrayRef shape() const { return shape_; }
  [[nodiscard]] int64_t numel() const { return shape_.empty() ? 1 : shape_[0] * row_size_; }
  /// Whether each rank holds all of it: a scalar, or any tensor in a group of one.
  [[nodiscard]] bool is_replicated() const { return shape_.empty() || ranks_ == 1; }

  [[nodiscard]] Range rows(int rank) const {
    if (shape_.empty()) {
      return {.begin = 0, .size = 1};
    }
    const int64_t each = (shape_[0] + ranks_ - 1) / ranks_;
    const int64_t begin = std::min(each * rank, shape_[0]);
    return {.begin = begin, .size = std::min(each, shape_[0] - begin)};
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
  int ranks_;
  int64_t row_size_;
};

}  // namespace shardine::detail
