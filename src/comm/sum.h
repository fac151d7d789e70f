#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardine::detail {

/// One sum over ranks, of host memory.
struct Sum {
  std::byte* target;
  std::span<const std::byte* const> inputs;  ///< by rank; null stands for zeros
  int64_t bytes;                             ///< of each input
  c10::ScalarType dtype;
  c10::ScalarType target_dtype;  ///< the sum is rounded to `dtype` first
  double scale;
  bool accumulate;  ///< add to what `target` holds
};

/// Whether `sum_in_tree` knows the dtype.
bool can_sum(c10::ScalarType dtype);

/// Scales each input, then adds them as a fixed tree, ((0+1)+(2+3)), split at the largest power of
/// two below their number. Each operation rounds to the dtype, as DDP's do, so the bits depend
/// neither on the transport nor on how the memory is split into pieces. The target may be one of
/// the first two inputs.
void sum_in_tree(const Sum& sum);

struct SumTarget {
  at::Tensor rows;  ///< dense
  bool accumulate = false;
};

/// For dense inputs of any dtype, whose bytes are elements of `dtype`.
void sum_in_tree(at::TensorList inputs, c10::ScalarType dtype, double scale,
                 const SumTarget& target);

/// The same bits on any device, in log N kernels, for the rows of a matrix that it may overwrite.
void sum_rows_in_tree(const at::Tensor& rows, double scale, const at::Tensor& sum);

}  // namespace shardine::detail
