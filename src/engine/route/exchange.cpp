#include "engine/route/exchange.h"

#include <algorithm>

namespace shardine::detail {

struct Exchange::Request {
  bool is_through = false;
  std::vector<Wish> needed = {};
  std::vector<Wish> next = {};
  MessageReducer::Announcement announcement = {};
  std::string body = {};

  static auto fields(auto& self) {
    return std::tie(self.is_through, self.needed, self.next, self.announcement, self.body);
  }
};

Exchange::Exchange(Communicator& communicator, const Registry& registry)
    : communicator_(communicator),
      shared_(communicator),
      gathered_(communicator, registry, streams_),
      messages_(communicator, streams_) {
  if (auto* transport = dynamic_cast<SharedTransport*>(&communicator.transport())) {
    staged_.emplace(communicator, *transport);
  }
}

void Exchange::place(const Site& site, const ParameterList& parameters) {
  std::map<std::pair<int, std::vector<int>>, ParameterList> to_share;  // by their mesh
  for (const auto& parameter : parameters) {
    communicator_.connect_device(site, parameter->device());
    streams_.use(parameter->device());
    if (can_share(*parameter)) {
      const RankMesh& mesh = parameter->spec().mesh();
      to_share[{mesh.shards(), mesh.ranks()}].push_back(parameter);
    } else {
      GatheredWeights::place(*parameter);
    }
  }
  for (const auto& [mesh, some] : to_share) {
    shared_.place(site, some);
  }
}

void Exchange::forget_stale(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    if (!parameter->is_held() && !GatheredWeights::is_edited(*parameter)) {
      GatheredWeights::forget(*parameter);
      parameter->is_kept = false;
    }
  }
  may_free(parameters);
}

void Exchange::may_free(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    gathered_.may_free(parameter);
  }
}

// All ranks must decide alike, so every shard group must be on one host.
bool Exchange::can_share(const Parameter& parameter) const {
  const ShardSpec& spec = parameter.spec();
  return !spec.is_replicated() && parameter.device().is_cpu() &&
         std::ranges::all_of(spec.replica_group().ranks(), [&](int rank) {
           return communicator_.shares_memory_among(spec.shard_group(rank).ranks());
         });
}

bool Exchange::can_stage(const Parameter& parameter) {
  const ShardSpec& spec = parameter.spec();
  return parameter.device().is_cpu() &&
         (spec.shape().empty() || spec.mesh().replicas() <= kMostStagedReplicas);
}

std::vector<std::string> Exchange::open_backward(const Site& site, std::string_view body,
                                                 const ParameterList& parameters) {
  // A rank that waits for staging space cannot come to an agreement, so a backward does one or the
  // other.
  is_staging_ = staged_ && std::ranges::all_of(parameters, [&](const auto& parameter) {
                  return can_stage(*parameter);
                });
  if (staged_) {
    staged_->before_opening();
  }
  std::vector<std::string> bodies =
      communicator_.agree(site, join_parts({is_staging_ ? "1" : "", body}));
  if (staged_) {
    staged_->after_opening();
  }
  for (std::string& text : bodies) {
    std::vector<std::string> parts = split_parts(text);
    is_staging_ = is_staging_ && !parts.at(0).empty();
    text = std::move(parts.at(1));
  }
  return bodies;
}

void Exchange::offer(Reduction reduction) {
  if (is_staging_ && staged_) {
    staged_->offer(std::move(reduction));
  } else {
    messages_.offer(std::move(reduction));
  }
}

void Exchange::poll(const Site& site) {
  if (is_staging_ && staged_) {
    staged_->poll(site);
  }
}

void Exchange::fetch(const Site& site, const ParameterList& needed, const ParameterList& next) {
  shared_.note_use(needed);
  if (is_staging_ && staged_) {
    staged_->advance(site);
  }
  gathered_.free_all_but(needed, next);
  Request request{.needed = gathered_.wish_for(needed), .next = gathered_.wish_for(next)};
  const auto needs_others = [](const Wish& wish) { return wish.shards > 1; };
  if (std::ranges::any_of(request.needed, needs_others) ||
      std::ranges::any_of(request.next, needs_others) || !messages_.announcement().empty()) {
    serve(site, std::move(request));
  } else {
    gathered_.post(site, {{communicator_.rank(), request.needed}});
    gathered_.post(site, {{communicator_.rank(), request.next}});
  }
  gathered_.await(site, needed);
}

std::vector<Exchange::Request> Exchange::serve(const Site& site, Request own) {
  own.announcement = messages_.announcement();
  std::vector<Request> requests = communicator_.agree(site, own);
  // Two transfers, so that a unit need not wait for the one that is prefetched behind it.
  for (const auto kind : {&Request::needed, &Request::next}) {
    std::vector<Wishes> wishes;
    wishes.reserve(requests.size());
    for (const Request& request : requests) {
      wishes.push_back({static_cast<int>(wishes.size()), request.*kind});
    }
    gathered_.post(site, wishes);
  }
  std::vector<MessageReducer::Announcement> announcements;
  announcements.reserve(requests.size());
  for (const Request& request : requests) {
    announcements.emplace_back(request.announcement);
  }
  messages_.advance(site, announcements);
  return requests;
}

std::vector<std::string> Exchange::close(const Site& site, std::string_view body) {
  if (is_staging_ && staged_) {
    staged_->finish(site);
  }
  std::vector<Request> requests;
  do {
    requests = serve(site, {.is_through = true, .body = std::string(body)});
  } while (!std::ranges::all_of(requests, &Request::is_through));
  messages_.finish(site);
  gathered_.finish(site);
  std::vector<std::string> bodies;
  bodies.reserve(requests.size());
  for (Request& request : requests) {
    bodies.push_back(std::move(request.body));
  }
  return bodies;
}

void Exchange::abandon() {
  if (staged_) {
    staged_->abandon();
  }
  messages_.abandon();
  gathered_.abandon();
}

void Exchange::inspect(const ParameterList& parameters, Watch how) {
  shared_.note_use(parameters);
  gathered_.inspect(parameters, how);
}

ParameterList Exchange::edited() {
  ParameterList edited = shared_.edited();
  std::ranges::copy(gathered_.edited(), std::back_inserter(edited));
  return edited;
}

void Exchange::note_written(const Parameter& parameter) {
  SharedWeights::publish(parameter);
  GatheredWeights::note_settled(parameter);
}

void Exchange::end_pass(bool was_backward) {
  is_staging_ = false;
  shared_.end_pass();
  gathered_.end_pass(was_backward);
}

}  // namespace shardine::detail
