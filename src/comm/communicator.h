#pragma once

// Note [Agreements]
// In an agreement each rank says what it is about to do, with a message. Every payload follows an
// agreement, so ranks that diverge are told so before any size can mismatch. Only a fixed-size
// digest of both travels at first, in O(log N) rounds. Texts and long messages follow if the
// digests differ.
//
// A rank that fails spends its next agreement on its error, and does not wait. The others throw
// when they get there. All ranks have then used up the same agreement, so the group stays usable.
// Only a death or a missed deadline breaks it for good. Since that rank passes nothing on, the
// texts of such an agreement go straight from each rank to every other.
//
// Agreements also keep ranks aligned after an error that Shardine did not see. See
// Note [Step counts], Note [Lost batches] and Note [Threads and groups].

#include "base/serialize.h"
#include "comm/neighbours.h"
#include "comm/site.h"
#include "comm/transport.h"

#include <shardine/group.h>

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardine::detail {

struct Membership;

class Backends;
class Headers;
class LostBatch;
class Monitor;
class StepCount;
class ThreadGuard;
struct Header;

/// The state behind a `Group`.
class Communicator {
 public:
  /// `hosts` has, for each rank, the first rank that it may share memory with.
  Communicator(int rank, std::vector<int> hosts, std::unique_ptr<Transport> transport,
               std::shared_ptr<Neighbours> neighbours, std::shared_ptr<Monitor> monitor,
               std::chrono::milliseconds timeout);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// False for a group of one, and on torch's `fake` backend, where every agreement succeeds.
  [[nodiscard]] bool has_peers() const { return transport_->has_peers(); }
  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] const Neighbours& neighbours() const { return *neighbours_; }
  [[nodiscard]] Monitor& monitor() const { return *monitor_; }
  [[nodiscard]] const std::shared_ptr<Monitor>& shared_monitor() const { return monitor_; }
  [[nodiscard]] Backends& backends() const { return *backends_; }
  [[nodiscard]] ThreadGuard& threads() const { return *threads_; }
  [[nodiscard]] StepCount& steps() const { return *steps_; }
  [[nodiscard]] LostBatch& lost_batch() const { return *lost_batch_; }
  /// The first rank that this one may share memory with.
  [[nodiscard]] int host_of(int rank) const { return hosts_[rank]; }
  /// Whether any two ranks do.
  [[nodiscard]] bool has_shared_memory() const;
  /// Whether these ranks may share memory.
  [[nodiscard]] bool shares_memory_among(const std::vector<int>& ranks) const;
  [[nodiscard]] std::chrono::milliseconds timeout() const { return timeout_; }
  void set_timeout(std::chrono::milliseconds timeout);
  /// How many agreements this rank has entered. Right after one, it is the same on all ranks.
  [[nodiscard]] uint64_t agreements() const { return agreements_; }
  /// How many errors the other ranks know of. An error that adds to this needs no `fail`.
  [[nodiscard]] uint64_t shared_errors() const { return shared_errors_; }

  /// Waits for all ranks, and throws on all unless they have come for the same topic.
  void agree(const Site& site) { exchange_bodies(site, {}); }
  /// The same, and returns each rank's message. See base/serialize.h for its possible types.
  template <typename T>
  std::vector<T> agree(const Site& site, const T& message) {
    std::vector<T> messages = compare(site, message);
    messages.resize(size_, T(messages[0]));
    return messages;
  }
  /// The same, but it returns just one message if all ranks have sent the same. Its cost then does
  /// not grow with their number.
  template <typename T>
  std::vector<T> compare(const Site& site, const T& message) {
    return deserialize_each<T>(exchange_bodies(site, serialize(message)));
  }
  /// See Note [Offers]. Returns what each rank offers, or nothing for a rank that came for another
  /// call.
  std::vector<std::optional<uint64_t>> offer(const Site& site, uint64_t what);
  /// Makes the next agreement throw on the other ranks. Does not wait.
  void fail(const Site& site, std::string_view cause) noexcept;
  /// Throws an error that every rank has concluded from the same agreement.
  [[noreturn]] void refuse(const std::string& text);
  /// Runs local work that the next agreement depends on. If it throws, the other ranks hear of it.
  void prepare(const Site& site, c10::function_ref<void()> work);

  /// See `Group::local_rank`. It is set when the group connects.
  int local_rank = 0;
  bool is_default = false;  ///< it is some thread's `Group()`
  /// The number of each rank in the whole job.
  [[nodiscard]] int job_rank(int rank) const { return job_ranks.empty() ? rank : job_ranks[rank]; }
  /// Empty if the group is the whole job, or nobody else is in it.
  std::vector<int> job_ranks;
  /// Whether the ranks have settled on their accelerators. See `pick_accelerator`.
  bool has_picked_accelerators = false;
  /// Collective the first time: the same ranks on another connection, for another thread. `launch`
  /// sets it.
  std::function<Group()> twin;
  /// Collective among the ranks that pass one `name`: connects them anew. `launch` sets it.
  std::function<Group(const std::string& name, const Membership& membership)> connect_some;
  /// Runs before each agreement or `fail`, to post the collectives that the others will wait for.
  std::function<void(const Site&)> before_agreement;

  /// Starts a transfer of host memory that an agreement announced. `plan` fills it in; the other
  /// ranks count on it, so if `plan` throws the group is broken.
  Transport::Ticket post(const Site& site, c10::function_ref<void(Transfer&)> plan);
  void wait(const Site& site, Transport::Ticket ticket);
  /// Runs a wait on the transport, and breaks the group if it cannot end.
  void await(const Site& site, c10::function_ref<void(Clock::time_point deadline)> wait);

 private:
  struct Agreement;

  /// Each rank's body, or one if they are all the same.
  std::vector<std::string> exchange_bodies(const Site& site, std::string_view body);
  Header enter_agreement(const Site& site);
  Agreement exchange_digests(const Site& site, std::string_view body);
  /// Posts this rank's header to all, and receives theirs into `pending_headers_`.
  void post_headers(const Site& site, const Header& own);
  std::vector<Header> await_headers(const Site& site);
  void check_agreement(const Site& site, std::span<const Header> headers);
  /// As `refuse`, for what follows from one rank's error: a loop catches it as a `PeerError`.
  [[noreturn]] void refuse_after_lost_batch(const std::string& text);
  [[noreturn]] void give_up(const Site& site, const Unreachable& problem);
  void break_off(const std::string& cause);

  int rank_;
  int size_;
  std::vector<int> hosts_;
  std::shared_ptr<Neighbours> neighbours_;
  std::shared_ptr<Monitor> monitor_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Backends> backends_;
  std::atomic<std::chrono::milliseconds> timeout_;
  pid_t process_ = ::getpid();
  std::unique_ptr<ThreadGuard> threads_;
  std::unique_ptr<StepCount> steps_;
  std::unique_ptr<LostBatch> lost_batch_;
  std::atomic<uint64_t> agreements_ = 0;
  std::atomic<uint64_t> shared_errors_ = 0;
  Transport::Ticket header_ticket_ = 0;
  std::unique_ptr<Headers> pending_headers_;  ///< stay after `fail`, which does not wait
  std::optional<std::string> broken_;
};

}  // namespace shardine::detail
