#include "engine/pass/unshard_pass.h"

#include <c10/util/ScopeExit.h>

namespace shardine::detail {

UnshardPass::UnshardPass(PassContext& context, const std::string& operation, const Unit& unit)
    : Pass(context, Kind::kUnshard,
           {operation, "the " + operation + " of unit '" + unit.name + "'"},
           std::this_thread::get_id()) {}

void UnshardPass::unshard(const std::shared_ptr<Unit>& root, const Units& units, Refresh refresh) {
  takes_buffers_ = true;
  const ParameterList parameters = acquire_for_user(root, units, refresh);
  const auto release = c10::make_scope_exit([&] { context().weights.release(parameters); });
  close();
  EditGuard::watch_shards(parameters);
  for (const auto& unit : units) {
    context().kept.unshard(unit);
  }
}

void UnshardPass::prefetch_and_close(const std::shared_ptr<Unit>& unit, Refresh refresh) {
  prefetch(unit, refresh);
  close();
}

Buffers UnshardPass::before_opening(const std::shared_ptr<Unit>& root,
                                    const ParameterList& /*parameters*/) {
  if (!takes_buffers_ || context().communicator.size() == 1) {
    return {};
  }
  return root->buffer_schedule.due_at_unshard(root->list_buffers());
}

void UnshardPass::open_and_close(const std::shared_ptr<Unit>& root, Refresh refresh) {
  open(root, refresh);
  close();
}

void UnshardPass::reshard_and_close(const Units& units) {
  reshard(units);
  close();
}

std::shared_ptr<Call> UnshardPass::enter(const std::shared_ptr<Unit>& unit, Refresh /*refresh*/) {
  throw Error(error_text("forward", "unit '", unit->name, "' was called during ", site().topic,
                         ". Call it before or after."));
}

}  // namespace shardine::detail
