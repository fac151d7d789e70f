#pragma once

// Note [Threads and groups]
// Messages between ranks match by their order, and two threads of one rank have no order that the
// other ranks share. So one thread at a time uses a group, and a pass keeps it from its start to
// its end. Any other thread gets an error before it has sent anything. A group of one sends
// nothing, and any number of threads may use it.

#include "comm/site.h"

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

namespace shardine::detail {

class ThreadGuard {
 public:
  /// Keeps the group for this thread, or throws. It may nest. Code outside a pass holds one from an
  /// agreement to the transfer that follows it, so that no other thread's message comes between.
  class Turn {
   public:
    Turn(ThreadGuard& guard, const Site& site);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    ThreadGuard& guard_;
  };

  explicit ThreadGuard(int ranks) : is_solo_(ranks == 1) {}

  /// Keeps the group for the threads of a pass, or throws. `admits_this_thread` runs under the
  /// guard's lock, so it must take none that is held around a call into the group.
  void begin_pass(const Site& site, std::function<bool()> admits_this_thread);
  void end_pass() noexcept;

  /// This thread has the turn, and starts an agreement.
  void note_agreement();
  /// Before a transfer: whether it follows this thread's or this pass's agreement, and nothing has
  /// come between them. If not, the other ranks wait for bytes that cannot be sent any more.
  [[nodiscard]] bool may_transfer();
  /// Whether `may_transfer` has ever said no.
  [[nodiscard]] bool has_lost_a_transfer() const;

  /// Whether several of the program's own threads have used the group, on any rank.
  [[nodiscard]] bool has_seen_threads() const;
  void note_threads_elsewhere();
  /// For errors: a sentence that says so, or nothing.
  [[nodiscard]] const char* hint() const;

 private:
  [[nodiscard]] bool is_free_for_this_thread() const;
  void admit(const Site& site);

  bool is_solo_;
  mutable std::mutex mutex_;
  std::function<bool()> pass_admits_;
  std::thread::id holder_;
  int turns_ = 0;
  std::string busy_with_;  ///< the topic of the pass, or else of the outermost turn
  std::thread::id last_to_agree_;
  std::optional<std::thread::id> first_user_;
  bool has_seen_threads_ = false;
  bool has_lost_a_transfer_ = false;
};

}  // namespace shardine::detail
