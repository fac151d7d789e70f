#include "device/threads.h"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>

namespace shardine::detail {
namespace {

constexpr int kMaxThreads = 1024;
// Below this, waking a thread costs more than the work it takes over.
constexpr int64_t kElementsPerThread = 32768;

}  // namespace

int threads_for(int64_t elements) {
  const int64_t limit = std::min(at::get_num_threads(), kMaxThreads);
  return static_cast<int>(std::clamp<int64_t>(elements / kElementsPerThread, 1, limit));
}

// at::parallel_for is an inline OpenMP pragma: compiled here, it could bring a second OpenMP
// runtime beside torch's. A TensorIterator over one byte per task runs inside torch's own.
void run_on_threads(int tasks, c10::function_ref<void(int)> task) {
  if (tasks == 1) {
    task(0);
    return;
  }
  static std::array<char, kMaxThreads> slots;
  const at::Tensor range = at::from_blob(slots.data(), {tasks}, at::kChar);
  auto iterator = at::TensorIteratorConfig().add_const_input(range).build();
  iterator.for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t count) {
        for (int64_t i = 0; i < count; ++i) {
          task(static_cast<int>(*data - slots.data() + i));
        }
      },
      /*grain_size=*/1);
}

}  // namespace shardine::detail
