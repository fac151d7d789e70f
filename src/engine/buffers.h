#pragma once

// Note [Buffers]
// Ranks train on different data, so their buffers drift apart, and a checkpoint or an export has
// rank 0's. A forward therefore begins by giving rank 0's values to the buffers that are due:
//
// - A norm's running statistics, when the norm is in eval mode. A norm that trains does not read
//   them, so this gives DDP's result without traffic at every step.
// - Any other buffer, in the first eval forward after training. If the model follows DDP, also
//   after every forward that recorded a graph with gradient sync on.
//
// A local forward has no other rank to ask. So running statistics are also taken at `unshard`, and
// by a replicated model when its backward ends, each with the other buffers that are about to be
// due.
//
// A buffer whose shape differs between ranks is each rank's own.

#include "comm/communicator.h"

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace shardine::detail {

struct Buffer {
  std::string name;
  at::Tensor tensor;
  /// The mode of its module.
  bool is_training;
  /// It was on the meta device, and nothing has filled it since.
  bool is_unfilled = false;
};

using Buffers = std::vector<Buffer>;

/// Whether the buffer of this name is one of a norm's.
bool is_running_statistic(std::string_view name);
/// Whether it has memory of its own to write to.
bool can_take_values(const at::Tensor& tensor);

/// Before a forward: returns them, or throws for one that is unfilled.
Buffers checked(Buffers buffers);

/// Which buffers of one model are due.
class BufferSchedule {
 public:
  /// Call it once for each outermost forward.
  Buffers due(Buffers buffers, bool syncs_gradients);
  [[nodiscard]] Buffers due_at_unshard(Buffers buffers) const;
  [[nodiscard]] Buffers due_after_backward(Buffers buffers) const;

  /// DDP's `broadcast_buffers`.
  bool follows_ddp = false;

 private:
  // At first too, since a load gives each rank the buffers that it had after a step.
  bool has_trained_ = true;
  bool was_synced_step_ = true;
};

struct BufferReport {
  uint64_t key = 0;      ///< a digest of its name and layout
  int64_t checksum = 0;  ///< 0 on an accelerator, which the host must not wait for

  static auto fields(auto& self) { return std::tie(self.key, self.checksum); }
};
using BufferReports = std::vector<BufferReport>;

/// This rank's part of an agreement on the buffers that are due.
BufferReports report_on(const Buffers& due);

/// Collective: gives rank 0's values to those that all ranks have reported, unless they are equal.
void take_rank_0s_buffers(Communicator& communicator, const Site& site, const Buffers& due,
                          const std::vector<BufferReports>& reports);

}  // namespace shardine::detail
