// Compiled once per instruction set, which CPU_CAPABILITY names. On Arm the default is NEON.

#include "optim/cpu/kernels.h"

#include "optim/codec.h"

#include <shardine/optim/rules.h>

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/macros/Macros.h>

namespace shardine::detail {
namespace {

namespace rules = optim::rules;

/// A SIMD vector with the arithmetic that rules use.
template <typename T>
struct Lanes {
  using Vector = at::vec::Vectorized<T>;

  Lanes(double number = 0) : values(static_cast<T>(number)) {}  // NOLINT(*-explicit-constructor)
  explicit Lanes(Vector vector) : values(vector) {}

  friend Lanes operator+(Lanes a, Lanes b) { return Lanes(a.values + b.values); }
  friend Lanes operator-(Lanes a, Lanes b) { return Lanes(a.values - b.values); }
  friend Lanes operator*(Lanes a, Lanes b) { return Lanes(a.values * b.values); }
  friend Lanes operator/(Lanes a, Lanes b) { return Lanes(a.values / b.values); }
  friend Lanes sqrt(Lanes a) { return Lanes(a.values.sqrt()); }
  friend Lanes abs(Lanes a) { return Lanes(a.values.abs()); }
  friend Lanes maximum(Lanes a, Lanes b) { return Lanes(at::vec::maximum(a.values, b.values)); }
  friend Lanes minimum(Lanes a, Lanes b) { return Lanes(at::vec::minimum(a.values, b.values)); }
  friend Lanes by_sign(Lanes a, Lanes negative, Lanes zero, Lanes positive) {
    const Vector below = Vector::blendv(zero.values, negative.values, a.values < Vector(T{0}));
    return Lanes(Vector::blendv(below, positive.values, a.values > Vector(T{0})));
  }

