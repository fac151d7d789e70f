#pragma once

// What nvcc compiles. It stays free of ATen, so any nvcc that knows C++20 serves for any torch.

#include "optim/grid/grid.h"

#include <cuda_runtime_api.h>

namespace shardine::detail::cuda {

cudaError_t launch_update(size_t rule, bool on_doubles, const grid::Table& table,
                          cudaStream_t stream);
cudaError_t launch_squares(const grid::Table& table, double* sums, cudaStream_t stream);

}  // namespace shardine::detail::cuda
