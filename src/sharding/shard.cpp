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

Shard::Shard(at::Tensor local, at::IntArrayRef shape, const Group& group, int replicas, int64_t dim)
    : Shard(std::move(local), detail::ShardSpec(shape, mesh_of(group, replicas), dim), group) {}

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

int64_t Shard::dim() const { return spec_->dim(); }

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
  const Subgroup ranks = spec_->shard_group();
  const int64_t largest = spec_->box(ranks[0]).numel();
  at::Tensor slots;
  const auto slot_of = [&](int index, at::IntArrayRef sizes) {
    return tensor_on(slots.storage(), sizes, c10::contiguous_strides(sizes), local_.scalar_type(),
                     index * largest);
  };
  communicator.prepare(site, [&] {
    slots = new_bytes(largest * local_.element_size() * ranks.size(), local_.device());
    slot_of(ranks.index(), local_.sizes()).copy_(local_);
  });
  communicator.agree(site);
  communicator.backends().of(site, ranks, local_.device())->all_gather(site, slots).wait(site);
  if (spec_->is_by_rows()) {
    const at::Tensor full = slot_of(0, shape());
    return slots.nbytes() == full.nbytes() ? full : full.clone();
  }
  at::Tensor full = local_.new_empty(shape());
  for (int index = 0; index < ranks.size(); ++index) {
    const Box box = spec_->box(ranks[index]);
    box.of(full).copy_(slot_of(index, box.sizes));
  }
  return full;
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
