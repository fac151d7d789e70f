#include "comm/sum.h"

#include "device/threads.h"

#include <ATen/OpMathType.h>

#include <algorithm>
#include <array>
#include <bit>

namespace shardine::detail {
namespace {

// Partial sums of one block stay in the L1 cache.
constexpr int64_t kSumBlock = 1024;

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
        T* target = reinterpret_cast<T*>(sum_.target) + at;
        const int64_t count = std::min(kSumBlock, end - at);
        if (sum_.accumulate) {
          add_subtree(target, sum_.terms, at, count);
        } else {
          write_subtree(target, sum_.terms, at, count);
        }
      }
    });
  }

 private:
  using Wide = at::opmath_type<T>;
  using Terms = std::span<const std::byte* const>;

  static const T* block_of(const std::byte* term, int64_t at) {
    static const std::array<T, kSumBlock> zeros{};
    return term != nullptr ? reinterpret_cast<const T*>(term) + at : zeros.data();
  }

  void write_subtree(T* target, Terms terms, int64_t at, int64_t count) const {
    const auto scaled = [scale = scale_](T value) { return T(Wide(value) * scale); };
    const T* first = block_of(terms[0], at);
    if (terms.size() == 1) {
      std::transform(first, first + count, target, scaled);
    } else if (terms.size() == 2) {
      std::transform(first, first + count, block_of(terms[1], at), target,
                     [&](T a, T b) { return T(scaled(a) + scaled(b)); });
    } else {
      const size_t split = std::bit_floor(terms.size() - 1);
      write_subtree(target, terms.first(split), at, count);
      add_subtree(target, terms.subspan(split), at, count);
    }
  }

  void add_subtree(T* target, Terms terms, int64_t at, int64_t count) const {
    std::array<T, kSumBlock> part;  // NOLINT(*-member-init)
    write_subtree(part.data(), terms, at, count);
    std::transform(target, target + count, part.data(), target, [](T a, T b) { return T(a + b); });
  }

  const Sum& sum_;
  Wide scale_;
};

using SumKernel = void (*)(const Sum&);

template <typename T>
void sum_as(const Sum& sum) {
  TreeSum<T>(sum).run();
}

SumKernel sum_kernel(c10::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case c10::kFloat:
      return sum_as<float>;
    case c10::kDouble:
      return sum_as<double>;
    case c10::kBFloat16:
      return sum_as<c10::BFloat16>;
    case c10::kHalf:
      return sum_as<c10::Half>;
    case c10::kInt:
      return sum_as<int32_t>;
    case c10::kLong:
      return sum_as<int64_t>;
    default:
      return nullptr;
  }
}

}  // namespace

bool can_sum(c10::ScalarType dtype) { return sum_kernel(dtype) != nullptr; }

void sum_in_tree(const Sum& sum) {
  TORCH_INTERNAL_ASSERT(can_sum(sum.dtype));
  sum_kernel(sum.dtype)(sum);
}

}  // namespace shardine::detail
