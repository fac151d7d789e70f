#pragma once

// Note [The grid]
// On an accelerator a step is one kernel. All tensors are laid end to end as a table of rows, each
// split into blocks of equal size, and each thread of a block takes its share four elements at a
// time.
//
// This header is all of that kernel but its launch. It names no device and needs no ATen, so a
// device's compiler builds it for a plugin, and the tests run the same code thread by thread.

#include <shardine/optim/rule.h>

#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace shardine::detail::grid {

inline constexpr int kThreads = 256;
inline constexpr int kWidth = 4;
/// Enough work to pay for a block's search for its row.
inline constexpr int64_t kBlockSize = int64_t{16} * kThreads * kWidth;

enum class Element : uint8_t { kFloat, kDouble, kBFloat16, kHalf };

/// Adjacent real numbers in the device's memory. `data` is null for a tensor that is not kept.
struct Array {
  void* data = nullptr;
  Element element = Element::kFloat;
};

/// One parameter. For a norm, only `grad` is set.
struct Row {
  int64_t size = 0;
  int64_t first_block = 0;
  Array param = {};
  Array grad = {};
  Array master = {};
  std::array<Array, optim::rules::kMostState> state = {};
  bool is_aligned = false;  ///< every array, for `kWidth` elements at once
  double unscale = 1;
  double clip = 1;
  const double* clip_on_device = nullptr;  ///< a further factor, if it is not null
  alignas(double) std::array<std::byte, 128> coefficients{};  ///< a `Rule<double>`
};

struct Table {
  const Row* rows;  ///< on the device, and none is empty
  int64_t row_count;
  int64_t blocks;
};

C10_HOST_DEVICE constexpr int64_t blocks_for(int64_t size) {
  return (size + kBlockSize - 1) / kBlockSize;
}

C10_HOST_DEVICE inline const Row& row_of(const Table& table, int64_t block) {
  int64_t low = 0;
  for (int64_t high = table.row_count; high - low > 1;) {
    const int64_t middle = low + ((high - low) / 2);
    (table.rows[middle].first_block <= block ? low : high) = middle;
  }
  return table.rows[low];
}

/// Calls `body(first, count)` for each of a thread's runs of up to `kWidth` elements. Neighbouring
/// threads take neighbouring runs, so that their loads join.
template <typename Body>
C10_HOST_DEVICE void for_each_run(const Row& row, int64_t block, int thread, const Body& body) {
  const int64_t begin = (block - row.first_block) * kBlockSize;
  const int64_t end = row.size - begin < kBlockSize ? row.size : begin + kBlockSize;
  for (int64_t at = begin + (int64_t{thread} * kWidth); at < end;
       at += int64_t{kThreads} * kWidth) {
    body(at, end - at < kWidth ? static_cast<int>(end - at) : kWidth);
  }
}

/// One element, with the arithmetic that rules use.
template <typename T>
struct Lane {
  // NOLINTNEXTLINE(*-explicit-constructor)
  C10_HOST_DEVICE constexpr Lane(double number = 0) : value(static_cast<T>(number)) {}
  C10_HOST_DEVICE static Lane of(T exact) {
    Lane lane;
    lane.value = exact;
    return lane;
  }

  C10_HOST_DEVICE friend Lane operator+(Lane a, Lane b) { return of(a.value + b.value); }
  C10_HOST_DEVICE friend Lane operator-(Lane a, Lane b) { return of(a.value - b.value); }
  C10_HOST_DEVICE friend Lane operator*(Lane a, Lane b) { return of(a.value * b.value); }
  C10_HOST_DEVICE friend Lane operator/(Lane a, Lane b) { return of(a.value / b.value); }
  C10_HOST_DEVICE friend Lane sqrt(Lane a) { return of(std::sqrt(a.value)); }
  C10_HOST_DEVICE friend Lane abs(Lane a) { return of(std::fabs(a.value)); }
  // NaN wins, as in torch.
  C10_HOST_DEVICE friend Lane maximum(Lane a, Lane b) {
    return a.value > b.value || std::isnan(a.value) ? a : b;
  }
  C10_HOST_DEVICE friend Lane minimum(Lane a, Lane b) {
    return a.value < b.value || std::isnan(a.value) ? a : b;
  }
  C10_HOST_DEVICE friend Lane by_sign(Lane a, Lane negative, Lane zero, Lane positive) {
    if (a.value > 0) {
      return positive;
    }
    return a.value < 0 ? negative : zero;
  }

  T value;
};

template <typename E>
struct alignas(sizeof(E) * kWidth < 16 ? sizeof(E) * kWidth : 16) Pack {
  std::array<E, kWidth> values;
};

/// Calls `action` with a value of the type that an array holds. `T` is the type that a step
/// computes in; doubles never mix with the others.
template <typename T, typename Action>
C10_HOST_DEVICE void with_element(Element element, const Action& action) {
  if constexpr (std::is_same_v<T, double>) {
    action(double{});
  } else if (element == Element::kFloat) {
    action(float{});
  } else if (element == Element::kBFloat16) {
    action(c10::BFloat16{});
  } else {
    action(c10::Half{});
  }
}

