#include "engine/route/bucket_reducer.h"

#include "compat/leaves.h"
#include "device/activity.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {

BucketReducer::~BucketReducer() {
  try {
    settle();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device is gone already, as it may be at exit.
  }
}

uint64_t BucketReducer::digest_of_settings(const ParameterList& parameters) {
  std::vector<uint64_t> facts;
  for (const auto& parameter : parameters) {
    if (const CustomCollectives* custom = parameter->options().custom.get()) {
      facts.insert(facts.end(), {parameter->id(), custom->reduce_scatter ? 1U : 0U,
                                 custom->all_reduce ? 1U : 0U, custom->after_reduction ? 1U : 0U});
    }
    if (parameter->defers_all_reduce()) {
      facts.push_back(parameter->id());
    }
  }
  return hash_of(serialize(facts));
}

void BucketReducer::expect(ParameterList order) {
  forget();
  expected_ = std::move(order);
  gradients_.resize(expected_.size());
  offered_on_.assign(expected_.size(), std::nullopt);
  used_.resize(expected_.size());
  has_new_target_.resize(expected_.size());
  settings_ = digest_of_settings(expected_);
  for (int64_t index = 0; index < std::ssize(expected_); ++index) {
    if (index == 0 || !expected_[index]->has_unit_of(*expected_[index - 1])) {
      units_.push_back({.begin = index, .size = 0});
    }
    ++units_.back().size;
  }
}

void BucketReducer::forget() {
  expected_.clear();
  gradients_.clear();
  used_.clear();
  has_new_target_.clear();
  units_.clear();
  offered_ = offered_units_ = announced_units_ = first_held_ = settings_ = 0;
  has_given_up_ = has_advanced_ = must_settle_ = false;
}

void BucketReducer::offer(Reduction reduction) {
  used_.at(offered_) = reduction.gradient.defined();
  offered_on_[offered_] = stream_of(reduction.device);
  gradients_[offered_++] = std::move(reduction.gradient);
  if (const Range unit = units_[offered_units_]; std::cmp_equal(unit.begin + unit.size, offered_)) {
    ++offered_units_;
  }
}

bool BucketReducer::holds(size_t unit) const {
  const Range range = units_.at(unit);
  return std::ranges::any_of(std::span(gradients_).subspan(range.begin, range.size),
                             &at::Tensor::defined);
}

// It is asked only about a gradient that this rank had, which it holds until it is posted.
bool BucketReducer::has_summed(size_t offer) const {
  const auto has_it = [&](const auto& sum) {
    const Range unit = units_[sum.first];
    return std::cmp_less_equal(unit.begin, offer) && std::cmp_less(offer, unit.begin + unit.size);
  };
  return !gradients_.at(offer).defined() && std::ranges::none_of(sums_, has_it);
}

BucketReducer::Announcement BucketReducer::announce() {
  Announcement announcement{.settings = settings_, .offered = announced_units_ = offered_units_};
  for (size_t unit = first_held_; unit < offered_units_; ++unit) {
    if (holds(unit)) {
      announcement.held.push_back(unit);
    }
  }
  first_held_ = announcement.held.empty() ? offered_units_ : announcement.held[0];
  return announcement;
}

at::Tensor BucketReducer::take_gradient(size_t index) {
  take_over(offered_on_[index], gradients_[index]);
  return std::exchange(gradients_[index], {});
}

void BucketReducer::note_target(size_t index, bool is_new, bool accumulates) {
  const Parameter& parameter = *expected_[index];
  const at::Tensor& handle = parameter.binding().handle();
  has_new_target_[index] = has_new_target_[index] || is_new;
  must_settle_ = must_settle_ || parameter.options().is_last_backward ||
                 parameter.storage().is_offloaded() || has_gradient_hooks(handle) ||
                 has_post_accumulate_hooks(handle) ||
                 (!parameter.defers_all_reduce() && !accumulates && handle.grad().defined());
}

SumTarget BucketReducer::target_of(size_t index, bool has_gradient) {
  Parameter& parameter = *expected_[index];
  if (has_given_up_ || (!has_gradient && communicator_.size() == 1)) {
    return {};
  }
  const bool defers = parameter.defers_all_reduce();
  const bool had_target = !defers && parameter.gradient().has_reduced();
  SumTarget target =
      defers ? parameter.gradient().partial_target() : parameter.gradient().reduced_target();
  note_target(index, defers ? !target.accumulate : !had_target, target.accumulate);
  return target;
}

void BucketReducer::choose_targets(BucketSum& sum, size_t first,
                                   const std::vector<bool>& has_gradient) {
  const Bucket& bucket = sum.bucket();
  const auto takes_the_sum = [&](const Bucket::Slot& slot) {
    Parameter& parameter = *expected_[first + slot.index];
    return parameter.gradient().takes_any_memory() &&
           parameter.storage().gradient_layout().dtype == bucket.kind.dtype;
  };
  if (!has_given_up_ && !bucket.kind.custom && !bucket.kind.defers_all_reduce &&
      std::ranges::all_of(bucket.slots, takes_the_sum)) {
    const at::Tensor sums = sum.keep_sums(streams_);
    for (const Bucket::Slot& slot : bucket.slots) {
      expected_[first + slot.index]->gradient().keep_as_reduced(part_of(sums, slot.elements));
      note_target(first + slot.index, /*is_new=*/true, /*accumulates=*/false);
    }
    return;
  }
  std::vector<SumTarget> targets;
  targets.reserve(bucket.slots.size());
  for (size_t slot = 0; slot < bucket.slots.size(); ++slot) {
    targets.push_back(target_of(first + bucket.slots[slot].index, has_gradient[slot]));
  }
  sum.deliver_to(std::move(targets), streams_);
}

