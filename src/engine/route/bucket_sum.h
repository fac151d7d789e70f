#pragma once

#include "device/streams.h"
#include "engine/route/bucket.h"

#include <vector>

namespace shardine::detail {

/// The reduction of one bucket of gradients: a reduce-scatter in the shard group, an all-reduce
/// among replicas, and the copy of each parameter's part into its target.
class BucketSum {
 public:
  /// How the parameter's gradient travels.
  static Bucket::Item item_of(const Parameter& parameter);

  /// Allocates all its memory and packs the gradients, on the program's stream. Both lists are by
  /// slot. A gradient that is undefined counts as zeros, and a target that is gets nothing.
  BucketSum(Communicator& communicator, const Site& site, Bucket bucket,
            std::vector<at::Tensor> gradients, std::vector<SumTarget> targets);

  /// Waits for the stage that is in flight, and posts the next, on the current stream. Returns
  /// false once there is none.
  bool advance(const Site& site);
  /// Whether the host should go on computing between two stages, and not wait for them at once.
  [[nodiscard]] bool runs_in_background() const;
  /// After the last stage: whether there are sums for targets in host memory, and their copy.
  [[nodiscard]] bool has_downloads() const { return !downloads_.empty(); }
  void download();
  /// What other streams may still be using.
  [[nodiscard]] std::vector<at::Tensor> memory() const;

 private:
  enum class Stage : uint8_t { kNew, kReduceScatter, kAllReduce, kDone };

  [[nodiscard]] bool is_alone() const { return bucket_.kind.mesh.size() == 1 && !custom(); }
  [[nodiscard]] const CustomCollectives* custom() const { return bucket_.kind.custom.get(); }
  [[nodiscard]] at::Tensor allocate(int64_t numel) const;
  void split_scale();
  void pack(const std::vector<at::Tensor>& gradients);
  void allocate_sums();
  void reduce_scatter(const Site& site);
  void all_reduce(const Site& site);
  void deliver();

  Communicator& communicator_;
  Bucket bucket_;
  std::shared_ptr<Collectives> replicas_;  ///< null if there is no all-reduce
  std::vector<SumTarget> targets_;
  std::vector<at::Tensor> gradients_;  ///< only on a single rank, which needs no bucket
  double scale_before_ = 1;
  double scale_after_ = 1;
  at::Tensor rows_;
  at::Tensor scattered_;  ///< this rank's row, summed over the shard group
  at::Tensor total_;      ///< and over the replicas
  bool is_in_target_ = false;
  std::vector<std::pair<SumTarget, at::Tensor>> downloads_;
  Stage stage_ = Stage::kNew;
  Work work_;
};

}  // namespace shardine::detail
