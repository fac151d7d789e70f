#pragma once

#include <shardine/optim/rule.h>

#include <ATen/core/Tensor.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace shardine::detail {

using optim::rules::kMostScalars;
using optim::rules::kMostState;

/// Front ends lend their tensors to a step. With many small ones, counting references would show.
using Borrowed = c10::MaybeOwned<at::Tensor>;

enum class Implementation : uint8_t { kFused, kForeach, kLoop };

/// Makes graphs that saved this tensor stale.
inline void note_write(const at::Tensor& tensor) {
  if (!tensor.is_inference()) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

inline bool is_optimizable(at::ScalarType dtype) {
  const at::ScalarType real = c10::toRealValueType(dtype);
  return real == at::kFloat || real == at::kDouble || real == at::kBFloat16 || real == at::kHalf;
}

/// The options of one parameter group.
struct Settings {
  /// As `flatten_options` lists them.
  std::vector<double> values;
  /// By the same index, those that were given as tensors. Empty unless the step is differentiable.
  std::vector<at::Tensor> tensors = {};
};

/// One parameter with its state, all as local tensors. What it does not have is undefined.
struct Entry {
  size_t group = 0;
  Borrowed param;
  Borrowed grad;
  std::array<Borrowed, kMostState> state;
  Borrowed master;
  /// On the host, and without dimensions.
  Borrowed step;
  std::array<Borrowed, kMostScalars> scalars;
  /// Set by a step that made or replaced any of these. The front end must keep them.
  bool has_new_tensors = false;
};

/// What an executor needs to update one parameter.
struct Update {
  const Entry* entry = nullptr;
  const Settings* settings = nullptr;
  optim::rules::Progress progress;  ///< before the rule has advanced its scalars
  double unscale = 1;
  double clip = 1;  ///< negative to maximize
  /// A `Rule<double>`.
  alignas(double) std::array<std::byte, 128> coefficients{};
};

}  // namespace shardine::detail
