#pragma once

// The loops that are compiled once per instruction set. This header stays free of ATen, whose
// inline functions must not be compiled with instructions that the CPU may lack.

#include <shardine/optim/rule.h>

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace shardine::detail {

/// Adjacent elements of one parameter, in the type that the step computes in.
template <typename T>
struct Run {
  T* param;
  T* grad;                                         ///< only read, unless `stores_unscaled`
  std::array<T*, optim::rules::kMostState> state;  ///< null where the options keep none
  int64_t size;
  double unscale;
  double clip;  ///< negative to maximize
  bool stores_unscaled;
};

/// `rule` points to a `Rule<double>`.
struct RuleKernels {
  void (*on_floats)(const void* rule, const Run<float>& run);
  void (*on_doubles)(const void* rule, const Run<double>& run);
};

struct HalfKernels {
  void (*widen)(const void* halves, float* floats, int64_t size);
  void (*narrow)(const float* floats, void* halves, int64_t size);
};

/// See Note [Small state]. The values start a block, and `first` is the index of the first.
struct CodeKernels {
  void (*decode)(const void* codes, const float* scales, float* values, int64_t size);
  void (*encode)(const float* values, void* codes, float* scales, int64_t size, uint32_t key,
                 uint32_t first);
};

struct Kernels {
  std::string_view instruction_set;
  std::span<const RuleKernels> rules;  ///< in the order of SHARDINE_RULES
  HalfKernels bfloat16;
  HalfKernels float16;
  CodeKernels means;
  CodeKernels squares;
  void (*round_to_bfloat16)(float* values, int64_t size, uint32_t key, uint32_t first);
  double (*squares_of_floats)(const float* values, int64_t size);
  double (*squares_of_doubles)(const double* values, int64_t size);
};

// NOLINTBEGIN(*-identifier-naming): named as ATen names its capabilities
const Kernels& kernels_DEFAULT();
const Kernels& kernels_AVX2();
const Kernels& kernels_AVX512();
// NOLINTEND(*-identifier-naming)

/// Those for the instruction set that torch itself uses, so `ATEN_CPU_CAPABILITY` applies.
const Kernels& best_kernels();

}  // namespace shardine::detail
