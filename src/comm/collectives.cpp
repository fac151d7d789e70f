#include "comm/collectives.h"

#include "comm/thread_guard.h"
#include "device/memory.h"

#include <ATen/ops/empty.h>

namespace shardine::detail {

std::vector<double> fold_over(Communicator& communicator, const Site& site,
                              const std::vector<double>& values,
                              c10::function_ref<double(double, double)> fold) {
  std::vector<double> result;
  for (std::vector<double>& theirs : communicator.agree(site, values)) {
    std::ranges::transform(result, theirs, theirs.begin(), fold);
    result = std::move(theirs);
  }
  return result;
}

at::Tensor gather_small(Communicator& communicator, const Site& site, const at::Tensor& own) {
  const PlainTensorScope plain;
  std::vector<int64_t> shape{communicator.size()};
  shape.insert(shape.end(), own.sizes().begin(), own.sizes().end());
  at::Tensor all = at::empty(shape, own.options());
  if (own.is_cpu()) {
    auto* next = static_cast<char*>(all.mutable_data_ptr());
    for (const std::string& body : communicator.agree(
             site, std::string(static_cast<const char*>(own.const_data_ptr()), own.nbytes()))) {
      next += body.copy(next, own.nbytes());
    }
    return all;
  }
  const ThreadGuard::Turn turn(communicator.threads(), site);
  communicator.agree(site);
  communicator.connect_device(site, own.device());
  communicator.post(site, [&](Transfer& transfer) {
    all[communicator.rank()].copy_(own);
    for (int peer = 0; peer < communicator.size(); ++peer) {
      if (peer != communicator.rank()) {
        transfer.sends.push_back({peer, bytes_of(all[communicator.rank()])});
        transfer.receives.push_back({peer, bytes_of(all[peer])});
      }
    }
  });
  return all;
}

void broadcast_in_place(Communicator& communicator, const Site& site, at::TensorList tensors,
                        int from) {
  communicator.wait(site, communicator.post(site, [&](Transfer& transfer) {
    for (const at::Tensor& tensor : tensors) {
      if (communicator.rank() != from) {
        transfer.receives.push_back({from, bytes_of(tensor)});
        continue;
      }
      for (int peer = 0; peer < communicator.size(); ++peer) {
        if (peer != from) {
          transfer.sends.push_back({peer, bytes_of(tensor)});
        }
      }
    }
  }));
}

std::string describe(at::IntArrayRef shape, at::ScalarType dtype) {
  return c10::str(c10::scalarTypeToTypeMeta(dtype).name(), shape);
}

at::Tensor host_copy(const at::Tensor& tensor) {
  const PlainTensorScope plain;
  return at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
}

}  // namespace shardine::detail
