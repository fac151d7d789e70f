#include "engine/route/route.h"

#include <algorithm>

namespace shardine::detail {
namespace {

struct BackwardOpening {
  bool can_stage = false;
  std::string message = {};

  static auto fields(auto& self) { return std::tie(self.can_stage, self.message); }
};

bool can_stage(const std::shared_ptr<Parameter>& parameter) {
  const ShardSpec& spec = parameter->spec();
  return parameter->device().is_cpu() &&
         (spec.shape().empty() || spec.mesh().replicas() <= kMostStagedReplicas);
}

}  // namespace

Route::Route(Communicator& communicator, const Registry& registry)
    : communicator_(communicator),
      messages_(communicator, streams_),
      gathered_(communicator, registry, streams_, messages_),
      shared_(communicator, gathered_) {
  if (auto* transport = dynamic_cast<SharedTransport*>(&communicator.transport())) {
    staged_.emplace(communicator, *transport);
  }
}

// A rank that waits for staging space cannot come to an agreement, so one backward either stages
// all its gradients or none.
std::vector<std::string> Route::choose_reducer(const Site& site, const ParameterList& parameters,
                                               std::string message) {
  if (staged_) {
    staged_->before_opening();
  }
  std::vector<BackwardOpening> openings = communicator_.agree(
      site, BackwardOpening{.can_stage = staged_ && std::ranges::all_of(parameters, can_stage),
                            .message = std::move(message)});
  if (staged_) {
    staged_->after_opening();
    if (std::ranges::all_of(openings, &BackwardOpening::can_stage)) {
      reducer_ = &*staged_;
    }
  }
  std::vector<std::string> messages;
  messages.reserve(openings.size());
  for (BackwardOpening& opening : openings) {
    messages.push_back(std::move(opening.message));
  }
  return messages;
}

std::vector<std::string> Route::finish(const Site& site, const std::string& message) {
  std::vector<std::string> messages;
  reducer_->finish(site, [&] { messages = gathered_.serve_until_all_are_done(site, message); });
  gathered_.finish(site);
  return messages;
}

void Route::abandon() {
  reducer_->abandon();
  gathered_.abandon();
}

void Route::end_backward() {
  reducer_ = &messages_;
  gathered_.drop_partial_shards();
}

}  // namespace shardine::detail
