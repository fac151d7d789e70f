#include "optim/grid/launchers.h"

#include "base/text.h"
#include "device/checksum.h"
#include "device/plugin.h"
#include "optim/cuda/kernels.h"

#include <shardine/error.h>

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

namespace shardine::detail::cuda {
namespace {

void check_launch(cudaError_t status) {
  if (status != cudaSuccess) {
    throw Error(
        error_text("device", "a CUDA kernel did not start: ", cudaGetErrorString(status),
                   ". If an earlier kernel is at fault, CUDA_LAUNCH_BLOCKING=1 shows which."));
  }
}

/// The kernels have a CUDA runtime of their own, which must be told of torch's current device.
cudaStream_t current_stream() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  check_launch(cudaSetDevice(stream.device_index()));
  return stream.stream();
}

std::string problem_of(c10::Device device) {
  const c10::DeviceGuard guard(device);
  cudaError_t status = cudaSetDevice(c10::cuda::current_device());
  status = status == cudaSuccess ? probe_kernels() : status;
  if (status == cudaSuccess) {
    return {};
  }
  cudaGetLastError();  // clears it
  return c10::str(cudaGetErrorString(status), ". Rebuild Shardine with CUDAARCHS=native, and with ",
                  "an nvcc that is no newer than the driver.");
}

[[gnu::constructor]] void register_kernels() {
  register_kernel_probe(c10::kCUDA, problem_of);
  register_checksum_kernel(c10::kCUDA, [](const checksums::Regions& regions, uint64_t* sums) {
    check_launch(launch_checksums(regions, sums, current_stream()));
  });
  grid::register_launchers(
      c10::kCUDA, {.update =
                       [](size_t rule, grid::Format format, const grid::Table& table) {
                         check_launch(launch_update(rule, format, table, current_stream()));
                       },
                   .squares =
                       [](const grid::Table& table, double* sums) {
                         check_launch(launch_squares(table, sums, current_stream()));
                       }});
}

}  // namespace
}  // namespace shardine::detail::cuda
