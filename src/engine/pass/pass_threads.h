#pragma once

#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace shardine::detail {

/// The threads that belong to a pass: the one that began it, those that are running a unit for it,
/// and those on which autograd runs its backward. Any thread may call any method.
class PassThreads {
 public:
  /// This thread begins the pass. `origin` is the thread of the forward, if that is known: for a
  /// backward, of the forward whose graph it runs.
  explicit PassThreads(std::thread::id origin);

  [[nodiscard]] std::thread::id origin() const { return origin_; }
  /// Whether this thread belongs to the pass. Autograd's own threads work for all of the program's,
  /// so for those it depends on the `origin` of the graph that they have reached.
  bool admits(std::thread::id origin = {});

  void add(std::thread::id thread);
  void remove(std::thread::id thread);

 private:
  void add_current();

  std::mutex mutex_;
  std::thread::id origin_;
  std::vector<std::thread::id> threads_;  ///< once for each reason to be here
  std::vector<int> backwards_;            ///< autograd's ids
};

}  // namespace shardine::detail
