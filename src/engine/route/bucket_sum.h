#pragma once

#include "device/streams.h"
#include "engine/route/bucket.h"

#include <vector>

namespace shardine::detail {

/// For an addition to a target of this dtype. The sum is rounded to that first, as on the host.
at::Tensor as_term_for(const at::Tensor& sum, at::ScalarType dtype);

/// The reduction of one bucket of gradients: a reduce-scatter in the shard group, an all-reduce
/// among replicas, and the copy of each parameter's part into its target.
///
/// Its own memory is allocated before its first stage, so that a lack of that posts nothing. The
/// ordered form allocates for what it receives later, and a failure there breaks the group.
class BucketSum {
 public:
  /// How the parameter's gradient travels.
  static Bucket::Item item_of(const Parameter& parameter);

  /// Packs the gradients, by slot, on the program's stream. One that is undefined counts as zeros.
  BucketSum(Communicator& communicator, const Site& site, Bucket bucket,
            std::vector<at::Tensor> gradients);
  [[nodiscard]] const Bucket& bucket() const { return bucket_; }

  // One of these two follows.
  /// The sums stay where they are made, in a row of the bucket, which this returns.
  at::Tensor keep_sums(Streams& streams);
  /// They are copied or added to these, by slot. A target that is undefined gets nothing.
  void deliver_to(std::vector<SumTarget> targets, Streams& streams);

  /// Waits for the stage that is in flight, and posts the next, on the current stream. Returns
  /// false once there is none.
  bool advance(const Site& site);
  /// Whether the host should go on computing between two stages, and not wait for them at once.
  [[nodiscard]] bool runs_in_background() const;

  // On an accelerator, the memory of the program's stream that its stages use.
  [[nodiscard]] bool is_done_with_input() const;
  std::vector<at::Tensor> take_input();
  [[nodiscard]] std::vector<at::Tensor> outputs() const;

 private:
  enum class Stage : uint8_t { kNew, kReduceScatter, kAllReduce, kDone };

  [[nodiscard]] const auto& custom() const { return bucket_.kind.custom; }
  [[nodiscard]] bool is_alone() const { return bucket_.kind.mesh.size() == 1 && !custom(); }
  [[nodiscard]] at::Tensor allocate(int64_t numel) const;
  void split_scale();
  void pack(const std::vector<at::Tensor>& gradients);
  /// Whether the all-reduce is the only stage, and may overwrite `rows_`.
  [[nodiscard]] bool sums_in_place() const;
  [[nodiscard]] bool has_ordered_all_reduce() const;
  void allocate_scratch(Streams& streams);
  void reduce_scatter(const Site& site);
  void all_reduce(const Site& site);
  void deliver();
  void copy_to_targets(double scale);
  /// Queues the copy or the addition of a sum to a target in host memory.
  void download(const at::Tensor& sum, const SumTarget& target) const;

  Communicator& communicator_;
  Bucket bucket_;
  std::shared_ptr<Collectives> replicas_;  ///< null if there is no all-reduce
  std::vector<SumTarget> targets_;
  std::vector<at::Tensor> gradients_;  ///< only on a single rank, which needs no bucket
  double scale_before_ = 1;
  double scale_after_ = 1;
  at::Tensor rows_;
  bool is_packed_ = false;  ///< or else `rows_` is the only gradient, and is only read
  at::Tensor scattered_;    ///< this rank's row, summed over the shard group
  at::Tensor total_;        ///< and over the replicas
  bool is_in_target_ = false;
  Stage stage_ = Stage::kNew;
  Work work_;
};

}  // namespace shardine::detail
