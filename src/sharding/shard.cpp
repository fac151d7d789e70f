#include <shardine/shard.h>

#include "comm/collectives.h"
#include "device/memory.h"
#include "sharding/shard_spec.h"

#include <ATen/ops/empty.h>

namespace shardine {

Shard::Shard(const at::Tensor& tensor) : Shard(tensor, tensor.sizes(), Group()) {}

Shard::Shard(at::Tensor local, at::IntArrayRef shape, Group group, int replicas)
    : local_(std::move(local)), shape_(shape.vec()), group_(std::move(group)), replicas_(replicas) {
  if (replicas < 1 || group_.size() % replicas != 0) {
    throw std::invalid_argument(detail::error_text(
        "shard", replicas, " replicas do not divide a group of ", group_.size(), "."));
  }
  replicas_ = shape_.empty() ? group_.size() : replicas;
  const std::vector<int64_t> expected = detail::spec_of(*this).local_shape(group_.rank());
  if (!local_.defined()) {
    throw std::invalid_argument(detail::error_text("shard", "the tensor is undefined."));
  }
  if (local_.sizes() != at::IntArrayRef(expected)) {
    throw std::invalid_argument(detail::error_text(
        "shard", "rank ", group_.rank(), "'s shard of a tensor of shape ", shape, " has shape ",
        at::IntArrayRef(expected), ", got ", local_.sizes(), "."));
  }
}

int64_t Shard::first_row() const { return detail::spec_of(*this).rows(group_.rank()).begin; }

at::Tensor Shard::whole() const {
  using namespace detail;  // NOLINT(*-using-namespace)
  const PlainTensorScope plain;
  const ShardSpec cut = spec_of(*this);
  if (cut.is_replicated()) {
    return local_.clone();
  }
  Communicator& communicator = group_.communicator();
  const Site site{"gather", "a gather of " + describe(shape_, local_.scalar_type())};
  const int rank = group_.rank();
  at::Tensor whole;
  communicator.prepare(site, [&] {
    whole = at::empty(shape_, local_.scalar_type());
    cut.rows_of(whole, rank).copy_(local_);
  });
  communicator.agree(site);
  communicator.wait(site, communicator.post(site, [&](Transfer& transfer) {
    const auto rows_of = [&](int owner) {
      return part_of(bytes_of(whole), cut.bytes(owner, whole.element_size()));
    };
    for (int peer = cut.first_beside(rank); peer < cut.first_beside(rank) + cut.shards(); ++peer) {
      if (peer != rank) {
        transfer.sends.push_back({peer, rows_of(rank)});
        transfer.receives.push_back({peer, rows_of(peer)});
      }
    }
  }));
  return whole.to(local_.device());
}

Shard Shard::grad() const {
  if (!local_.grad().defined()) {
    throw Error(detail::error_text(
        "shard", "this shard has no gradient. Test local().grad().defined() first."));
  }
  return {local_.grad(), shape_, group_, replicas_};
}

std::vector<at::Tensor> local_tensors(const std::vector<Shard>& shards) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(shards.size());
  for (const Shard& shard : shards) {
    tensors.push_back(shard.local());
  }
  return tensors;
}

}  // namespace shardine
