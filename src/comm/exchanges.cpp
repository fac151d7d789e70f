#include "comm/exchanges.h"

#include "comm/backends.h"
#include "comm/send_backend.h"
#include "comm/thread_guard.h"
#include "device/memory.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <numeric>

namespace shardine::detail {
namespace {

constexpr size_t kMostPacked = 4 << 20;

}  // namespace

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
  const auto collectives = communicator.backends().of_all(site, own.device());
  all[communicator.rank()].copy_(own);
  collectives->all_gather(site, elements_of(all, all.scalar_type())).wait(site);
  return all;
}

void broadcast_in_place(Communicator& communicator, const Site& site, at::TensorList tensors,
                        int from) {
  std::vector<int> ranks(communicator.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  Collectives tree(communicator, communicator.rank(), communicator.size(),
                   Collectives::Form::kOrdered,
                   std::make_shared<SendBackend>(communicator, std::move(ranks)));
  for (const at::Tensor& tensor : communicator.has_peers() ? tensors : at::TensorList()) {
    tree.broadcast(site, bytes_of(tensor), from).wait(site);
  }
}

void broadcast_together(Collectives& collectives, const Site& site, at::TensorList tensors) {
  const PlainTensorScope plain;
  std::vector<at::Tensor> small;
  size_t small_bytes = 0;
  const auto flush = [&] {
    if (small.size() > 1) {
      const at::Tensor packed = at::cat(small);
      collectives.broadcast(site, packed).wait(site);
      int64_t offset = 0;
      for (const at::Tensor& bytes : collectives.index() > 0 ? small : std::vector<at::Tensor>()) {
        bytes.copy_(part_of(packed, {.begin = offset, .size = bytes.numel()}));
        offset += bytes.numel();
      }
    } else if (!small.empty()) {
      collectives.broadcast(site, small[0]).wait(site);
    }
    small.clear();
    small_bytes = 0;
  };
  for (const at::Tensor& tensor : tensors) {
    if (small_bytes + tensor.nbytes() > kMostPacked) {
      flush();
    }
    small.push_back(bytes_of(tensor));
    small_bytes += tensor.nbytes();
  }
  flush();
}

std::string describe(at::IntArrayRef shape, at::ScalarType dtype) {
  return c10::str(c10::scalarTypeToTypeMeta(dtype).name(), shape);
}

at::Tensor host_copy(const at::Tensor& tensor) {
  const PlainTensorScope plain;
  return at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
}

}  // namespace shardine::detail
