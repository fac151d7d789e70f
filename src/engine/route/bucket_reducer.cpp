#include "engine/route/bucket_reducer.h"

#include "compat/autograd.h"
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

SumTarget BucketReducer::target_of(size_t index, bool has_gradient) {
  Parameter& parameter = *expected_[index];
  if (has_given_up_ || (!has_gradient && communicator_.size() == 1)) {
    return {};
  }
  const bool defers = parameter.defers_all_reduce();
  const bool had_target = !defers && parameter.gradient().has_reduced();
  SumTarget target =
      defers ? parameter.gradient().partial_target() : parameter.gradient().reduced_target();
  has_new_target_[index] = has_new_target_[index] || (defers ? !target.accumulate : !had_target);
  const at::Tensor& handle = parameter.binding().handle();
  must_settle_ = must_settle_ || parameter.options().is_last_backward ||
                 parameter.storage().is_offloaded() || has_gradient_hooks(handle) ||
                 has_post_accumulate_hooks(handle) ||
                 (!defers && !target.accumulate && handle.grad().defined());
  return target;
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
  in_flight_.finish_all_but(0);  // so that one unit's buckets are in use at a time

  std::vector<BucketSum> sums;
  for (Bucket& bucket : buckets_of(communicator_, site, parameters, BucketSum::item_of)) {
    std::vector<at::Tensor> gradients;
    std::vector<SumTarget> targets;
    for (const Bucket::Slot& slot : bucket.slots) {
      const size_t index = range.begin + slot.index;
      gradients.push_back(std::exchange(gradients_[index], {}));
      targets.push_back(target_of(index, gradients.back().defined()));
    }
    sums.emplace_back(communicator_, site, std::move(bucket), std::move(gradients),
                      std::move(targets));
  }
  has_advanced_ = false;

  streams_.wait(Role::kReduce, streams_.mark(Role::kCompute));
  const Streams::Scope scope(streams_, Role::kReduce);
  for (BucketSum& sum : sums) {
    while (sum.advance(site) && !sum.runs_in_background()) {
    }
    if (sum.runs_in_background()) {
      sums_.push_back(std::move(sum));
    } else {
      retire(sum);
    }
  }
}

void BucketReducer::advance_earlier(const Site& site) {
  for (size_t left = sums_.size(); left > 0; --left, sums_.pop_front()) {
    if (sums_.front().advance(site)) {
      sums_.push_back(std::move(sums_.front()));
    }
  }
}

void BucketReducer::retire(BucketSum& sum) {
  Mark end = streams_.mark(Role::kReduce);
  if (sum.has_downloads()) {
    streams_.wait(Role::kCopy, end);
    const Streams::Scope scope(streams_, Role::kCopy);
    sum.download();
    end = downloaded_ = streams_.mark(Role::kCopy);
  }
  in_flight_.add(std::move(end), sum.memory());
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
  in_flight_.add(streams_.mark(Role::kReduce), {});
  settle();
}

void BucketReducer::settle() {
  in_flight_.finish_all_but(0);
  Streams::wait_on_host(std::exchange(downloaded_, nullptr));
}

}  // namespace shardine::detail
