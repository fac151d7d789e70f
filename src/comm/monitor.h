#pragma once

#include <functional>
#include <memory>

namespace shardine::detail {

/// Watches the other ranks of a group. Any thread may call.
class Monitor {
 public:
  /// This rank has entered one more agreement, or posted one more collective.
  void note_progress();
  /// Whether a rank that the others need has died or given up.
  [[nodiscard]] bool is_lost() const;
  /// For as long as the result lives, the monitor's thread calls `abort` once the group is lost.
  [[nodiscard]] std::shared_ptr<void> on_loss(std::function<void()> abort);
};

}  // namespace shardine::detail
