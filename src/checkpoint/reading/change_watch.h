#pragma once

#include "checkpoint/stages.h"

#include <functional>

namespace shardine::detail {

/// Each try takes milliseconds, and fails only if a write ends within it.
inline constexpr int kMostReadTries = 200;

/// Tells ranks that read whether another job has replaced their files, so that they start again.
/// Rank 0 judges that for all. Its methods are collective.
class ChangeWatch {
 public:
  /// `signature` differs once the files have changed. It runs on rank 0.
  ChangeWatch(const Stages& stages, Path path, std::function<std::string()> signature);

  /// Begins a try. Throws if there have been too many.
  void start();
  [[nodiscard]] bool has_changed() const;
  /// False if `work` throws a `Fault` on some rank and the files have changed. If they have not,
  /// all ranks throw.
  [[nodiscard]] bool succeeds(c10::function_ref<void()> work) const;

 private:
  const Stages& stages_;
  Path path_;
  std::function<std::string()> signature_;
  std::string at_start_;
  int tries_ = 0;
};

}  // namespace shardine::detail
