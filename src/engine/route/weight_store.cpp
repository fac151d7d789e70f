#include "engine/route/weight_store.h"

#include <c10/util/ScopeExit.h>

namespace shardine::detail {

void WeightStore::retain(const ParameterList& parameters, Retention retention) {
  for (const auto& parameter : parameters) {
    if (StoreEntry* entry = parameter->storage().entry()) {
      entry->retention =
          retention == Retention::kNone ? retention : std::max(entry->retention, retention);
    }
  }
  may_free(parameters);
}

void WeightStore::invalidate(const ParameterList& parameters, bool keeps_retained) {
  for (const auto& parameter : parameters) {
    if (parameter->unsharded().residency() != Residency::kAcquired) {
      parameter->unsharded().stop_keeping(Residency::kKeptForBackward);
      if (StoreEntry* entry = parameter->storage().entry();
          entry != nullptr && !(keeps_retained && entry->retention == Retention::kNextPass)) {
        entry->forget_copy();
      }
    }
  }
  may_free(parameters);
}

void WeightStore::acquire(const Site& site, const ParameterList& needed,
                          const ParameterList& next) {
  all_gather(site, needed, next);
  for (const auto& parameter : needed) {
    if (!parameter->storage().has_full_bytes()) {
      throw Error(error_text(site.operation, "the weight ", parameter->title(),
                             " was moved between forward and backward. Move the model before the "
                             "forward."));
    }
  }
  size_t acquired = 0;
  auto undo = c10::make_scope_exit(
      [&] { release({needed.begin(), needed.begin() + static_cast<ptrdiff_t>(acquired)}); });
  for (const auto& parameter : needed) {
    parameter->unsharded().acquire();
    parameter->storage().entry()->retention = Retention::kNone;
    ++acquired;
  }
  for (const auto& parameter : needed) {
    parameter->binding().present();
  }
  undo.release();
}

void WeightStore::release(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    parameter->unsharded().release();
  }
  may_free(parameters);
}

void WeightStore::stop_keeping(const ParameterList& parameters, Residency residency) {
  for (const auto& parameter : parameters) {
    parameter->unsharded().stop_keeping(residency);
  }
  may_free(parameters);
}

}  // namespace shardine::detail
