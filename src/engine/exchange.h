#pragma once

#include "comm/communicator.h"
#include "engine/parameter.h"

#include <memory>
#include <string>
#include <vector>

namespace shardine::detail {

/// How weights and gradients travel between ranks. The schedule above it is the same for all.
///
/// A pass runs from a meeting to `close`. Within it ranks may fetch different things, but must
/// offer the same reductions in the same order.
class Exchange {
 public:
  Exchange() = default;
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  virtual ~Exchange() = default;

  /// Collective: gives these shards the memory that they live in from now on.
  virtual void place(const Site& site, const Parameters& parameters) = 0;
  /// The meeting that opens a backward.
  virtual std::vector<std::string> open_backward(const Site& site, std::string_view body) = 0;
  virtual void offer(Reduction reduction) = 0;
  /// Returns once the memory of `needed` is there. Meanwhile starts on `next`, moves offered
  /// reductions along, and may free wholes that nothing holds.
  virtual void fetch(const Site& site, const Parameters& needed, const Parameters& next) = 0;
  /// The meeting that closes a pass. All offered reductions are summed when it returns.
  virtual std::vector<std::string> close(const Site& site, std::string_view body) = 0;
  /// Forgets the reductions of a pass that failed.
  virtual void abandon() = 0;

  /// Around code that might edit these held wholes.
  virtual void watch(const Parameters& /*parameters*/) {}
  virtual void inspect(const Parameters& /*parameters*/) {}
  /// The wholes that this rank has edited.
  virtual Parameters edited() = 0;
  /// Wholes follow their shards again, and those that nothing needs are freed.
  virtual void end_pass() = 0;
};

/// Ranks on one host: one copy of each weight, in shared memory.
std::unique_ptr<Exchange> make_shared_exchange(Communicator& communicator);
/// Anywhere else: wholes are gathered when they are needed, and freed after use.
std::unique_ptr<Exchange> make_gathered_exchange(Communicator& communicator,
                                                 const Registry& registry);

}  // namespace shardine::detail
