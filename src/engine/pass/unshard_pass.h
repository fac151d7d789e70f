#pragma once

#include "engine/pass/pass.h"

namespace shardine::detail {

/// The user's `unshard` or `reshard`, outside any forward or backward.
class UnshardPass final : public Pass {
 public:
  /// `operation` is "shard", "unshard" or "reshard".
  UnshardPass(PassContext& context, const std::string& operation, const Unit& unit);

  /// Collective: these units of `root`'s tree stay unsharded after the pass.
  void unshard(const std::shared_ptr<Unit>& root, const Units& units, Refresh refresh);
  /// Collective: starts the unit's all-gather, which the next pass that needs it will find.
  void prefetch_and_close(const std::shared_ptr<Unit>& unit, Refresh refresh);
  /// Collective: only adopts the parameters of its tree.
  void open_and_close(const std::shared_ptr<Unit>& root, Refresh refresh);
  /// Collective: the user's edits go into the shards.
  void reshard_and_close(const Units& units);

  std::shared_ptr<Call> enter(const std::shared_ptr<Unit>& unit, Refresh refresh) override;

 protected:
  Buffers before_opening(const std::shared_ptr<Unit>& root,
                         const ParameterList& parameters) override;

 private:
  bool takes_buffers_ = false;
};

}  // namespace shardine::detail
