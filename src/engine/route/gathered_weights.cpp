#include "engine/route/gathered_weights.h"

#include "comm/collectives.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {

/// What one rank brings to an agreement within a pass.
struct GatheredWeights::Request {
  std::vector<GatherRequest> needed = {};
  std::vector<GatherRequest> next = {};
  MessageReducer::Announcement reductions = {};
  /// Set once the rank has finished the pass.
  std::optional<std::string> closing_message = {};

  static auto fields(auto& self) {
    return std::tie(self.needed, self.next, self.reductions, self.closing_message);
  }
};

void GatheredWeights::place(const Site& site, const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    const at::Device device = parameter->device();
    communicator_.connect_device(site, device);
    streams_.use(device);
    ParameterStorage& storage = parameter->storage();
    const std::optional<CPUOffloadPolicy>& offload = parameter->policy().offload;
    const at::Tensor shard = storage.shard();
    const bool pins = offload && offload->pin_memory && !device.is_cpu() && shard.numel() > 0 &&
                      !shard.is_pinned();
    storage.place(std::make_unique<GatheredEntry>(),
                  pins ? pinned_memory(shard.nbytes(), device) : at::DataPtr());
    if (storage.is_alias()) {
      storage.entry()->memory = storage.shard_bytes();
    } else {
      storage.entry()->store = this;
    }
  }
}

void GatheredWeights::may_free(const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    may_free(parameter);
  }
}

void GatheredWeights::may_free(const std::shared_ptr<Parameter>& parameter) {
  if (GatheredEntry* entry = entry_of(*parameter);
      entry != nullptr && entry->is_present && !std::exchange(entry->may_be_free, true)) {
    may_be_free_.push_back(parameter);
  }
}

void GatheredWeights::free_all_but(const ParameterList& needed, const ParameterList& next) {
  ++all_gathers_;
  for (const ParameterList* some : {&needed, &next}) {
    for (const auto& parameter : *some) {
      if (GatheredEntry* entry = entry_of(*parameter)) {
        entry->needed_in = all_gathers_;
      }
    }
  }
  std::erase_if(may_be_free_, [&](const std::weak_ptr<Parameter>& candidate) {
    const auto parameter = candidate.lock();
    GatheredEntry* entry = parameter ? entry_of(*parameter) : nullptr;
    if (entry == nullptr) {
      return true;
    }
    const bool is_in_use = parameter->unsharded().residency() != Residency::kSharded;
    if (entry->is_current_copy && (is_in_use || entry->needed_in == all_gathers_)) {
      entry->may_be_free = !is_in_use;
      return is_in_use;
    }
    entry->is_current_copy = entry->is_present = entry->may_be_free = false;
    entry->checksum.reset();
    // The other strategies all-gather into the same memory again, unless it may still be in use.
    if (parameter->policy().strategy == Strategy::kFull || entry->ticket != 0) {
      entry->memory.reset();
    }
    return true;
  });
}

std::vector<GatherRequest> GatheredWeights::requests_for(const ParameterList& parameters) {
  std::vector<GatherRequest> requests;
  for (const auto& parameter : parameters) {
    GatheredEntry* entry = entry_of(*parameter);
    if (entry == nullptr || entry->is_current_copy || parameter->id() == 0 ||
        std::exchange(entry->requested_in, all_gathers_) == all_gathers_) {
      continue;
    }
    if (!entry->memory.defined()) {
      entry->memory = new_bytes(parameter->storage().full_size(), parameter->device());
    }
    entry->is_present = true;
    may_free(parameter);
    requests.push_back({.id = parameter->id(),
                        .shards = entry->partial.defined() ? entry->partial_shards
                                                           : parameter->spec().mesh().shards()});
  }
  return requests;
}

void GatheredWeights::all_gather(const Site& site, const ParameterList& needed,
                                 const ParameterList& next) {
  free_all_but(needed, next);
  Request request{.needed = requests_for(needed), .next = requests_for(next)};
  const auto needs_others = [](const GatherRequest& each) { return each.shards > 1; };
  if (std::ranges::any_of(request.needed, needs_others) ||
      std::ranges::any_of(request.next, needs_others) || !reducer_.announcement().empty()) {
    serve(site, std::move(request));
  } else {
    gather_.post(site, {{communicator_.rank(), request.needed}});
    gather_.post(site, {{communicator_.rank(), request.next}});
  }
  for (const auto& parameter : needed) {
    if (GatheredEntry* entry = entry_of(*parameter)) {
      gather_.wait(site, *entry);
    }
  }
  gather_.limit_in_flight();
}

std::vector<GatheredWeights::Request> GatheredWeights::serve(const Site& site, Request own) {
  own.reductions = reducer_.announcement();
  std::vector<Request> requests = communicator_.agree(site, own);
  // Two transfers, so that a unit need not wait for the one that is prefetched behind it.
  for (const auto kind : {&Request::needed, &Request::next}) {
    std::vector<GatherRequests> by_rank;
    by_rank.reserve(requests.size());
    for (const Request& request : requests) {
      by_rank.push_back({static_cast<int>(by_rank.size()), request.*kind});
    }
    gather_.post(site, by_rank);
  }
  std::vector<MessageReducer::Announcement> announcements;
  announcements.reserve(requests.size());
  for (Request& request : requests) {
    announcements.push_back(std::move(request.reductions));
  }
  reducer_.after_agreement(site, announcements);
  return requests;
}

std::vector<std::string> GatheredWeights::serve_until_all_are_done(const Site& site,
                                                                   const std::string& message) {
  std::vector<std::string> messages;
  while (std::ssize(messages) < communicator_.size()) {
    messages.clear();
    for (Request& request : serve(site, {.closing_message = message})) {
      if (request.closing_message) {
        messages.push_back(std::move(*request.closing_message));
      }
    }
  }
  return messages;
}

void GatheredWeights::keep_partly_sharded(const ParameterList& parameters, int shards) {
  const PlainTensorScope plain;
  for (const auto& parameter : parameters) {
    if (GatheredEntry* entry = entry_of(*parameter);
        entry != nullptr && shards < parameter->spec().mesh().shards()) {
      const size_t element_size = parameter->storage().element_size();
      entry->partial =
          part_of(entry->memory, parameter->spec().resharded(shards).bytes(element_size)).clone();
      if (std::exchange(entry->partial_shards, shards) == 0) {
        partly_sharded_.push_back(parameter);
      }
    }
  }
}

void GatheredWeights::drop_partial_shards() {
  for (const auto& member : std::exchange(partly_sharded_, {})) {
    const auto parameter = member.lock();
    if (GatheredEntry* entry = parameter ? entry_of(*parameter) : nullptr) {
      entry->partial.reset();
      entry->partial_shards = 0;
    }
  }
}

void GatheredWeights::abandon() {
  gather_.wait_for_device();
  drop_partial_shards();  // other ranks may not have got as far
}

}  // namespace shardine::detail
