#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shardine::detail {

using Clock = std::chrono::steady_clock;

/// Bytes on their way to or from one rank. The transport keeps them alive.
struct Message {
  int peer;
  at::Tensor bytes;
};

/// Messages between two ranks match by order, and matching messages must have the same size.
struct Transfer {
  std::vector<Message> sends;
  std::vector<Message> receives;
};

/// What a transport throws when a wait cannot end. The communicator turns it into a `PeerError`.
struct Unreachable : std::runtime_error {
  enum class Reason : uint8_t { kEnded, kDisconnected, kLate };
  static constexpr std::array kTexts{"ended", "ended or lost its connection",
                                     "missed the deadline"};

  /// A collective does not say which rank it waits for.
  static constexpr int kUnknown = -1;

  Unreachable(int rank, Reason why)
      : std::runtime_error(kTexts.at(static_cast<size_t>(why))), peer(rank), reason(why) {}
  int peer;
  Reason reason;
};

/// Ordered messages between the ranks of a group.
class Transport {
 public:
  using Ticket = uint64_t;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual bool has_peers() const { return true; }
  /// Starts a transfer of non-empty messages, without waiting.
  virtual Ticket post(Transfer transfer) = 0;
  /// Waits for a transfer and all before it.
  virtual void wait(Ticket ticket, Clock::time_point deadline) = 0;
  /// Gives up all transfers. Nothing else is called afterwards.
  virtual void close() {}

  /// Leaves word of what this rank is doing, for the monitors and in shared memory.
  virtual void set_whereabouts(std::string_view /*text*/) {}
  [[nodiscard]] virtual std::string whereabouts(int /*rank*/) const { return {}; }
  /// Tells ranks that wait for anything but a message to come to the agreement with this number.
  virtual void summon(uint64_t /*agreement*/) {}
};

/// For a group of one, and for torch's `fake` backend: there is nobody to talk to.
class NoTransport final : public Transport {
 public:
  explicit NoTransport(std::string_view name) : name_(name) {}

  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] bool has_peers() const override { return false; }
  /// What it receives is zeros.
  Ticket post(Transfer transfer) override {
    for (const Message& message : transfer.receives) {
      std::memset(message.bytes.mutable_data_ptr(), 0, message.bytes.nbytes());
    }
    return 0;
  }
  void wait(Ticket /*ticket*/, Clock::time_point /*deadline*/) override {}

 private:
  std::string name_;
};

}  // namespace shardine::detail
