#pragma once

#include "compat/tensor.h"
#include "optim/codec.h"

#include <shardine/group.h>
#include <shardine/optim/rule.h>

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace shardine::detail {

class ShardSpec;

using optim::rules::kMostScalars;
using optim::rules::kMostState;

/// Front ends lend their tensors to a step. With many small ones, counting references would show.
using Borrowed = c10::MaybeOwned<at::Tensor>;

enum class Implementation : uint8_t { kFused, kForeach, kLoop };

inline bool is_optimizable(at::ScalarType dtype) {
  const at::ScalarType real = c10::toRealValueType(dtype);
  return real == at::kFloat || real == at::kDouble || real == at::kBFloat16 || real == at::kHalf;
}

/// Whether the tensor's values are those stored in its memory, in a dtype that kernels know.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !is_wrapper(tensor) && !tensor.is_conj() &&
         !tensor.is_neg() && is_optimizable(tensor.scalar_type());
}

/// Whether two of these stretches of memory overlap. It sorts them.
inline bool any_overlap(std::vector<std::pair<const char*, const char*>>& spans) {
  std::ranges::sort(spans);
  return std::ranges::adjacent_find(
             spans, [](const auto& a, const auto& b) { return a.second > b.first; }) != spans.end();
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
  size_t position = 0;  ///< among all parameters of its optimizer
  /// How it is sharded, and over which ranks. Null for a full tensor, and unless `needs_spec`.
  const ShardSpec* spec = nullptr;
  const Group* ranks = nullptr;
  Borrowed param;
  Borrowed grad;
  std::array<Borrowed, kMostState> state;
  /// In the place of a state tensor. See Note [Small state].
  std::array<Borrowed, kMostState> codes;
  std::array<Borrowed, kMostState> scales;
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
  /// A further factor that the host does not know, as a double on an accelerator.
  const at::Tensor* clip_on_device = nullptr;
  codec::Coding coding = {};
  /// A `Rule<double>`.
  alignas(double) std::array<std::byte, 128> coefficients{};
};

}  // namespace shardine::detail
