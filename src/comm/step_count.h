#pragma once

// Note [Step counts]
// An optimizer step waits for no other rank. If it fails on one rank, nothing would tell the
// others, and they would train on with shards from different steps. So each rank counts its steps,
// and every agreement compares the counts. While they differ, each call that reads weights raises.
//
// A step that fails may have written some of its tensors, and repeating it would update those
// twice. Their version counters tell, so those writes are counted and compared too.

#include <ATen/core/Tensor.h>

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardine::detail {

struct Header;

/// The optimizer steps on one group's shards since its ranks were last level. Any thread may call.
class StepCount {
 public:
  struct Report {
    uint64_t steps = 0;
    uint64_t unfinished_writes = 0;  ///< by steps that failed, or are still running
    bool is_in_step = false;
    /// False once every model that has been stepped was loaded again or freed.
    bool matters = false;
  };

  /// A step begins that may write `tensors`. `shard` is the local tensor of one of its parameters,
  /// and stands for the model. Steps may nest, as an optimizer that wraps another one's do.
  void begin_step(const at::Tensor& shard, std::span<const at::Tensor* const> tensors,
                  bool has_gradients);
  /// The innermost step has completed. It counts unless it had nothing to update.
  void finish_step();
  /// This shard has been given loaded values.
  void note_load(const at::Tensor& shard);

  [[nodiscard]] Report report() const;
  /// After an agreement that every rank reads. If the ranks are level, the count starts again.
  /// Otherwise returns how they differ, and what to do.
  std::optional<std::string> compare(std::span<const Header> headers, int rank);

 private:
  struct Watched {
    c10::VariableVersion counter;
    uint32_t version;
  };
  [[nodiscard]] uint64_t watched_writes() const;

  mutable std::mutex mutex_;
  uint64_t steps_ = 0;
  /// For each step that has not finished, the writes that it had made when a later one began.
  std::vector<uint64_t> unfinished_;
  std::vector<Watched> watched_;  ///< the tensors of the latest of those
  bool has_gradients_ = false;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> models_;  ///< a shard of each
};

}  // namespace shardine::detail
