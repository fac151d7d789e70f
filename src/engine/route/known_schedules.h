#pragma once

#include "engine/route/bucket.h"

#include <algorithm>
#include <list>
#include <memory>
#include <optional>
#include <vector>

namespace shardine::detail {

/// See Note [The schedule].
struct ScheduleStep {
  enum class Kind : uint8_t { kAllGather, kReduction, kAgreement };

  Kind kind;
  std::shared_ptr<const std::vector<Bucket>> buckets = {};  ///< of an all-gather
  size_t unit = 0;                                          ///< of a reduction, in its order
};
using Steps = std::vector<ScheduleStep>;

/// The steps of recent passes. All ranks make the same calls, and so know the same.
class KnownSchedules {
 public:
  /// Null if there are none for this key.
  [[nodiscard]] const Steps* find(uint64_t key) const {
    const auto found = std::ranges::find(recent_, key, &Entry::first);
    return found != recent_.end() ? &found->second : nullptr;
  }

  void remember(uint64_t key, Steps steps) {
    forget(key);
    recent_.emplace_front(key, std::move(steps));
    if (recent_.size() > kMost) {
      recent_.pop_back();
    }
  }

  void forget(uint64_t key) {
    std::erase_if(recent_, [&](const Entry& entry) { return entry.first == key; });
  }
  void forget_all() { recent_.clear(); }

 private:
  using Entry = std::pair<uint64_t, Steps>;
  /// Enough for a model whose blocks are all called as roots, in training and in evaluation.
  static constexpr size_t kMost = 512;

  std::list<Entry> recent_;
};

}  // namespace shardine::detail
