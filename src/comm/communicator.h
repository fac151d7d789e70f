#pragma once

// Note [Agreements]
// An agreement is one fixed-size message from every rank to every other. It says what the sender is
// about to do, and every payload follows an agreement, so ranks that diverge are told so before any
// size can mismatch.
//
// A rank that fails sends its error as its message for the next agreement, and does not wait. The
// others throw when they get there. All ranks have then used up the same agreement, so the group
// stays usable. Only a death or a missed deadline breaks it for good.
//
// Agreements also keep ranks aligned after an error that Shardine did not see. See
// Note [Step counts], Note [Lost batches] and Note [Threads and groups].

#include "base/serialize.h"
#include "comm/device_transport.h"
#include "comm/neighbours.h"
#include "comm/site.h"
#include "comm/transport.h"

#include <shardine/group.h>

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardine::detail {

class Headers;
class LostBatch;
class StepCount;
class ThreadGuard;
struct Header;

/// The state behind a `Group`.
class Communicator {
 public:
  /// `hosts` has, for each rank, the first rank that it may share memory with.
  Communicator(int rank, std::vector<int> hosts, std::unique_ptr<Transport> transport,
               std::shared_ptr<Neighbours> neighbours, std::chrono::milliseconds timeout);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Transport& transport() const { return *transport_; }
  [[nodiscard]] const Neighbours& neighbours() const { return *neighbours_; }
  [[nodiscard]] ThreadGuard& threads() const { return *threads_; }
  [[nodiscard]] StepCount& steps() const { return *steps_; }
  [[nodiscard]] LostBatch& lost_batch() const { return *lost_batch_; }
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

  /// Collective the first time: the same ranks on another connection, for another thread. `launch`
  /// sets it.
  std::function<Group()> twin;

  /// Collective, unless it has been done: lets messages be tensors on this accelerator.
  void connect_device(const Site& site, at::Device device);
  /// A transport to use for that type of device if no plugin has one.
  void lend_device_transport(c10::DeviceType type, std::unique_ptr<DeviceTransport> transport);
  /// Null until `connect_device`.
  [[nodiscard]] const DeviceTransport* device_transport() const { return device_transport_.get(); }

  /// Starts the transfer that an agreement announced. `plan` fills it in; the other ranks count on
  /// it, so if `plan` throws the group is broken. Messages on an accelerator are queued on the
  /// current stream, and the ticket does not cover them.
  Transport::Ticket post(const Site& site, c10::function_ref<void(Transfer&)> plan);
  void wait(const Site& site, Transport::Ticket ticket);
  /// Runs a wait on the transport, and breaks the group if it cannot end.
  void await(const Site& site, c10::function_ref<void(Clock::time_point deadline)> wait);

 private:
  std::vector<std::string> exchange_bodies(const Site& site, std::string_view body);
  /// Posts this rank's header to all, and receives theirs into `pending_headers_`.
  void post_header(const Site& site, Header header);
  /// Waits for those. The result is valid until the next call.
  std::span<const Header> await_headers(const Site& site);
  void check_agreement(const Site& site, std::span<const Header> headers);
  /// The bodies that did not fit their headers, by rank.
  std::vector<at::Tensor> exchange_long_bodies(const Site& site, std::span<const Header> headers,
                                               std::string_view own);
  [[noreturn]] void give_up(const Site& site, const Unreachable& problem);
  void break_off(const std::string& cause);

  int rank_;
  int size_;
  std::vector<int> hosts_;
  std::shared_ptr<Neighbours> neighbours_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<DeviceTransport> device_transport_;
  at::Device connected_device_ = at::kCPU;
  std::map<c10::DeviceType, std::unique_ptr<DeviceTransport>> lent_transports_;
  std::atomic<std::chrono::milliseconds> timeout_;
  pid_t process_ = ::getpid();
  std::unique_ptr<ThreadGuard> threads_;
  std::unique_ptr<StepCount> steps_;
  std::unique_ptr<LostBatch> lost_batch_;
  std::atomic<uint64_t> agreements_ = 0;
  std::atomic<uint64_t> shared_errors_ = 0;
  Transport::Ticket header_ticket_ = 0;
  std::unique_ptr<Headers> pending_headers_;  ///< stay after `fail`, which does not wait
  std::unique_ptr<Headers> last_headers_;     ///< of the last agreement that all came to
  std::optional<std::string> broken_;
};

}  // namespace shardine::detail
