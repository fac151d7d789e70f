#include "comm/sum.h"

#include "device/memory.h"
#include "device/threads.h"

#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>
#include <bit>

namespace shardine::detail {
namespace {

// Partial sums of one block stay in the L1 cache.
constexpr int64_t kSumBlock = 1024;

/// Calls `action` with a value of the dtype's real type. Returns false if sums do not know it.
bool with_real_type(c10::ScalarType dtype, const auto& action) {
  const auto is = [&]<typename T>(T type) {
    const bool matches = c10::toRealValueType(dtype) == c10::CppTypeToScalarType<T>::value;
    if (matches) {
      action(type);
    }
    return matches;
  };
  return is(float{}) || is(double{}) || is(c10::BFloat16{}) || is(c10::Half{}) || is(int32_t{}) ||
         is(int64_t{});
}

template <typename T>
class TreeSum {
 public:
  explicit TreeSum(const Sum& sum) : sum_(sum), scale_(static_cast<Wide>(sum.scale)) {}

  void run() const {
    const int64_t size = sum_.bytes / static_cast<int64_t>(sizeof(T));
    const int threads = threads_for(size);
    run_on_threads(threads, [&](int thread) {
      const int64_t end = size * (thread + 1) / threads;
      for (int64_t at = size * thread / threads; at < end; at += kSumBlock) {
        const int64_t count = std::min(kSumBlock, end - at);
        if (sum_.target_dtype != sum_.dtype) {
          convert_block(at, count);
        } else if (T* target = reinterpret_cast<T*>(sum_.target) + at; sum_.accumulate) {
          add_subtree(target, sum_.inputs, at, count);
        } else {
          write_subtree(target, sum_.inputs, at, count);
        }
      }
    });
  }

 private:
  using Wide = at::opmath_type<T>;
  using Inputs = std::span<const std::byte* const>;

  static const T* block_of(const std::byte* input, int64_t at) {
    static const std::array<T, kSumBlock> zeros{};
    return input != nullptr ? reinterpret_cast<const T*>(input) + at : zeros.data();
  }

  void write_subtree(T* target, Inputs inputs, int64_t at, int64_t count) const {
    const auto scaled = [scale = scale_](T value) { return T(Wide(value) * scale); };
    const T* first = block_of(inputs[0], at);
    if (inputs.size() == 1) {
      std::transform(first, first + count, target, scaled);
    } else if (inputs.size() == 2) {
      std::transform(first, first + count, block_of(inputs[1], at), target,
                     [&](T a, T b) { return T(scaled(a) + scaled(b)); });
    } else {
      const size_t split = std::bit_floor(inputs.size() - 1);
      write_subtree(target, inputs.first(split), at, count);
      add_subtree(target, inputs.subspan(split), at, count);
    }
  }

  void add_subtree(T* target, Inputs inputs, int64_t at, int64_t count) const {
    std::array<T, kSumBlock> part;  // NOLINT(*-member-init)
    write_subtree(part.data(), inputs, at, count);
    std::transform(target, target + count, part.data(), target, [](T a, T b) { return T(a + b); });
  }

  void convert_block(int64_t at, int64_t count) const {
    std::array<T, kSumBlock> part;  // NOLINT(*-member-init)
    write_subtree(part.data(), sum_.inputs, at, count);
    with_real_type(sum_.target_dtype, [&]<typename U>(U /*type*/) {
      U* target = reinterpret_cast<U*>(sum_.target) + at;
      const auto converted = [](T value) { return static_cast<U>(static_cast<Wide>(value)); };
      if (sum_.accumulate) {
        std::transform(target, target + count, part.data(), target,
                       [&](U a, T b) { return U(a + converted(b)); });
      } else {
        std::transform(part.data(), part.data() + count, target, converted);
      }
    });
  }

  const Sum& sum_;
  Wide scale_;
};

}  // namespace

bool can_sum(c10::ScalarType dtype) {
  return with_real_type(dtype, [](auto /*type*/) {});
}

void sum_in_tree(const Sum& sum) {
  TORCH_INTERNAL_ASSERT(can_sum(sum.dtype) && can_sum(sum.target_dtype));
  with_real_type(sum.dtype, [&]<typename T>(T /*type*/) { TreeSum<T>(sum).run(); });
}

void sum_in_tree(at::TensorList inputs, c10::ScalarType dtype, double scale,
                 const SumTarget& target) {
  std::vector<const std::byte*> addresses;
  for (const at::Tensor& input : inputs) {
    addresses.push_back(input.defined() ? static_cast<const std::byte*>(input.const_data_ptr())
                                        : nullptr);
  }
  sum_in_tree({.target = static_cast<std::byte*>(target.rows.mutable_data_ptr()),
               .inputs = addresses,
               .bytes = target.rows.numel() * static_cast<int64_t>(c10::elementSize(dtype)),
               .dtype = dtype,
               .target_dtype = target.rows.scalar_type(),
               .scale = scale,
               .accumulate = target.accumulate});
}

// Level by level, which is the same tree.
void sum_rows_in_tree(const at::Tensor& rows, double scale, const at::Tensor& sum) {
  if (scale != 1) {
    rows.mul_(scale);
  }
  const int64_t count = rows.size(0);
  for (int64_t step = 1; step < count; step *= 2) {
    rows.slice(0, 0, count - step, 2 * step).add_(rows.slice(0, step, count, 2 * step));
  }
  sum.copy_(rows[0]);
}

}  // namespace shardine::detail