void BucketReducer::keep_own(size_t index) {
  Parameter& parameter = *expected_[index];
  at::Tensor sum = take_gradient(index);
  if (!sum.defined()) {
    return;
  }
  if (parameter.gradient_scale() != 1) {
    sum = sum.to(parameter.storage().reduce_layout().dtype).mul(parameter.gradient_scale());
  }
  const at::ScalarType dtype = parameter.storage().gradient_layout().dtype;
  if (parameter.gradient().takes_any_memory()) {
    parameter.gradient().keep_as_reduced(sum = sum.to(dtype));
    note_target(index, /*is_new=*/true, /*accumulates=*/false);
  } else if (const SumTarget target = target_of(index, /*has_gradient=*/true); target.accumulate) {
    sum = target.rows.add_(as_term_for(sum, dtype));
  } else {
    sum = target.rows.copy_(sum);
  }
  outputs_.add(streams_.mark(Role::kCompute), {std::move(sum)});
}

void BucketReducer::post(const Site& site, size_t unit) {
  const Range range = units_.at(unit);
  const auto parameters = std::span(expected_).subspan(range.begin, range.size);
  const std::string name = parameters[0]->unit_name();
  const ActivityScope reducing(Activity::kReduce, name);
  const PlainTensorScope plain;
  if (!std::exchange(has_advanced_, true)) {
    advance_earlier(site);
  }
  inputs_.finish();  // so that one unit's buckets are in use at a time

  std::vector<BucketSum> sums;
  for (Bucket& bucket : buckets_of(communicator_, site, parameters, BucketSum::item_of)) {
    const auto is_on_device = [&](const Bucket::Slot& slot) {
      return !parameters[slot.index]->storage().shard_layout().device.is_cpu();
    };
    if (bucket.kind.mesh.size() == 1 && !bucket.kind.custom &&
        std::ranges::all_of(bucket.slots, is_on_device)) {
      std::ranges::for_each(bucket.slots,
                            [&](const auto& slot) { keep_own(range.begin + slot.index); });
      continue;
    }
    std::vector<at::Tensor> gradients;
    std::vector<bool> has_gradient;
    for (const Bucket::Slot& slot : bucket.slots) {
      gradients.push_back(take_gradient(range.begin + slot.index));
      has_gradient.push_back(gradients.back().defined());
    }
    sums.emplace_back(communicator_, site, std::move(bucket), std::move(gradients));
    choose_targets(sums.back(), range.begin, has_gradient);
  }
  has_advanced_ = false;

  if (!sums.empty()) {
    streams_.wait(Role::kReduce, streams_.mark(Role::kCompute));
  }
  const Streams::Scope scope(streams_, Role::kReduce);
  for (BucketSum& sum : sums) {
    start(site, unit, std::move(sum));
  }
  if (std::ranges::any_of(parameters,
                          [](const auto& each) { return each->storage().is_offloaded(); })) {
    downloaded_ = streams_.mark(Role::kReduce);
  }
}

void BucketReducer::start(const Site& site, size_t unit, BucketSum sum) {
  if (sum.runs_in_background()) {
    sum.advance(site);
    sums_.emplace_back(unit, std::move(sum));
    return;
  }
  const auto retire = [&] {
    const Mark end = streams_.mark(Role::kReduce);
    if (std::vector<at::Tensor> input = sum.take_input(); !input.empty()) {
      inputs_.add(end, std::move(input));
    }
    outputs_.add(end, sum.outputs());
  };
  try {
    if (sum.advance(site) && sum.is_done_with_input()) {
      inputs_.add(streams_.mark(Role::kReduce), sum.take_input());
    }
    while (sum.advance(site)) {
    }
  } catch (...) {
    retire();
    throw;
  }
  retire();
}

void BucketReducer::advance_earlier(const Site& site) {
  for (size_t left = sums_.size(); left > 0; --left, sums_.pop_front()) {
    if (sums_.front().second.advance(site)) {
      sums_.push_back(std::move(sums_.front()));
    }
  }
}

void BucketReducer::note_used_elsewhere(const std::vector<bool>& used) {
  for (size_t index = 0; index < used.size(); ++index) {
    used_.at(index) = used_[index] || used[index];
  }
}

void BucketReducer::finish(const Site& site, c10::function_ref<void()> agree) {
  agree();  // posts what is still offered
  if (expected_.empty()) {
    return;
  }
  const PlainTensorScope plain;
  while (!sums_.empty()) {
    const ActivityScope reducing(Activity::kReduce);
    advance_earlier(site);
  }
  if (must_settle_) {
    settle();
  }
  for (size_t index = 0; index < expected_.size(); ++index) {
    if (has_new_target_[index] && !used_[index]) {
      GradientState& gradient = expected_[index]->gradient();
      expected_[index]->defers_all_reduce() ? gradient.discard_partial()
                                            : gradient.discard_reduced();
    }
  }
  forget();
}

void BucketReducer::give_up() {
  has_given_up_ = true;
  std::ranges::fill(gradients_, at::Tensor());
}

void BucketReducer::abandon() {
  sums_.clear();  // a backend keeps its memory for as long as it needs it
  forget();
  outputs_.add(streams_.mark(Role::kReduce), {});
  settle();
}

void BucketReducer::settle() {
  inputs_.finish();
  outputs_.finish();
  Streams::wait_on_host(std::exchange(downloaded_, nullptr));
}

}  // namespace shardine::detail
