#pragma once

#include "base/range.h"

#include <ATen/core/Tensor.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <vector>

namespace shardine::detail {

/// A rectangular part of a tensor.
struct Box {
  std::vector<int64_t> offsets;
  std::vector<int64_t> sizes;

  static Box all_of(c10::IntArrayRef shape) {
    return {.offsets = std::vector<int64_t>(shape.size()), .sizes = shape.vec()};
  }

  [[nodiscard]] int64_t numel() const { return c10::multiply_integers(sizes); }
  /// Along dim 0. A scalar has one row.
  [[nodiscard]] Range rows() const {
    return sizes.empty() ? Range{.size = 1} : Range{.begin = offsets[0], .size = sizes[0]};
  }
  /// The same box on the other dimensions.
  [[nodiscard]] Box with_rows(Range rows) const {
    Box box = *this;
    if (!sizes.empty()) {
      box.offsets[0] = rows.begin;
      box.sizes[0] = rows.size;
    }
    return box;
  }
  /// What both have. It may be empty.
  [[nodiscard]] Box overlap(const Box& other) const {
    Box both = *this;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const int64_t end =
          std::min(offsets[dim] + sizes[dim], other.offsets[dim] + other.sizes[dim]);
      both.offsets[dim] = std::max(offsets[dim], other.offsets[dim]);
      both.sizes[dim] = std::max<int64_t>(end - both.offsets[dim], 0);
    }
    return both;
  }
  /// Counted from the start of `outer`.
  [[nodiscard]] Box within(const Box& outer) const {
    Box box = *this;
    std::ranges::transform(offsets, outer.offsets, box.offsets.begin(), std::minus());
    return box;
  }
  /// A view.
  [[nodiscard]] at::Tensor of(at::Tensor tensor) const {
    for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
      if (dim == 0 || sizes[dim] != tensor.size(dim)) {
        tensor = tensor.narrow(dim, offsets[dim], sizes[dim]);
      }
    }
    return tensor;
  }

  static auto fields(auto& self) { return std::tie(self.offsets, self.sizes); }
  auto operator<=>(const Box&) const = default;
};

}  // namespace shardine::detail
