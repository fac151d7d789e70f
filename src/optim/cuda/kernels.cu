#include "optim/cuda/kernels.h"

#include <shardine/optim/rules.h>

#include <algorithm>

namespace shardine::detail::cuda {
namespace {

constexpr int kWarp = 32;

/// A table may have more blocks than a launch can.
unsigned int blocks_to_launch(const grid::Table& table) {
  return static_cast<unsigned int>(std::min<int64_t>(table.blocks, INT32_MAX));
}

template <typename Rule, typename T>
__global__ void __launch_bounds__(grid::kThreads) update(const grid::Table table) {
  for (int64_t block = blockIdx.x; block < table.blocks; block += gridDim.x) {
    grid::update_share<Rule, T>(table, block, static_cast<int>(threadIdx.x));
  }
}

// No atomics, so that the same gradients always give the same bits.
__global__ void __launch_bounds__(grid::kThreads) squares(const grid::Table table, double* sums) {
  __shared__ double by_warp[grid::kThreads / kWarp];
  for (int64_t block = blockIdx.x; block < table.blocks; block += gridDim.x) {
    double sum = grid::squares_of_share(table, block, static_cast<int>(threadIdx.x));
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      sum += __shfl_down_sync(0xffffffffU, sum, distance);
    }
    if (threadIdx.x % kWarp == 0) {
      by_warp[threadIdx.x / kWarp] = sum;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int warp = 1; warp < grid::kThreads / kWarp; ++warp) {
        sum += by_warp[warp];
      }
      sums[block] = sum;
    }
    __syncthreads();
  }
}

template <typename Rule>
void launch_rule(bool on_doubles, const grid::Table& table, cudaStream_t stream) {
  if (on_doubles) {
    update<Rule, double><<<blocks_to_launch(table), grid::kThreads, 0, stream>>>(table);
  } else {
    update<Rule, float><<<blocks_to_launch(table), grid::kThreads, 0, stream>>>(table);
  }
}

}  // namespace

cudaError_t launch_update(size_t rule, bool on_doubles, const grid::Table& table,
                          cudaStream_t stream) {
#define SHARDINE_LAUNCH(Name) launch_rule<optim::rules::Name<double>>,
  static const std::array launches{SHARDINE_RULES(SHARDINE_LAUNCH)};
#undef SHARDINE_LAUNCH
  launches.at(rule)(on_doubles, table, stream);
  return cudaGetLastError();
}

cudaError_t launch_squares(const grid::Table& table, double* sums, cudaStream_t stream) {
  squares<<<blocks_to_launch(table), grid::kThreads, 0, stream>>>(table, sums);
  return cudaGetLastError();
}

}  // namespace shardine::detail::cuda
