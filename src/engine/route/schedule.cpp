#include "engine/route/schedule.h"

#include "comm/monitor.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>

namespace shardine::detail {

/// A rank asks for the all-gather of some parameters of one unit, among shard groups of this size.
struct GatherRequest {  // NOLINT(misc-use-internal-linkage): `Schedule::Request` holds it
  std::vector<uint64_t> ids = {};
  int shards = 0;

  auto operator<=>(const GatherRequest&) const = default;
  static auto fields(auto& self) { return std::tie(self.ids, self.shards); }
};

namespace {

using StepKind = ScheduleStep::Kind;

std::vector<GatherRequest> requests_for(const ParameterList& parameters) {
  std::vector<GatherRequest> requests;
  const Parameter* last = nullptr;
  for (const auto& parameter : parameters) {
    const int shards = shards_to_gather(*parameter);
    if (last == nullptr || !parameter->has_unit_of(*last) || shards != requests.back().shards) {
      requests.push_back({.shards = shards});
    }
    requests.back().ids.push_back(parameter->id());
    last = parameter.get();
  }
  return requests;
}

}  // namespace

/// What a rank that is done with the pass adds to its requests.
struct Schedule::Closing {
  std::string message = {};
  std::vector<bool> used_steps = {};
  std::map<uint64_t, std::string> lacking = {};  ///< by step
  std::vector<bool> used_gradients = {};

  static auto fields(auto& self) {
    return std::tie(self.message, self.used_steps, self.lacking, self.used_gradients);
  }
};

/// What one rank brings to an agreement within a pass.
struct Schedule::Request {
  std::vector<GatherRequest> needed = {};
  std::vector<GatherRequest> next = {};
  BucketReducer::Announcement reductions = {};
  std::optional<Closing> closing = {};

