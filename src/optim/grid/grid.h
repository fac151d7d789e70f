#pragma once

// What one thread of a kernel does. See Note [The grid].

#include "optim/grid/lane.h"
#include "optim/grid/operands.h"

namespace shardine::detail::grid {

/// Applies the rule to each element of a vector.
template <typename Rule, typename Values, typename V>
C10_HOST_DEVICE void update_vector(const Rule& rule, Values& weights, const Values& gradients,
                                   std::array<Values, optim::rules::kMostState>& kept, V unscale,
                                   V clip) {
  constexpr size_t kStates = optim::rules::kStateCount<Rule>;
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (size_t i = 0; i < std::tuple_size_v<Values>; ++i) {
    V weight = V::of(weights[i]);
    optim::rules::State<V> own;
    for (size_t s = 0; s != kStates; ++s) {
      own[s] = V::of(kept[s][i]);
    }
    rule.update(weight, V::of(gradients[i]) * unscale * clip, own);
    weights[i] = weight.value;
    for (size_t s = 0; s != kStates; ++s) {
      kept[s][i] = own[s].value;
    }
  }
}

/// One thread's part of a step. `Rule` is a `Rule<double>`. Neighbouring threads take neighbouring
/// vectors, so that their accesses join.
template <typename Rule, typename Format>
C10_HOST_DEVICE void update_share(const Table& table, int64_t block, int thread) {
  constexpr size_t kStates = optim::rules::kStateCount<Rule>;
  constexpr int kWidth = Format::kWidth;
  using Values = typename Format::Weights::Values;
  using V = Lane<typename Values::value_type>;
  const auto [row, begin, size] = chunk_of(table, block);
  // Copies, so that the compiler knows that the stores below leave them alone.
  const Rule rule = *reinterpret_cast<const Rule*>(row.coefficients.data());
  const typename Format::Weights param(row.param, begin);
  const typename Format::Weights grad(row.grad, begin);
  const typename Format::State master(Format::kMayHaveMaster ? row.master : Array(), begin);
  std::array<typename Format::State, optim::rules::kMostState> state;
  for (size_t s = 0; s != kStates; ++s) {
    state[s] = {row.state[s], begin};
  }
  const V unscale = row.unscale;
  const V clip = row.clip_on_device != nullptr ? row.clip * *row.clip_on_device : row.clip;

#ifdef __CUDA_ARCH__
#pragma unroll 1  // other warps hide the latency, and registers limit their number
#endif
  for (int at = thread * kWidth; at < size; at += kThreads * kWidth) {
    Values weights = param.load(at);
    const Values gradients = grad.load(at);
    std::array<Values, optim::rules::kMostState> kept{};
    for (size_t s = 0; s != kStates; ++s) {
      kept[s] = state[s].is_kept() ? state[s].load(at) : Values{};
    }
    if (master.is_kept()) {
      // Where a weight is no longer what its master rounds to, somebody else has written it.
      const Values masters = master.load(at);
      for (int i = 0; i < kWidth; ++i) {
        weights[i] = param.rounded(masters[i]) == weights[i] ? masters[i] : weights[i];
      }
    }
    update_vector(rule, weights, gradients, kept, unscale, clip);
    param.store(at, weights);
    if (master.is_kept()) {
      master.store(at, weights);
    }
    for (size_t s = 0; s != kStates; ++s) {
      if (state[s].is_kept()) {
        state[s].store(at, kept[s]);
      }
    }
  }
}

/// Of a thread's part of the whole vectors from `first` to before `end`.
template <typename E, int kWidth>
C10_HOST_DEVICE double squares_of(const Chunk& chunk, int first, int end, int thread) {
  const Vectors<E, kWidth> gradients(chunk.row.grad, chunk.begin);
  double sum = 0;
  for (int at = first + (thread * kWidth); at < end; at += kThreads * kWidth) {
    for (const double value : gradients.load(at)) {
      sum += value * value;
    }
  }
  return sum;
}

/// One thread's part of the sum of the squares of all gradients.
C10_HOST_DEVICE inline double squares_of_share(const Table& table, int64_t block, int thread) {
  const Chunk chunk = chunk_of(table, block);
  const bool is_aligned = reinterpret_cast<uintptr_t>(chunk.row.grad.data) % kVectorBytes == 0;
  const auto sum = [&](auto type) {
    using E = decltype(type);
    constexpr int kWidth = kVectorBytes / sizeof(E);
    const int in_vectors = is_aligned ? chunk.size / kWidth * kWidth : 0;
    return squares_of<E, kWidth>(chunk, 0, in_vectors, thread) +
           squares_of<E, 1>(chunk, in_vectors, chunk.size, thread);
  };
  const Element element = chunk.row.grad.element;
  return element == Element::kDouble ? sum(double{}) : with_element(element, sum);
}

}  // namespace shardine::detail::grid
