#include "comm/collectives.h"

#include "device/memory.h"

#include <ATen/ops/empty.h>

namespace shardine::detail {

at::Tensor bytes_of_rows(const at::Tensor& whole, const Cut& cut, int rank) {
  const Range range = cut.bytes(rank, whole.element_size());
  return bytes_of(whole).narrow(0, range.begin, range.size);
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
