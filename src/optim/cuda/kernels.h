#pragma once

// What nvcc compiles. It stays free of ATen, so any nvcc that knows C++20 serves for any torch.

#include "device/checksum_kernel.h"
#include "optim/grid/table.h"

#include <cuda_runtime_api.h>

namespace shardine::detail::cuda {

/// Whether the current device can run these kernels.
cudaError_t probe_kernels();

cudaError_t launch_update(size_t rule, grid::Format format, const grid::Table& table,
                          cudaStream_t stream);
cudaError_t launch_squares(const grid::Table& table, double* sums, cudaStream_t stream);
cudaError_t launch_checksums(const checksums::Regions& regions, uint64_t* sums,
                             cudaStream_t stream);

}  // namespace shardine::detail::cuda
