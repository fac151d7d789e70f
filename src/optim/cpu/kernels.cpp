#include "optim/cpu/kernels.h"

#include <ATen/Version.h>

namespace shardine::detail {

const Kernels& best_kernels() {
#ifdef __x86_64__
  static const std::string capability = at::get_cpu_capability();
  static const Kernels& best = capability == "AVX512" ? kernels_AVX512()
                               : capability == "AVX2"
                                   ? kernels_AVX2()  // NOLINT(*-nested-conditional-operator)
                                   : kernels_DEFAULT();
  return best;
#else
  return kernels_DEFAULT();
#endif
}

}  // namespace shardine::detail
