#pragma once

#include "engine/pass/call.h"

#include <map>

namespace shardine::detail {

/// The units that stay unsharded from one pass to the next, for each of three reasons.
class KeptUnits {
 public:
  KeptUnits(WeightStore& weights, Registry& registry) : weights_(weights), registry_(registry) {}

  /// The call's unit is not resharded after its forward.
  void keep_for_backward(const Call& call, bool is_on_inner_thread);
  /// Those whose memory is still there, in an order that all ranks share.
  [[nodiscard]] Units kept_for_backward() const;
  void end_backward(const ParameterList& living);

  /// The call has a graph whose nodes read its parameters and have no hook before them, as under
  /// `create_graph` or vmap. They stay readable until a forward follows a plain backward.
  void keep_readable(const Call& call);
  void begin_forward();
  void begin_plain_backward();

  /// The user's `unshard`: acquires the unit's parameters once more, until `reshard`.
  void unshard(const std::shared_ptr<Unit>& unit);
  void reshard(Unit& unit);
  Units unsharded();

 private:
  using UnitsByNumber = std::map<uint64_t, std::weak_ptr<Unit>>;
  enum class Readable : uint8_t { kNone, kUntilBackward, kUntilForward };

  WeightStore& weights_;
  Registry& registry_;
  UnitsByNumber for_backward_;
  Readable readable_ = Readable::kNone;
  UnitsByNumber unsharded_;
};

}  // namespace shardine::detail
