#pragma once

#include <shardine/group.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace shardine {

/// The rows of a tensor that this rank owns, cut on dim 0 as `torch::chunk` cuts. It may be empty.
/// A scalar is not cut: each rank keeps a replica.
///
/// A `Shard` does not convert to a tensor, so that code that would mistake it for the whole, such
/// as LibTorch's `clip_grad_norm_`, does not compile.
class Shard {
 public:
  /// A plain tensor is a shard of a group of one.
  Shard(const at::Tensor& tensor);  // NOLINT(*-explicit-constructor)
  /// `local` must have exactly this rank's rows of a tensor of `shape`.
  Shard(at::Tensor local, at::IntArrayRef shape, Group group, int replicas = 1);

  /// This rank's rows. It may be written at any time outside forward and backward. For a
  /// model's shard, a random fill draws what the full tensor would, and keeps these rows.
  [[nodiscard]] const at::Tensor& local() const { return local_; }
  /// The shape of the whole.
  [[nodiscard]] at::IntArrayRef shape() const { return shape_; }
  [[nodiscard]] int64_t first_row() const;
  [[nodiscard]] const Group& group() const { return group_; }
  /// How many copies of the whole the group holds, each cut over a run of neighbouring ranks.
  [[nodiscard]] int replicas() const { return replicas_; }

  /// Collective: a copy of the whole.
  [[nodiscard]] at::Tensor whole() const;
  /// The shard of the gradient. Throws if `local().grad()` is undefined.
  [[nodiscard]] Shard grad() const;

 private:
  at::Tensor local_;
  std::vector<int64_t> shape_;
  Group group_;
  int replicas_;
};

/// The local tensors, for a stock `torch::optim` optimizer. That is right for every optimizer that
/// treats each element alone, which is all but LBFGS.
[[nodiscard]] std::vector<at::Tensor> local_tensors(const std::vector<Shard>& shards);

}  // namespace shardine
