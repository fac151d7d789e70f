#include "optim/cpu/kernels.h"

#include <ATen/Version.h>

namespace shardine::detail {

namespace {

const Kernels& choose_kernels() {
#ifdef __x86_64__
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX512") {
    return kernels_AVX512();
  }
  return capability == "AVX2" ? kernels_AVX2() : kernels_DEFAULT();
#else
  return kernels_DEFAULT();
#endif
}

}  // namespace

const Kernels& best_kernels() {
  static const Kernels& best = choose_kernels();
  return best;
}

}  // namespace shardine::detail
