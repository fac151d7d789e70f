#pragma once

// Note [Monitors]
// A rank that waits knows at most which peer it waits for, and that peer may be waiting too. So
// each rank of a group has a monitor: a thread with one socket to a hub on rank 0 (comm/hub.h). The
// sockets carry nothing in a steady step. They serve three ends:
//
// - Departures. The hub sees a rank's socket close, and tells the others. A rank that leaves in
//   good order first says how far it has come, by `note_progress`, and is missed only by a rank
//   that waits beyond that point. Without that goodbye, it is missed by any rank that waits for a
//   second, or that learns that its process has crashed.
// - Roll calls. A rank that has waited long, or whose transport has failed, asks the hub who is to
//   blame. The hub asks every monitor how far its rank has come, and names the rank that does not
//   answer, or else the one furthest behind.
// - Losses. The first rank to give up tells all others why. Their monitors abort their waits, and
//   every later call throws.

#include "base/descriptor.h"
#include "comm/loss.h"

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace shardine::detail {

class Hub;
class MessageSocket;
class Neighbours;

/// Watches the other ranks of a group. Any thread may call.
class Monitor {
 public:
  /// Marks this rank as waiting for others. After `patience`, the monitor warns. It may nest.
  class Wait {
   public:
    Wait(Monitor& monitor, const Site& site, std::chrono::milliseconds patience);
    Wait(const Wait&) = delete;
    Wait& operator=(const Wait&) = delete;
    ~Wait();

   private:
    Monitor& monitor_;
  };

  /// For a rank without peers. It has no thread.
  Monitor();
  /// `socket` is connected to the hub, which rank 0 hands over too.
  Monitor(int rank, const std::string& token, Descriptor socket, std::unique_ptr<Hub> hub);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  /// This rank has entered one more agreement, or posted one more collective. All ranks must count
  /// alike.
  void note_progress() { progress_.fetch_add(1, std::memory_order_relaxed); }
  /// This rank will not wait for the end of the agreement that it has just entered.
  void note_failure() { failed_at_ = progress_.load(); }
  /// Where in a pass this rank is, or nothing once the pass has ended.
  void set_whereabouts(std::string_view text);
  /// Lets the monitor learn how a process on this host has ended.
  void note_neighbours(std::shared_ptr<const Neighbours> neighbours);
  /// This rank also waits on an accelerator, where no `Wait` shows it. So it misses a rank that
  /// leaves without a goodbye in any case.
  void note_accelerator() { has_accelerator_ = true; }

  /// Whether a rank that the others need has died or given up.
  [[nodiscard]] bool is_lost() const { return is_lost_; }
  /// For as long as the result lives, `abort` is called once the group is lost: by the monitor's
  /// thread, or at once if it is lost already.
  [[nodiscard]] std::shared_ptr<void> on_loss(std::function<void()> abort);

  /// Gives up after a wait that could not end, and finds out why. The caller reports the result.
  Loss blame(const Unreachable& problem);
  /// Where this rank waited before it came to the site of its latest wait, or nothing.
  [[nodiscard]] std::string earlier_site();
  /// Gives up after an error of this rank's own.
  void give_up(const std::string& error);

  /// For a process that is about to end: leaves all its groups in good order. `exit` calls it.
  static void leave_all();

  /// Collective, for setting up a group: every rank's `value`. Throws `Unreachable`.
  std::vector<std::string> share(const std::string& value, Clock::time_point deadline);

 private:
  struct Aborts;
  struct Waiting {
    int depth = 0;
    Site site = {};
    Site earlier_site = {};
    Clock::time_point since = {};
    std::chrono::milliseconds patience = {};
    bool is_overdue = false;
    bool needs_warning = false;
  };
  using Lock = std::unique_lock<std::mutex>;

  // These need the lock.
  void hear(const std::string& message);
  void note_departure(const Departure& departure);
  [[nodiscard]] bool is_needed(const Departure& departure) const;
  void look_for_missed_ranks();
  void look_at_wait();
  void ask_for_roll_call();
  void end_roll_call(Straggler result);
  void lose(Loss loss);
  void lose_to(const Departure& departure);
  void announce_death();

  void run();
  /// Says goodbye, unless this rank is in the middle of a call, and ends the threads.
  void leave();

  int rank_ = 0;
  pid_t process_ = ::getpid();
  std::atomic<uint64_t> progress_ = 0;
  std::atomic<uint64_t> failed_at_ = UINT64_MAX;
  std::atomic<bool> is_lost_ = false;
  std::atomic<bool> has_accelerator_ = false;
  std::shared_ptr<Aborts> aborts_;

  std::mutex mutex_;
  std::condition_variable news_;
  std::unique_ptr<Hub> hub_;
  std::unique_ptr<MessageSocket> socket_;
  std::shared_ptr<const Neighbours> neighbours_;
  Waiting waiting_;
  std::string whereabouts_;
  std::optional<std::vector<std::string>> shared_;
  std::vector<std::pair<Departure, Clock::time_point>> departures_;
  std::optional<Clock::time_point> asked_at_;  ///< during a roll call
  Straggler straggler_;                        ///< of the last one
  std::optional<Loss> loss_;
  std::optional<Clock::time_point> unreported_since_;  ///< for a death that no error has named
  bool is_in_pass_ = false;
  bool is_leaving_ = false;
  std::thread thread_;
};

}  // namespace shardine::detail
