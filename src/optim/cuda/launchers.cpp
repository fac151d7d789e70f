#include "optim/grid/launchers.h"

#include "base/text.h"
#include "optim/cuda/kernels.h"

#include <shardine/error.h>

#include <c10/cuda/CUDAStream.h>

namespace shardine::detail::cuda {
namespace {

void check_launch(cudaError_t status) {
  if (status != cudaSuccess) {
    throw Error(error_text("optim", "a CUDA kernel did not start: ", cudaGetErrorString(status),
                           ". If it was built for another GPU, rebuild Shardine with ",
                           "CUDAARCHS=native."));
  }
}

/// The kernels have a CUDA runtime of their own, which must be told of torch's current device.
cudaStream_t current_stream() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  check_launch(cudaSetDevice(stream.device_index()));
  return stream.stream();
}

[[gnu::constructor]] void register_kernels() {
  grid::register_launchers(
      c10::kCUDA, {.update =
                       [](size_t rule, bool on_doubles, const grid::Table& table) {
                         check_launch(launch_update(rule, on_doubles, table, current_stream()));
                       },
                   .squares =
                       [](const grid::Table& table, double* sums) {
                         check_launch(launch_squares(table, sums, current_stream()));
                       }});
}

}  // namespace
}  // namespace shardine::detail::cuda
