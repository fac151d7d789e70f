#include "comm/step_count.h"

#include "comm/header.h"
#include "compat/tensor.h"

#include <algorithm>
#include <numeric>

namespace shardine::detail {
namespace {

std::string describe_steps_apart(std::span<const Header> headers) {
  const auto steps_of = [](const Header& header) { return header.steps.steps; };
  const uint64_t most = steps_of(std::ranges::max(headers, {}, steps_of));
  std::vector<int> ahead;
  std::vector<int> behind;
  std::vector<int> interrupted;
  for (int rank = 0; rank < std::ssize(headers); ++rank) {
    (steps_of(headers[rank]) == most ? ahead : behind).push_back(rank);
    if (headers[rank].steps.unfinished_writes > 0 || headers[rank].steps.is_interrupted) {
      interrupted.push_back(rank);
    }
  }
  if (!interrupted.empty()) {
    return c10::str("an optimizer step or a load stopped half-way on ", name_ranks(interrupted),
                    ", so the ranks hold weights or optimizer state from different steps. Load a "
                    "checkpoint on every rank.");
  }
  return c10::str("ranks are an optimizer step apart: ", name_ranks(behind),
                  " did not complete a step that ", name_ranks(ahead),
                  " did, so their weights no longer belong together. The step failed there, or was "
                  "skipped. Load a checkpoint on every rank. Or repeat the step where it is "
                  "missing, if its gradients are still there and it does not clip them. To go on "
                  "with another model, free this one.");
}

}  // namespace

uint64_t StepCount::watched_writes() const {
  uint64_t writes = 0;
  for (const Watched& watched : watched_) {
    writes += watched.counter.current_version() - watched.version;
  }
  return writes;
}

void StepCount::watch(Tensors tensors, std::vector<Watched>& watched) {
  for (const at::Tensor* tensor : tensors) {
    if (!tensor->is_inference()) {
      const c10::VariableVersion& counter = version_counter_of(*tensor);
      watched.push_back({counter, counter.current_version()});
    }
  }
}

void StepCount::rebase(std::vector<Watched>& watched) {
  for (Watched& each : watched) {
    each.version = each.counter.current_version();
  }
}

void StepCount::begin_step(const at::Tensor& shard, Tensors parameters, Tensors state) {
  const std::scoped_lock lock(mutex_);
  const uint64_t earlier_writes = watched_writes();
  const size_t earlier_tensors = watched_.size();
  watched_.clear();
  watch(parameters, watched_);
  has_gradients_ = !parameters.empty();
  if (has_gradients_) {
    models_[shard.storage().getWeakStorageImpl()] = {.parameters = watched_};
  }
  watch(state, watched_);
  if (earlier_tensors > 0) {
    // A first step makes its state as it goes, and nothing has watched that.
    unfinished_.back() += earlier_writes + (watched_.size() > earlier_tensors ? 1 : 0);
  }
  unfinished_.push_back(0);
}

void StepCount::finish_step() {
  const std::scoped_lock lock(mutex_);
  steps_ += has_gradients_ ? 1 : 0;
  watched_.clear();
  if (!unfinished_.empty()) {
    unfinished_.pop_back();
  }
  for (auto& [shard, model] : models_) {
    if (!model.is_loaded) {
      rebase(model.parameters);
    }
  }
}

void StepCount::note_load(const at::Tensor& shard) {
  const std::scoped_lock lock(mutex_);
  if (const auto found =
          shard.has_storage() ? models_.find(shard.storage().getWeakStorageImpl()) : models_.end();
      found != models_.end()) {
    found->second.is_loaded = true;
  }
}

void StepCount::note_interrupted(const at::Tensor& shard) {
  const std::scoped_lock lock(mutex_);
  if (shard.has_storage()) {
    models_[shard.storage().getWeakStorageImpl()].is_loaded = false;
    is_interrupted_ = true;
  }
}

bool StepCount::matters() const {
  const auto is_written = [](const Watched& each) {
    return each.counter.current_version() != each.version;
  };
  return std::ranges::any_of(models_, [&](const auto& entry) {
    const Model& model = entry.second;
    return !entry.first.expired() &&
           !(model.is_loaded && std::ranges::all_of(model.parameters, is_written));
  });
}

StepCount::Report StepCount::report() const {
  const std::scoped_lock lock(mutex_);
  return {
      .steps = steps_,
      .unfinished_writes = std::reduce(unfinished_.begin(), unfinished_.end(), watched_writes()),
      .is_in_step = !watched_.empty(),
      .is_interrupted = is_interrupted_,
      .matters = matters()};
}

std::optional<std::string> StepCount::compare(std::span<const Header> headers, int rank) {
  const Report& own = headers[rank].steps;
  bool is_level = true;
  bool any_matters = false;
  bool are_all_in_step = true;
  for (const Header& header : headers) {
    is_level = is_level && !header.steps.is_interrupted && header.steps.steps == own.steps &&
               header.steps.unfinished_writes == own.unfinished_writes;
    any_matters = any_matters || header.steps.matters;
    are_all_in_step = are_all_in_step && header.steps.is_in_step;
  }
  if (!is_level && any_matters) {
    // A step that clips may have written more on ranks that have more rows, and is not over yet.
    const bool is_clipping = are_all_in_step && headers[rank].kind == Site::Kind::kGradients;
    return is_clipping ? std::nullopt : std::optional(describe_steps_apart(headers));
  }
  const std::scoped_lock lock(mutex_);
  steps_ -= own.steps;
  is_interrupted_ = false;
  if (is_level && are_all_in_step) {  // it may be the step that makes this call, to clip
    unfinished_ = {0};
    rebase(watched_);
  } else {
    unfinished_.clear();
    watched_.clear();
    models_.clear();
  }
  return std::nullopt;
}

}  // namespace shardine::detail
