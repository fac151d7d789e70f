#include "engine/route/bucket_sum.h"

#include "comm/backends.h"
#include "compat/foreach.h"
#include "device/memory.h"

#include <algorithm>
#include <cmath>

namespace shardine::detail {
namespace {

at::Tensor real_elements_of(const at::Tensor& dense) {
  return elements_of(dense, c10::toRealValueType(dense.scalar_type()));
}

}  // namespace

at::Tensor as_term_for(const at::Tensor& sum, at::ScalarType dtype) {
  return c10::promoteTypes(sum.scalar_type(), dtype) == dtype ? sum : sum.to(dtype);
}

Bucket::Item BucketSum::item_of(const Parameter& parameter) {
  const Layout& layout = parameter.storage().reduce_layout();
  std::shared_ptr<const CustomCollectives> custom = parameter.options().custom;
  if (custom && parameter.spec().mesh() != parameter.policy().mesh) {
    // A scalar is all-reduced among all ranks, and the user's collectives know other groups.
    CustomCollectives hook;
    hook.after_reduction = custom->after_reduction;
    custom = std::make_shared<CustomCollectives>(std::move(hook));
  }
  const bool sums_its_own_way =
      custom && (custom->reduce_scatter || custom->all_reduce || custom->after_reduction);
  const bool defers = parameter.defers_all_reduce();
  return {.kind = {.dtype = c10::toRealValueType(layout.dtype),
                   .device = layout.device,
                   .mesh = parameter.spec().mesh(),
                   .custom = sums_its_own_way ? custom : nullptr,
                   .scale = defers ? 1 : parameter.gradient_scale(),
                   .defers_all_reduce = defers},
          .element_size = c10::elementSize(layout.dtype)};
}

BucketSum::BucketSum(Communicator& communicator, const Site& site, Bucket bucket,
                     std::vector<at::Tensor> gradients)
    : communicator_(communicator), bucket_(std::move(bucket)) {
  const Bucket::Kind& kind = bucket_.kind;
  if (kind.mesh.replicas() > 1 && !kind.defers_all_reduce) {
    replicas_ =
        communicator.backends().of(site, kind.mesh.replica_group(kind.mesh.rank()), kind.device);
  }
  // The copy into the bucket can widen them, if all have one dtype.
  const auto first = std::ranges::find_if(gradients, &at::Tensor::defined);
  const bool are_alike = std::ranges::all_of(gradients, [&](const at::Tensor& gradient) {
    return !gradient.defined() || gradient.dtype() == first->dtype();
  });
  for (at::Tensor& gradient : gradients) {
    if ((is_alone() || !are_alike) && gradient.defined() && !gradient.is_complex()) {
      gradient = gradient.to(kind.dtype);
    }
  }
  if (is_alone()) {
    gradients_ = std::move(gradients);
    scale_after_ = kind.scale;
    return;
  }
  split_scale();
  pack(gradients);
}

// The ordered sum scales each term as it adds. A backend's own sum is scaled afterwards, which
// costs less. In fp16 that could overflow, and scaling first could underflow, so it does half of
// each.
void BucketSum::split_scale() {
  const Bucket::Kind& kind = bucket_.kind;
  const Collectives* first = kind.mesh.shards() > 1 ? bucket_.shard_group.get() : replicas_.get();
  if (!custom() && first != nullptr && first->form() == Collectives::Form::kOrdered) {
    scale_before_ = kind.scale;
  } else if (kind.dtype == at::kHalf) {
    scale_before_ = std::exp2(std::floor(std::log2(kind.scale) / 2));
  }
  scale_after_ = kind.scale / scale_before_;
}

at::Tensor BucketSum::allocate(int64_t numel) const {
  const Bucket::Kind& kind = bucket_.kind;
  return custom() && custom()->reduce_scatter
             ? custom()->allocate_for_reduce_scatter(numel, kind.dtype, kind.device)
             : new_flat(numel, kind.dtype, kind.device);
}

void BucketSum::pack(const std::vector<at::Tensor>& gradients) {
  const auto first = std::ranges::find_if(gradients, &at::Tensor::defined);
  const at::ScalarType dtype =
      first != gradients.end() ? c10::toRealValueType(first->scalar_type()) : bucket_.kind.dtype;
  if (gradients.size() == 1 && gradients[0].defined() && !custom() && dtype == bucket_.kind.dtype &&
      gradients[0].nbytes() == bucket_.numel() * c10::elementSize(dtype)) {
    rows_ = elements_of(gradients[0], dtype);
    return;
  }
  is_packed_ = true;
  rows_ = allocate(bucket_.numel());
  if (first == gradients.end()) {
    rows_.zero_();
    return;
  }
  const int64_t ranks = bucket_.shard_group->size();
  std::vector<at::Tensor> matrices;
  for (size_t index = 0; index < gradients.size(); ++index) {
    const at::Tensor& gradient = gradients[index];
    if (const int64_t size = bucket_.slots[index].elements.size; size > 0 && gradient.defined()) {
      const int64_t count = gradient.dim() > 0 ? gradient.size(0) : 1;
      const at::Tensor flat = elements_of(gradient, dtype);
      matrices.push_back(tensor_on(flat.storage(), {count, flat.numel() / count},
                                   {flat.numel() / count, 1}, dtype, flat.storage_offset()));
    } else if (size > 0) {
      matrices.push_back(new_flat(ranks * size, dtype, rows_.device()).zero_().view({ranks, size}));
    }
  }
  if (!matrices.empty()) {
    chunk_cat(matrices, rows_.view({ranks, bucket_.row_size}));
  }
}

bool BucketSum::has_ordered_all_reduce() const {
  return replicas_ && replicas_->form() == Collectives::Form::kOrdered &&
         !(custom() && custom()->all_reduce);
}

bool BucketSum::sums_in_place() const {
  return is_packed_ && bucket_.shard_group->size() == 1 && !has_ordered_all_reduce();
}

at::Tensor BucketSum::keep_sums(Streams& streams) {
  is_in_target_ = true;
  total_ = sums_in_place() ? rows_ : allocate(bucket_.row_size);
  allocate_scratch(streams);
  return total_;
}

void BucketSum::deliver_to(std::vector<SumTarget> targets, Streams& streams) {
  targets_ = std::move(targets);
  if (is_alone()) {
    return;
  }
  const SumTarget& first = targets_[0];
  is_in_target_ = targets_.size() == 1 && first.rows.defined() && !first.accumulate && !custom() &&
                  first.rows.device() == rows_.device() &&
                  c10::toRealValueType(first.rows.scalar_type()) == rows_.scalar_type() &&
                  first.rows.nbytes() * bucket_.shard_group->size() == rows_.nbytes();
  if (is_in_target_) {
    total_ = real_elements_of(first.rows);
  } else if (sums_in_place()) {
    total_ = rows_;
  }
  allocate_scratch(streams);
}

// No other stream uses it, so it is free again as soon as the last stage is queued.
void BucketSum::allocate_scratch(Streams& streams) {
  const Streams::Scope scope(streams, Role::kReduce);
  if (!total_.defined()) {
    total_ = allocate(bucket_.row_size);
  }
  if (bucket_.shard_group->size() > 1) {
    scattered_ = has_ordered_all_reduce() ? allocate(bucket_.row_size) : total_;
  } else {
    scattered_ = rows_;
  }
}

bool BucketSum::runs_in_background() const {
  return bucket_.kind.device.is_cpu() && !is_alone() && !custom() &&
         bucket_.shard_group->form() == Collectives::Form::kOrdered;
}

void BucketSum::reduce_scatter(const Site& site) {
  const double scale = std::exchange(scale_before_, 1);
  if (!custom() || !custom()->reduce_scatter) {
    // The backend's own sum would need a scaled copy of the bucket.
    const bool scales_here =
        scale != 1 && is_packed_ && bucket_.shard_group->form() == Collectives::Form::kNative;
    work_ = bucket_.shard_group->reduce_scatter(
        site, scattered_, scales_here ? rows_.mul_(scale) : rows_, scales_here ? 1 : scale);
    return;
  }
  communicator_.await(site, [&](Clock::time_point /*deadline*/) {
    custom()->reduce_scatter(scattered_, scale == 1 ? rows_ : rows_.mul_(scale));
  });
}

void BucketSum::all_reduce(const Site& site) {
  const double scale = std::exchange(scale_before_, 1);
  if (!custom() || !custom()->all_reduce) {
    work_ = replicas_->all_reduce(site, total_, scattered_, scale);
    return;
  }
  communicator_.await(site, [&](Clock::time_point /*deadline*/) {
    custom()->all_reduce(scale == 1 ? total_ : total_.mul_(scale));
  });
}

bool BucketSum::advance(const Site& site) {
  if (work_.relay(site)) {
    return true;
  }
  work_.wait(site);
  if (stage_ == Stage::kNew && bucket_.shard_group->size() > 1) {
    stage_ = Stage::kReduceScatter;
    reduce_scatter(site);
    return true;
  }
  if (stage_ < Stage::kAllReduce && replicas_) {
    stage_ = Stage::kAllReduce;
    all_reduce(site);
    if (rows_.is_cpu()) {
      rows_.reset();
    }
    return true;
  }
  if (std::exchange(stage_, Stage::kDone) != Stage::kDone) {
    communicator_.await(site, [&](Clock::time_point /*deadline*/) { deliver(); });
  }
  return false;
}

void BucketSum::deliver() {
  const bool has_hook = custom() && custom()->after_reduction && !bucket_.kind.defers_all_reduce;
  double scale = scale_before_ * scale_after_;
  if (scale != 1 && total_.defined() && (is_in_target_ || has_hook || !total_.is_cpu())) {
    total_.mul_(std::exchange(scale, 1));
  }
  if (has_hook) {
    custom()->after_reduction(total_);
  }
  if (!is_in_target_) {
    copy_to_targets(scale);
  }
}

void BucketSum::copy_to_targets(double scale) {
  const at::ScalarType dtype = bucket_.kind.dtype;
  // On an accelerator: the targets and their sums, for one copy and one addition.
  std::array<std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>, 2> lists;
  for (size_t index = 0; index < targets_.size(); ++index) {
    if (!targets_[index].rows.defined() || targets_[index].rows.numel() == 0) {
      continue;
    }
    const SumTarget target{real_elements_of(targets_[index].rows), targets_[index].accumulate};
    at::Tensor sum = is_alone() ? elements_of(gradients_[index], dtype)
                                : part_of(total_, {.begin = bucket_.slots[index].elements.begin,
                                                   .size = target.rows.numel()});
    if (sum.is_cpu()) {
      sum_in_tree({sum}, dtype, scale, target);
      continue;
    }
    sum = scale == 1 ? sum : sum.mul(scale);
    if (target.rows.is_cpu()) {
      download(sum, target);
    } else {
      auto& [rows, sums] = lists.at(target.accumulate ? 1 : 0);
      rows.push_back(target.rows);
      sums.push_back(target.accumulate ? as_term_for(sum, target.rows.scalar_type()) : sum);
    }
  }
  if (const auto& [rows, sums] = lists[0]; !rows.empty()) {
    foreach_copy_(rows, sums);
  }
  if (const auto& [rows, sums] = lists[1]; !rows.empty()) {
    foreach_add_(rows, sums);
  }
}

void BucketSum::download(const at::Tensor& sum, const SumTarget& target) const {
  const at::ScalarType dtype = target.rows.scalar_type();
  if (!target.accumulate) {
    target.rows.copy_(sum.to(dtype), /*non_blocking=*/true);
    return;
  }
  // The input is spent, and has room for the addition.
  const bool has_room =
      is_packed_ && bucket_.shard_group->size() > 1 && rows_.nbytes() >= target.rows.nbytes();
  const at::Tensor total = has_room ? part_of(elements_of(rows_, dtype), {.size = sum.numel()})
                                    : new_flat(sum.numel(), dtype, sum.device());
  total.copy_(target.rows, /*non_blocking=*/true).add_(as_term_for(sum, dtype));
  target.rows.copy_(total, /*non_blocking=*/true);
}

bool BucketSum::is_done_with_input() const {
  return stage_ == Stage::kReduceScatter &&
         std::ranges::none_of(targets_, [](const SumTarget& target) {
           return target.accumulate && target.rows.is_cpu();
         });
}

std::vector<at::Tensor> BucketSum::take_input() {
  if (bucket_.kind.device.is_cpu()) {
    return {};
  }
  std::vector<at::Tensor> input = std::exchange(gradients_, {});
  if (rows_.defined()) {
    input.push_back(std::exchange(rows_, {}));
  }
  return input;
}

std::vector<at::Tensor> BucketSum::outputs() const {
  std::vector<at::Tensor> outputs;
  if (is_in_target_) {
    outputs.push_back(total_);
  }
  for (const SumTarget& target : targets_) {
    outputs.push_back(target.rows);
  }
  return outputs;
}

}  // namespace shardine::detail
