#pragma once

// Whether a load may go on, once it is known which names and types the model and the files have.

#include "checkpoint/format/tensor_type.h"

#include <ATen/core/Tensor.h>

#include <functional>

namespace shardine::detail {

struct ModelFit {
  std::vector<std::string> missing = {};
  std::vector<std::string> unexpected = {};
  /// The names that are cast from an 8-bit dtype to a wider floating-point one.
  std::vector<std::string> widened = {};
  bool fills_any = false;

  /// Throws a `Fault` if the load would fill nothing, or drop the scales of quantized weights; and
  /// with `strict`, for any unmatched name, except a missing one that `may_lack` allows.
  void check(bool strict, const std::function<bool(const std::string&)>& may_lack = {}) const;
};

/// Whether the cast is from an 8-bit dtype to another floating-point one.
bool is_widened(c10::ScalarType from, c10::ScalarType to);

/// Whether a tensor of a weights file can fill one of type `own`. As in `load_state_dict`, any
/// dtype is cast, and a scalar may have the shape [1]. An export's complex128 is pairs of doubles.
bool can_fill(const TensorType& saved, const TensorType& own);

/// A view of rows of such a tensor, with as many dimensions as `own` has.
at::Tensor with_dimensions_of(const at::Tensor& rows, const TensorType& own);
/// The same, in a dtype whose copy into `own` cannot fail.
at::Tensor rows_for(const at::Tensor& rows, const TensorType& own);

}  // namespace shardine::detail
