#include "engine/pass/kept_units.h"

#include <algorithm>

namespace shardine::detail {

void KeptUnits::keep_for_backward(const Call& call, bool is_on_inner_thread) {
  if (for_backward_.emplace(call.unit->history.number, call.unit).second || is_on_inner_thread) {
    call.unit->history.kept_since = is_on_inner_thread ? 0 : call.begin;
  }
  for (const auto& parameter : call.parameters) {
    parameter->unsharded().keep(Residency::kKeptForBackward);
  }
}

Units KeptUnits::kept_for_backward() const {
  const auto is_kept = [](const auto& parameter) { return parameter->unsharded().is_kept(); };
  Units units;
  for (const auto& [number, entry] : for_backward_) {
    if (auto unit = entry.lock(); unit && std::ranges::all_of(unit->parameters, is_kept)) {
      units.push_back(std::move(unit));
    }
  }
  return units;
}

void KeptUnits::end_backward(const ParameterList& living) {
  weights_.stop_keeping(living, Residency::kKeptForBackward);
  // What is left is of models that other threads train.
  std::erase_if(for_backward_, [](const auto& entry) {
    const auto unit = entry.second.lock();
    return !unit || std::ranges::none_of(unit->parameters, [](const auto& parameter) {
      return parameter->unsharded().residency() == Residency::kKeptForBackward;
    });
  });
}

void KeptUnits::keep_readable(const Call& call) {
  readable_ = Readable::kUntilBackward;
  for (const auto& parameter : call.parameters) {
    parameter->unsharded().keep(Residency::kKeptReadable);
  }
}

void KeptUnits::begin_plain_backward() {
  if (readable_ == Readable::kUntilBackward) {
    readable_ = Readable::kUntilForward;
  }
}

void KeptUnits::begin_forward() {
  if (readable_ == Readable::kUntilForward) {
    readable_ = Readable::kNone;
    weights_.stop_keeping(registry_.living(), Residency::kKeptReadable);
  }
}

void KeptUnits::unshard(const std::shared_ptr<Unit>& unit) {
  unsharded_[unit->history.number] = unit;
  unit->unsharded = unit->parameters;
  for (const auto& parameter : unit->parameters) {
    parameter->unsharded().acquire();
    parameter->binding().expect_gradients();
  }
}

void KeptUnits::reshard(Unit& unit) {
  unsharded_.erase(unit.history.number);
  weights_.release(std::exchange(unit.unsharded, {}).value_or(ParameterList()));
}

Units KeptUnits::unsharded() {
  std::erase_if(unsharded_, [](const auto& entry) { return entry.second.expired(); });
  Units units;
  for (const auto& [number, entry] : unsharded_) {
    if (auto unit = entry.lock()) {
      units.push_back(std::move(unit));
    }
  }
  return units;
}

}  // namespace shardine::detail