/// Elements past `count` are zeros.
template <typename T>
C10_HOST_DEVICE Pack<T> load(const Array& array, int64_t at, int count, bool is_aligned) {
  Pack<T> result{};
  with_element<T>(array.element, [&](auto type) {
    using E = decltype(type);
    const E* from = static_cast<const E*>(array.data) + at;
    if (is_aligned && count == kWidth) {
      const Pack<E> pack = *reinterpret_cast<const Pack<E>*>(from);
      for (int i = 0; i < kWidth; ++i) {
        result.values[i] = static_cast<T>(pack.values[i]);
      }
      return;
    }
    for (int i = 0; i < kWidth; ++i) {
      result.values[i] = i < count ? static_cast<T>(from[i]) : T{0};
    }
  });
  return result;
}

template <typename T>
C10_HOST_DEVICE void store(const Array& array, int64_t at, int count, bool is_aligned,
                           const Pack<T>& given) {
  with_element<T>(array.element, [&](auto type) {
    using E = decltype(type);
    E* to = static_cast<E*>(array.data) + at;
    Pack<E> pack{};
    for (int i = 0; i < kWidth; ++i) {
      pack.values[i] = static_cast<E>(given.values[i]);
    }
    if (is_aligned && count == kWidth) {
      *reinterpret_cast<Pack<E>*>(to) = pack;
      return;
    }
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) {
        to[i] = pack.values[i];
      }
    }
  });
}

/// The masters; but where a weight is no longer what its master rounds to, somebody else has
/// written it.
template <typename T>
C10_HOST_DEVICE Pack<T> follow_masters(Element element, const Pack<T>& weights, Pack<T> masters) {
  with_element<T>(element, [&](auto type) {
    for (int i = 0; i < kWidth; ++i) {
      if (static_cast<T>(static_cast<decltype(type)>(masters.values[i])) != weights.values[i]) {
        masters.values[i] = weights.values[i];
      }
    }
  });
  return masters;
}

/// One thread's part of a step. `Rule` is a `Rule<double>`.
template <typename Rule, typename T>
C10_HOST_DEVICE void update_share(const Table& table, int64_t block, int thread) {
  constexpr size_t kStates = optim::rules::kStateCount<Rule>;
  using V = Lane<T>;
  const Row& row = row_of(table, block);
  // Copies, so that the compiler knows that the stores below leave them alone.
  const Rule rule = *reinterpret_cast<const Rule*>(row.coefficients.data());
  const Array param = row.param;
  const Array grad = row.grad;
  const Array master = row.master;
  const auto state = row.state;
  const bool aligned = row.is_aligned;
  const V unscale = row.unscale;
  const V clip = row.clip_on_device != nullptr ? row.clip * *row.clip_on_device : row.clip;

  for_each_run(row, block, thread, [&](int64_t at, int count) {
    Pack<T> weights = load<T>(param, at, count, aligned);
    const Pack<T> gradients = load<T>(grad, at, count, aligned);
    std::array<Pack<T>, optim::rules::kMostState> kept{};
    for (size_t s = 0; s != kStates; ++s) {
      kept[s] = state[s].data != nullptr ? load<T>(state[s], at, count, aligned) : Pack<T>{};
    }
    if (master.data != nullptr) {
      weights = follow_masters(param.element, weights, load<T>(master, at, count, aligned));
    }
    for (int i = 0; i < kWidth; ++i) {
      V weight = V::of(weights.values[i]);
      optim::rules::State<V> own;
      for (size_t s = 0; s != kStates; ++s) {
        own[s] = V::of(kept[s].values[i]);
      }
      rule.update(weight, V::of(gradients.values[i]) * unscale * clip, own);
      weights.values[i] = weight.value;
      for (size_t s = 0; s != kStates; ++s) {
        kept[s].values[i] = own[s].value;
      }
    }
    store(param, at, count, aligned, weights);
    if (master.data != nullptr) {
      store(master, at, count, aligned, weights);
    }
    for (size_t s = 0; s != kStates; ++s) {
      if (state[s].data != nullptr) {
        store(state[s], at, count, aligned, kept[s]);
      }
    }
  });
}

/// One thread's part of the sum of the squares of all gradients.
C10_HOST_DEVICE inline double squares_of_share(const Table& table, int64_t block, int thread) {
  const Row& row = row_of(table, block);
  const Array grad = row.grad;
  const bool aligned = row.is_aligned;
  double sum = 0;
  const auto add = [&](const auto& pack) {
    for (int i = 0; i < kWidth; ++i) {
      sum += static_cast<double>(pack.values[i]) * static_cast<double>(pack.values[i]);
    }
  };
  for_each_run(row, block, thread, [&](int64_t at, int count) {
    if (grad.element == Element::kDouble) {
      add(load<double>(grad, at, count, aligned));
    } else {
      add(load<float>(grad, at, count, aligned));
    }
  });
  return sum;
}

}  // namespace shardine::detail::grid
