#include "optim/cuda/kernels.h"

#include "optim/grid/coded.h"

#include <shardine/optim/rules.h>

#include <algorithm>
#include <utility>

namespace shardine::detail::cuda {
namespace {

using grid::kWarp;

template <typename T>
__device__ T sum_over_warp(T sum) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sum += __shfl_down_sync(0xffffffffU, sum, distance);
  }
  return sum;
}

/// Left to itself (0), ptxas may spill a double to fit one more block on a multiprocessor.
template <typename Format>
constexpr int kLeastBlocks =
    std::is_same_v<typename Format::Weights::Values::value_type, double> ? 3 : 0;

// A launch has up to 2^31 blocks, which cover more elements than any device holds.
template <typename Rule, typename Format>
__global__ void __launch_bounds__(grid::kThreads, kLeastBlocks<Format>)
    update(const grid::Table table) {
  grid::update_share<Rule, Format>(table, blockIdx.x, static_cast<int>(threadIdx.x));
}

/// See coded.h. Neighbouring threads own neighbouring elements.
class Warp {
 public:
  __device__ explicit Warp(float* stash) : stash_(stash) {}

  template <typename Action>
  __device__ void each(int count, const Action& action) const {
#pragma unroll 1
    for (int at = static_cast<int>(threadIdx.x) % kWarp; at < count; at += kWarp) {
      action(at);
    }
  }
  template <typename Value>
  __device__ uint32_t largest(int count, const Value& value) const {
    uint32_t most = 0;
    each(count, [&](int at) { most = max(most, value(at)); });
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      most = max(most, __shfl_xor_sync(0xffffffffU, most, distance));
    }
    __syncwarp();  // all have read the old scale
    return most;
  }
  __device__ float& stash(size_t slot, int at) const { return stash_[(slot * codec::kBlock) + at]; }

 private:
  float* stash_;
};

template <typename Rule>
__global__ void __launch_bounds__(grid::kThreads, 4) coded(const grid::Table table) {
  __shared__ float stashes[grid::kWarps][optim::rules::kStateCount<Rule> * codec::kBlock];
  const int index = static_cast<int>(threadIdx.x) / kWarp;
  Warp warp(stashes[index]);
  grid::update_coded_share<Rule>(table, blockIdx.x, index, warp);
}

// No atomics, so that the same gradients always give the same bits.
__global__ void __launch_bounds__(grid::kThreads) squares(const grid::Table table, double* sums) {
  __shared__ double by_warp[grid::kThreads / kWarp];
  double sum =
      sum_over_warp(grid::squares_of_share(table, blockIdx.x, static_cast<int>(threadIdx.x)));
  if (threadIdx.x % kWarp == 0) {
    by_warp[threadIdx.x / kWarp] = sum;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < grid::kThreads / kWarp; ++warp) {
      sum += by_warp[warp];
    }
    sums[blockIdx.x] = sum;
  }
}

__global__ void __launch_bounds__(checksums::kThreads)
    checksum(const __grid_constant__ checksums::Regions regions, unsigned long long* sums) {
  const checksums::Region region = regions.each[blockIdx.y];
  unsigned long long sum = 0;
  for (int64_t tile = blockIdx.x; tile < checksums::tiles_of(region); tile += gridDim.x) {
    sum += checksums::sum_of_share(region, tile, static_cast<int>(threadIdx.x));
  }
  sum = sum_over_warp(sum);
  if (threadIdx.x % kWarp == 0 && sum != 0) {
    atomicAdd(&sums[blockIdx.y], sum);
  }
}

using Kernel = void (*)(grid::Table);

template <typename Rule, size_t... kFormat>
std::array<Kernel, grid::kFormats> kernels_of(std::index_sequence<kFormat...> /*formats*/) {
  return {update<Rule, grid::OperandsOf<kFormat>>..., coded<Rule>};
}

}  // namespace

cudaError_t probe_kernels() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, squares);
  cudaGetLastError();  // clears it
  return status;
}

cudaError_t launch_update(size_t rule, grid::Format format, const grid::Table& table,
                          cudaStream_t stream) {
#define SHARDINE_KERNELS(Name) \
  kernels_of<optim::rules::Name<double>>(std::make_index_sequence<grid::kFormats - 1>()),
  static const std::array kernels{SHARDINE_RULES(SHARDINE_KERNELS)};
#undef SHARDINE_KERNELS
  const Kernel kernel = kernels.at(rule).at(static_cast<size_t>(format));
  kernel<<<static_cast<unsigned int>(table.blocks), grid::kThreads, 0, stream>>>(table);
  return cudaGetLastError();
}

cudaError_t launch_squares(const grid::Table& table, double* sums, cudaStream_t stream) {
  squares<<<static_cast<unsigned int>(table.blocks), grid::kThreads, 0, stream>>>(table, sums);
  return cudaGetLastError();
}

cudaError_t launch_checksums(const checksums::Regions& regions, uint64_t* sums,
                             cudaStream_t stream) {
  constexpr int64_t kMostBlocks = 512;  // of one region; a few for each multiprocessor
  int64_t tiles = 1;
  for (int index = 0; index < regions.count; ++index) {
    tiles = std::max(tiles, checksums::tiles_of(regions.each.at(index)));
  }
  const dim3 blocks(static_cast<unsigned int>(std::min(tiles, kMostBlocks)), regions.count);
  checksum<<<blocks, checksums::kThreads, 0, stream>>>(regions,
                                                       reinterpret_cast<unsigned long long*>(sums));
  return cudaGetLastError();
}

}  // namespace shardine::detail::cuda