  static auto fields(auto& self) {
    return std::tie(self.needed, self.next, self.reductions, self.closing);
  }
};

Schedule::Schedule(Communicator& communicator, const Registry& registry, BucketGather& gather,
                   BucketReducer& reducer)
    : communicator_(communicator), registry_(registry), gather_(gather), reducer_(reducer) {
  if (communicator_.has_peers()) {
    communicator_.before_agreement = [this](const Site& site) { before_agreement(site); };
  }
}

Schedule::~Schedule() {
  if (communicator_.has_peers()) {
    communicator_.before_agreement = nullptr;
  }
}

void Schedule::begin(uint64_t key) {
  abandon();
  key_ = key;
  const Steps* known = known_.find(key);
  state_ = known != nullptr ? State::kFollowing : State::kLearning;
  steps_ = known != nullptr ? *known : Steps();
}

void Schedule::abandon() {
  state_ = State::kAsking;
  steps_.clear();
  outcomes_.clear();
  shared_errors_ = communicator_.shared_errors();
}

void Schedule::forget_all() {
  known_.forget_all();
  truncate();
  state_ = State::kAsking;
}

void Schedule::truncate() { steps_.resize(outcomes_.size(), {StepKind::kAgreement}); }

void Schedule::stop_if_failed() {
  if (std::exchange(shared_errors_, communicator_.shared_errors()) != shared_errors_) {
    truncate();
    state_ = State::kAsking;
  }
}

void Schedule::post_next(const Site& site) {
  const ScheduleStep& step = steps_[outcomes_.size()];
  auto outcome = std::make_shared<GatherOutcome>();
  if (!std::exchange(has_begun_step_, true)) {
    communicator_.monitor().note_progress();
  }
  gather_.relay(site);
  if (step.kind == StepKind::kAllGather) {
    gather_.post(site, *step.buckets, outcome);
  } else {
    outcome->is_used = reducer_.holds(step.unit);
    reducer_.post(site, step.unit);
  }
  outcomes_.push_back(std::move(outcome));
  has_begun_step_ = false;
}

bool Schedule::post_as_planned(const Site& site, const ParameterList& needed) {
  stop_if_failed();
  const auto is_missing = [](const auto& each) { return gathered_entry_of(*each)->is_missing(); };
  while (std::ranges::any_of(needed, is_missing)) {
    const auto rest = std::span(steps_).subspan(outcomes_.size());
    const auto found = std::ranges::find_if(rest, [](const ScheduleStep& step) {
      return step.kind == StepKind::kAgreement ||
             (step.kind == StepKind::kAllGather && BucketGather::wants(*step.buckets));
    });
    if (found == rest.end() || found->kind == StepKind::kAgreement) {
      return false;
    }
    for (auto left = found - rest.begin(); left >= 0; --left) {
      post_next(site);
    }
  }
  post_what_is_ready(site);
  return true;
}

void Schedule::post_what_is_ready(const Site& site) {
  stop_if_failed();
  const auto is_ready = [&](const ScheduleStep& step) {
    return step.kind == StepKind::kAllGather
               ? BucketGather::wants(*step.buckets)
               : step.kind == StepKind::kReduction && reducer_.is_offered(step.unit);
  };
  while (outcomes_.size() < steps_.size() && is_ready(steps_[outcomes_.size()])) {
    post_next(site);
  }
}

void Schedule::post_the_rest(const Site& site) {
  stop_if_failed();
  while (outcomes_.size() < steps_.size() &&
         steps_[outcomes_.size()].kind != StepKind::kAgreement) {
    post_next(site);
  }
  gather_.relay(site);
}

void Schedule::before_agreement(const Site& site) {
  if (is_serving_) {
    return;
  }
  post_the_rest(site);
  if (site.kind == Site::Kind::kOffer || state_ == State::kAsking) {
    return;  // the other ranks need not come to an offer
  }
  if (outcomes_.size() == steps_.size()) {
    steps_.push_back({StepKind::kAgreement});
    state_ = state_ == State::kFollowing ? State::kLeft : state_;
  }
  outcomes_.push_back(std::make_shared<GatherOutcome>(GatherOutcome{.is_used = true}));
}

void Schedule::ask_for(const Site& site, const ParameterList& needed, const ParameterList& next) {
  if (!needed.empty() || !next.empty() || reducer_.has_news()) {
    serve(site, {.needed = requests_for(needed), .next = requests_for(next)});
  }
}

std::vector<Schedule::Request> Schedule::serve(const Site& site, Request own) {
  post_the_rest(site);
  own.reductions = reducer_.announce();
  if (own.closing) {
    own.closing = closing(own.closing->message);
  }
  std::vector<Request> requests;
  {
    is_serving_ = true;
    const auto reset = c10::make_scope_exit([&] { is_serving_ = false; });
    requests = communicator_.compare(site, own);
  }
  const bool was_complete = outcomes_.size() == steps_.size();
  truncate();
  append(site, requests);
  if (state_ == State::kFollowing && (!was_complete || outcomes_.size() < steps_.size())) {
    state_ = State::kLeft;
  }
  while (outcomes_.size() < steps_.size()) {
    post_next(site);
  }
  return requests;
}

// In the order in which a rank would post them by itself.
void Schedule::append(const Site& site, const std::vector<Request>& requests) {
  std::set<uint64_t> held;
  uint64_t offered = UINT64_MAX;
  for (size_t rank = 0; rank < requests.size(); ++rank) {
    const BucketReducer::Announcement& theirs = requests[rank].reductions;
    if (theirs.settings != requests[0].reductions.settings) {
      communicator_.refuse(error_text(site.operation, "ranks disagree: rank 0 and rank ", rank,
                                      " would reduce gradients in ",
                                      "different ways. Call set_requires_all_reduce, and set "
                                      "custom collectives, alike on all."));
    }
    held.insert(theirs.held.begin(), theirs.held.end());
    offered = std::min(offered, theirs.offered);
  }
  std::set<GatherRequest> seen;
  const auto append_gathers = [&](std::vector<GatherRequest> Request::* kind) {
    for (const Request& request : requests) {
      for (const GatherRequest& asked : request.*kind) {
        if (!seen.insert(asked).second) {
          continue;
        }
        ParameterList parameters;
        // The other ranks count on this one now.
        communicator_.await(site, [&](Clock::time_point /*deadline*/) {
          std::ranges::transform(asked.ids, std::back_inserter(parameters),
                                 [&](uint64_t id) { return registry_.at(id); });
        });
        steps_.push_back({.kind = StepKind::kAllGather,
                          .buckets = std::make_shared<std::vector<Bucket>>(
                              gather_.buckets_for(site, parameters, asked.shards))});
      }
    }
  };
  append_gathers(&Request::needed);
  for (const uint64_t unit : held) {
    if (unit < offered) {
      steps_.push_back({.kind = StepKind::kReduction, .unit = unit});
    }
  }
  append_gathers(&Request::next);
}

Schedule::Closing Schedule::closing(const std::string& message) const {
  Closing closing{.message = message, .used_gradients = reducer_.used()};
  for (const auto& outcome : outcomes_) {
    if (!outcome->lacking.empty()) {
      closing.lacking[closing.used_steps.size()] = outcome->lacking;
    }
    closing.used_steps.push_back(outcome->is_used);
  }
  return closing;
}

std::vector<bool> Schedule::compare(const Site& site, const std::vector<Closing>& closings) {
  std::vector<bool> used(closings[0].used_steps.size());
  for (const Closing& closing : closings) {
    for (size_t step = 0; step < used.size(); ++step) {
      used[step] = used[step] || closing.used_steps.at(step);
    }
    reducer_.note_used_elsewhere(closing.used_gradients);
  }
  for (size_t rank = 0; rank < closings.size(); ++rank) {
    for (const auto& [step, title] : closings[rank].lacking) {
      if (used[step]) {
        communicator_.refuse(error_text(site.operation, "another rank needs ", title, ", but rank ",
                                        rank, " has moved or ",
                                        "freed it since the forward, or ran that without "
                                        "gradients. Do the same on every rank."));
      }
    }
  }
  used.resize(steps_.size(), true);  // the reductions that the last agreement has added
  return used;
}

std::vector<std::string> Schedule::close(const Site& site, const std::string& message) {
  std::vector<Closing> closings;  // by rank, once all have come to the end
  for (bool is_over = false; !is_over;) {
    std::vector<Request> requests = serve(site, {.closing = Closing{.message = message}});
    closings.clear();
    for (Request& request : requests) {
      if (request.closing) {
        closings.push_back(std::move(*request.closing));
      }
    }
    is_over = closings.size() == requests.size();
  }

  const std::vector<bool> used = compare(site, closings);
  if (state_ == State::kLeft) {
    known_.forget(key_);  // its order is no pass's own, so the next one learns anew
  } else if (state_ != State::kAsking) {
    Steps kept;
    for (size_t step = 0; step < steps_.size(); ++step) {
      if (used[step]) {
        kept.push_back(std::move(steps_[step]));
      }
    }
    known_.remember(key_, std::move(kept));
  }
  abandon();
  std::vector<std::string> messages;
  messages.reserve(closings.size());
  for (Closing& closing : closings) {
    messages.push_back(std::move(closing.message));
  }
  return messages;
}

}  // namespace shardine::detail
