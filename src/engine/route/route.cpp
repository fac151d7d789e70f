#include "engine/route/route.h"

#include "comm/backends.h"
#include "compat/autograd.h"

#include <algorithm>

namespace shardine::detail {
namespace {

struct BackwardOpening {
  bool can_stage = false;
  /// A digest of all that decides which collectives this rank will need.
  uint64_t needs = 0;
  std::string message = {};

  static auto fields(auto& self) { return std::tie(self.can_stage, self.needs, self.message); }
};

uint64_t digest_of_needs(const ParameterList& parameters) {
  std::vector<uint64_t> facts{foresee_labels(), BucketReducer::digest_of_settings(parameters)};
  for (const auto& parameter : parameters) {
    const StoreEntry* entry = parameter->storage().entry();
    facts.push_back(entry != nullptr && entry->is_current_copy ? 1 : 0);
  }
  return hash_of(serialize(facts));
}

}  // namespace

Route::Route(Communicator& communicator, const Registry& registry)
    : communicator_(communicator),
      gather_(communicator, streams_),
      buckets_(communicator, streams_),
      schedule_(communicator, registry, gather_, buckets_),
      gathered_(communicator, streams_, gather_, schedule_),
      shared_(communicator, gathered_) {
  if (auto* transport = dynamic_cast<SharedTransport*>(&communicator.transport())) {
    staged_.emplace(communicator, *transport);
  }
}

bool Route::can_stage(const ParameterList& parameters) const {
  return staged_ && std::ranges::all_of(parameters, [&](const auto& parameter) {
           const ShardSpec& spec = parameter->spec();
           return parameter->device().is_cpu() && !gathered_.needs_others_for(*parameter) &&
                  !parameter->options().custom && !parameter->defers_all_reduce() &&
                  (spec.shape().empty() || spec.mesh().replicas() <= kMostStagedReplicas);
         });
}

bool Route::can_reduce_singly(const ParameterList& parameters) const {
  return can_stage(parameters) ||
         (communicator_.backends().is_ordered_on_host() &&
          std::ranges::all_of(parameters, [](const auto& parameter) {
            return parameter->device().is_cpu() && !parameter->options().custom;
          }));
}

// A rank that waits for staging space cannot come to an agreement or post a collective, so one
// backward either stages all its gradients or none.
std::vector<std::string> Route::choose_reducer(const Site& site, const ParameterList& parameters,
                                               std::string message) {
  buckets_.settle();
  if (staged_) {
    staged_->before_opening();
  }
  BackwardOpening own{.message = std::move(message)};
  own.can_stage = can_stage(parameters);
  own.needs = own.can_stage || communicator_.size() == 1 ? 0 : digest_of_needs(parameters);
  std::vector<BackwardOpening> openings = communicator_.compare(site, own);
  if (staged_) {
    staged_->after_opening();
    if (std::ranges::all_of(openings, &BackwardOpening::can_stage)) {
      reducer_ = &*staged_;
    }
  }
  std::vector<uint64_t> needs;
  std::vector<std::string> messages;
  for (BackwardOpening& opening : openings) {
    needs.push_back(opening.needs);
    messages.push_back(std::move(opening.message));
  }
  const bool are_alike = std::ranges::count(needs, needs[0]) == std::ssize(needs);
  backward_key_ = are_alike ? needs[0] : hash_of(serialize(needs));
  return messages;
}

void Route::begin_reductions(const ParameterList& order) {
  if (!reduces_in_buckets()) {
    return;
  }
  buckets_.expect(order);
  std::vector<uint64_t> facts{backward_key_};
  for (size_t index = 0; index < order.size(); ++index) {
    const bool goes_on = index > 0 && order[index]->has_unit_of(*order[index - 1]);
    facts.insert(facts.end(), {order[index]->id(), goes_on ? 1U : 0U});
  }
  if (communicator_.size() > 1) {
    schedule_.begin(hash_of(serialize(facts)));
  }
}

void Route::expect_latecomers(const ParameterList& order) {
  if (reduces_in_buckets()) {
    buckets_.expect(order);
  }
}

std::vector<std::string> Route::finish(const Site& site, const std::string& message) {
  std::vector<std::string> messages;
  reducer_->finish(site, [&] { messages = schedule_.close(site, message); });
  gather_.finish(site);
  return messages;
}

void Route::serve_after_failure(const Site& site) noexcept {
  try {
    buckets_.give_up();
    gathered_.free_unused();
    try {
      schedule_.post_the_rest(site);
    } catch (const std::exception&) {
      communicator_.await(site, [](Clock::time_point /*deadline*/) { throw; });
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The group is broken, and the other ranks have been told why.
  }
}

void Route::abandon() {
  schedule_.abandon();
  gathered_.drop_partial_shards();  // other ranks may not have got as far
  reducer_->abandon();
  gather_.abandon();
}

void Route::end_backward() {
  reducer_ = &buckets_;
  gathered_.drop_partial_shards();
}

}  // namespace shardine::detail
