#pragma once

#include <shardine/group.h>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace shardine {

namespace detail {
class ShardSpec;
}  // namespace detail

/// The part of a tensor that this rank owns, split on one dimension as `torch::chunk` splits it. It
/// may be empty. A scalar is not sharded: each rank keeps a replica.
///
/// A `Shard` does not convert to a tensor, so that code that would mistake it for the full tensor,
/// such as LibTorch's `clip_grad_norm_`, does not compile.
class Shard {
 public:
  /// A plain tensor is a shard of a group of one.
  Shard(const at::Tensor& tensor);  // NOLINT(*-explicit-constructor)
  /// `local` must have exactly this rank's part of a tensor of `shape`.
  Shard(at::Tensor local, at::IntArrayRef shape, const Group& group, int replicas = 1,
        int64_t dim = 0);

  /// This rank's part. It may be written at any time outside forward and backward. For a
  /// model's shard, a random fill draws what the full tensor would, and keeps this part.
  [[nodiscard]] const at::Tensor& local() const { return local_; }
  /// The shape of the full tensor.
  [[nodiscard]] at::IntArrayRef shape() const;
  /// The sharded dimension, and the index along it at which `local()` starts.
  [[nodiscard]] int64_t dim() const;
  [[nodiscard]] int64_t first_row() const;
  [[nodiscard]] const Group& group() const { return group_; }
  /// How many copies of the full tensor the group holds, each sharded over consecutive ranks of it.
  [[nodiscard]] int replicas() const;

  /// Collective: all-gathers a copy of the full tensor.
  [[nodiscard]] at::Tensor whole() const;
  /// The shard of the gradient. Throws if `local().grad()` is undefined.
  [[nodiscard]] Shard grad() const;

  // Not part of the API: only the library's own code knows this type.
  Shard(at::Tensor local, const detail::ShardSpec& spec, Group group);
  [[nodiscard]] const detail::ShardSpec& spec() const { return *spec_; }

 private:
  at::Tensor local_;
  std::shared_ptr<const detail::ShardSpec> spec_;
  Group group_;
};

/// The local tensors, for a stock `torch::optim` optimizer. That is right for every optimizer that
/// treats each element alone, which is all but LBFGS.
[[nodiscard]] std::vector<at::Tensor> local_tensors(const std::vector<Shard>& shards);

}  // namespace shardine
