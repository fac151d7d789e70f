#pragma once

// Note [Step counts]
// An optimizer step waits for no other rank. If it fails on one rank, nothing would tell the
// others, and they would train on with shards from different steps. So each rank counts its steps,
// and every agreement compares the counts. While they differ, each call that reads weights raises.
//
// A step that fails may have written some of its tensors, and repeating it would update those
// twice. Their version counters tell, so those writes are counted and compared too.

#include <ATen/core/Tensor.h>

#include <map>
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
    bool is_interrupted = false;
    /// False once every model that has been stepped was loaded again or freed.
    bool matters = false;
  };

  using Tensors = std::span<const at::Tensor* const>;

  /// A step begins that may write the `parameters` that have gradients, and their `state`. `shard`
  /// is the local tensor of one of them, and stands for the model. Steps may nest, as those of an
  /// optimizer that wraps another one do.
  void begin_step(const at::Tensor& shard, Tensors parameters, Tensors state = {});
  /// The innermost step has completed. It counts unless it had nothing to update.
  void finish_step();
  /// This shard is being loaded. That levels its model once all that was stepped is overwritten.
  void note_load(const at::Tensor& shard);
  /// A load, or a backward that steps, has ended half-way here, and only a load fixes that model.
  void note_interrupted(const at::Tensor& shard);
  [[nodiscard]] bool is_interrupted() const { return report().is_interrupted; }

  [[nodiscard]] Report report() const;
  /// After an agreement that every rank reads. If the ranks are level, the count starts again.
  /// Otherwise returns how they differ, and what to do.
  std::optional<std::string> compare(std::span<const Header> headers, int rank);

 private:
  struct Watched {
    c10::VariableVersion counter;
    uint32_t version;
  };
  struct Model {
    std::vector<Watched> parameters;  ///< as its last step has left them
    bool is_loaded = false;
  };
  static void watch(Tensors tensors, std::vector<Watched>& watched);
  static void rebase(std::vector<Watched>& watched);
  [[nodiscard]] uint64_t watched_writes() const;
  [[nodiscard]] bool matters() const;

  mutable std::mutex mutex_;
  uint64_t steps_ = 0;
  /// For each step that has not finished, the writes that it had made when a later one began.
  std::vector<uint64_t> unfinished_;
  std::vector<Watched> watched_;  ///< the tensors of the latest of those
  bool has_gradients_ = false;
  bool is_interrupted_ = false;
  std::map<c10::weak_intrusive_ptr<c10::StorageImpl>, Model> models_;  ///< by one of its shards
};

}  // namespace shardine::detail