  Vector values;
};

/// The CPU's own prefetcher stops at the end of each page.
void prefetch_ahead(const void* address) {
  constexpr uintptr_t kDistance = 1024;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + kDistance;  // maybe past the end
  __builtin_prefetch(reinterpret_cast<const void*>(ahead));                  // NOLINT(*-int-to-ptr)
}

/// Calls `body(offset, count)` for each vector. The tail goes through the same arithmetic, so an
/// element's result does not depend on where its shard begins.
template <int64_t kWidth>
void for_each_vector(int64_t size, const auto& body) {
  int64_t at = 0;
  for (; at + kWidth <= size; at += kWidth) {
    body(at, std::integral_constant<int64_t, kWidth>());
  }
  if (at < size) {
    body(at, size - at);
  }
}

template <typename Rule, typename T>
[[gnu::flatten]] void run_rule(const void* coefficients, const Run<T>& given) {
  using V = Lanes<T>;
  using Vector = typename V::Vector;
  // Copies, so that the compiler knows that the stores below leave them alone.
  const Rule rule = *static_cast<const Rule*>(coefficients);
  const Run<T> run = given;
  const auto for_each_state = [&](const auto& action) {
#pragma GCC unroll 3
    for (size_t i = 0; i < rules::kMostState; ++i) {
      if (Rule::kTraits.state[i] != nullptr && run.state[i] != nullptr) {
        action(i);
      }
    }
  };
  for_each_vector<Vector::size()>(run.size, [&](int64_t at, auto count) {
    prefetch_ahead(run.param + at);
    prefetch_ahead(run.grad + at);
    for_each_state([&](size_t i) { prefetch_ahead(run.state[i] + at); });
    V param(Vector::loadu(run.param + at, count));
    rules::State<V> state;
    for_each_state([&](size_t i) { state[i] = V(Vector::loadu(run.state[i] + at, count)); });
    const V grad = V(Vector::loadu(run.grad + at, count)) * run.unscale;
    if (run.stores_unscaled) {
      grad.values.store(run.grad + at, count);
    }
    rule.update(param, grad * run.clip, state);
    param.values.store(run.param + at, count);
    for_each_state([&](size_t i) { state[i].values.store(run.state[i] + at, count); });
  });
}

using Floats = at::vec::Vectorized<float>;

template <typename Half>
[[gnu::flatten]] void widen(const void* halves, float* floats, int64_t size) {
  using Halves = at::vec::Vectorized<Half>;
  for_each_vector<Halves::size()>(size, [&](int64_t at, int64_t count) {
    const auto [low, high] = at::vec::convert_to_float<Half>(
        Halves::loadu(static_cast<const Half*>(halves) + at, count));
    low.store(floats + at, std::min<int64_t>(count, Floats::size()));
    if (count > Floats::size()) {
      high.store(floats + at + Floats::size(), count - Floats::size());
    }
  });
}

template <typename Half>
[[gnu::flatten]] void narrow(const float* floats, void* halves, int64_t size) {
  for_each_vector<at::vec::Vectorized<Half>::size()>(size, [&](int64_t at, int64_t count) {
    const Floats low = Floats::loadu(floats + at, std::min<int64_t>(count, Floats::size()));
    const Floats high = count > Floats::size()
                            ? Floats::loadu(floats + at + Floats::size(), count - Floats::size())
                            : low;
    at::vec::convert_from_float<Half>(low, high).store(static_cast<Half*>(halves) + at, count);
  });
}

// The compiler makes vector code of these loops.

template <typename Codec>
[[gnu::flatten]] void decode(const void* codes, const float* __restrict scales,
                             float* __restrict values, int64_t size) {
  const auto* __restrict own = static_cast<const typename Codec::Code*>(codes);
  for (int64_t begin = 0; begin < size; begin += codec::kBlock) {
    const float scale = scales[begin / codec::kBlock];
    const int64_t end = std::min(begin + codec::kBlock, size);
    for (int64_t at = begin; at < end; ++at) {
      values[at] = Codec::decode(own[at], scale);
    }
  }
}

template <typename Codec>
[[gnu::flatten]] void encode(const float* __restrict values, void* codes, float* __restrict scales,
                             int64_t size, uint32_t key, uint32_t first) {
  auto* __restrict own = static_cast<typename Codec::Code*>(codes);
  for (int64_t begin = 0; begin < size; begin += codec::kBlock) {
    const int64_t end = std::min(begin + codec::kBlock, size);
    uint32_t largest = 0;
    for (int64_t at = begin; at < end; ++at) {
      largest = std::max(largest, codec::magnitude_bits(values[at]));
    }
    const float scale = Codec::scale_of(c10::bit_cast<float>(largest));
    scales[begin / codec::kBlock] = scale;
    uint32_t index = first + static_cast<uint32_t>(begin);
    for (int64_t at = begin; at < end; ++at) {
      own[at] = Codec::encode(values[at], scale, codec::fraction_of(codec::noise(key, index++)));
    }
  }
}

[[gnu::flatten]] void round_to_bfloat16(float* values, int64_t size, uint32_t key, uint32_t first) {
  for (int64_t at = 0; at < size; ++at) {
    values[at] = codec::round_to_bfloat16(values[at], codec::noise(key, first++));
  }
}

template <typename T>
[[gnu::flatten]] double sum_of_squares(const T* values, int64_t size) {
  // One core fills its share of the memory bandwidth only from several streams at once.
  constexpr int64_t kStreams = 4;
  constexpr int64_t kWidth = 8;
  const int64_t length = size / (kStreams * kWidth) * kWidth;
  std::array<std::array<double, kWidth>, kStreams> sums{};
  for (int64_t at = 0; at < length; at += kWidth) {
    for (int64_t stream = 0; stream < kStreams; ++stream) {
      prefetch_ahead(values + (stream * length) + at);
      for (int64_t lane = 0; lane < kWidth; ++lane) {
        const double value = values[(stream * length) + at + lane];
        sums[stream][lane] += value * value;
      }
    }
  }
  double total = 0;
  for (int64_t at = kStreams * length; at < size; ++at) {
    total += static_cast<double>(values[at]) * values[at];
  }
  for (const auto& stream : sums) {
    for (const double sum : stream) {
      total += sum;
    }
  }
  return total;
}

#define SHARDINE_KERNELS(Name) \
  RuleKernels{run_rule<rules::Name<double>, float>, run_rule<rules::Name<double>, double>},
constexpr std::array kRuleKernels{SHARDINE_RULES(SHARDINE_KERNELS)};

constexpr Kernels kKernels{.instruction_set = C10_STRINGIZE(CPU_CAPABILITY),
                           .rules = kRuleKernels,
                           .bfloat16 = {widen<c10::BFloat16>, narrow<c10::BFloat16>},
                           .float16 = {widen<c10::Half>, narrow<c10::Half>},
                           .means = {decode<codec::Means>, encode<codec::Means>},
                           .squares = {decode<codec::Squares>, encode<codec::Squares>},
                           .round_to_bfloat16 = round_to_bfloat16,
                           .squares_of_floats = sum_of_squares<float>,
                           .squares_of_doubles = sum_of_squares<double>};

}  // namespace

const Kernels& C10_CONCATENATE(kernels_, CPU_CAPABILITY)() { return kKernels; }

}  // namespace shardine::detail
