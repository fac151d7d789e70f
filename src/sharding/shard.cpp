#include <shardine/shard.h>

#include "comm/backends.h"
#include "comm/exchanges.h"
#include "comm/thread_guard.h"
#include "device/memory.h"
#include "sharding/shard_spec.h"

#include <c10/util/strides.h>

namespace shardine {
namespace {

detail::RankMesh mesh_of(const Group& group, int replicas) {
  if (replicas < 1 || group.size() % replicas != 0) {
    throw std::invalid_argument(detail::error_text(
        "shard", replicas, " replicas do not divide a group of ", group.size(), "."));
  }
  return {group, group.size() / replicas};
}

}  // namespace

Shard::Shard(const at::Tensor& tensor) : Shard(tensor, tensor.sizes(), Group()) {}

Shard::Shard(at::Tensor local, at::IntArrayRef shape, const Group& group, int replicas)
    : Shard(std::move(local), detail::ShardSpec(shape, mesh_of(group, replicas)), group) {}

Shard::Shard(at::Tensor local, const detail::ShardSpec& spec, Group group)
    : local_(std::move(local)),
      spec_(std::make_shared<detail::ShardSpec>(spec)),
      group_(std::move(group)) {
  if (!local_.defined()) {
    throw std::invalid_argument(detail::error_text("shard", "the tensor is undefined."));
  }
  if (const detail::Box box = spec.box(); !local_.sizes().equals(box.sizes)) {
    throw std::invalid_argument(detail::error_text(
        "shard", "rank ", group_.rank(), "'s shard of a tensor of shape ", spec.shape(),
        " has shape ", at::IntArrayRef(box.sizes), ", got ", local_.sizes(), "."));
  }
}

at::IntArrayRef Shard::shape() const { return spec_->shape(); }

int64_t Shard::first_row() const { return spec_->rows().begin; }

int Shard::replicas() const { return spec_->mesh().replicas(); }

at::Tensor Shard::whole() const {
  using namespace detail;  // NOLINT(*-using-namespace)
  const PlainTensorScope plain;
  if (spec_->is_replicated()) {
    return local_.clone();
  }
  Communicator& communicator = group_.communicator();
  const Site site{
      "gather",
      c10::str("an all-gather of ", describe(shape(), local_.scalar_type()),
               local_.is_cpu() ? "" : " on " + c10::DeviceTypeName(local_.device().type(), true))};
  const ThreadGuard::Turn turn(communicator.threads(), site);
  at::Tensor rows;
  at::Tensor full;
  communicator.prepare(site, [&] {
    rows = new_bytes(spec_->padded_bytes(local_.element_size()) * spec_->mesh().shards(),
                     local_.device());
    full =
        tensor_on(rows.storage(), shape(), c10::contiguous_strides(shape()), local_.scalar_type());
    spec_->shard_of(full).copy_(local_);
  });
  communicator.agree(site);
  communicator.backends()
      .of(site, spec_->shard_group(), local_.device())
      ->all_gather(site, rows)
      .wait(site);
  return rows.nbytes() == full.nbytes() ? full : full.clone();
}

Shard Shard::grad() const {
  if (!local_.grad().defined()) {
    throw Error(detail::error_text(
        "shard", "this shard has no gradient. Test local().grad().defined() first."));
  }
  return {local_.grad(), *spec_, group_};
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
