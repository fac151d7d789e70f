#include "engine/route/gathered_weights.h"

#include "comm/backends.h"
#include "compat/autograd.h"
#include "compat/tensor.h"
#include "device/memory.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>

namespace shardine::detail {
namespace {

/// Only the host can afford to compare values. A write through `.data` changes no version.
bool copy_has_own_shard(const Parameter& parameter, const GatheredEntry& entry) {
  if (!entry.is_current_copy || version_of(parameter.binding().handle()) != entry.version) {
    return false;
  }
  if (!parameter.device().is_cpu()) {
    return true;
  }
  const ParameterStorage& storage = parameter.storage();
  const at::Tensor own = part_of(entry.memory, storage.spec().bytes(storage.element_size()));
  const at::Tensor now = storage.is_converted() ? host_bytes(own.nbytes()) : storage.shard_bytes();
  if (storage.is_converted()) {
    storage.convert_shard(now);
  }
  return own.nbytes() == 0 ||
         std::memcmp(own.const_data_ptr(), now.const_data_ptr(), own.nbytes()) == 0;
}

/// A cast has no transfer to hide. An upload has, but a single rank has no buckets, so there it
/// would raise the peak, unless that is still to come with the gradients.
bool is_worth_prefetching(Parameter& parameter) {
  if (!parameter.spec().is_replicated()) {
    return true;
  }
  return parameter.storage().is_offloaded() &&
         (parameter.spec().mesh().size() > 1 ||
          !(in_backward() || parameter.gradient().has_unreduced()));
}

}  // namespace

void GatheredWeights::place(const Site& site, const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    const at::Device device = parameter->device();
    communicator_.backends().prepare(site, device);
    streams_.use(device);
    ParameterStorage& storage = parameter->storage();
    const std::optional<CPUOffloadPolicy>& offload = parameter->policy().offload;
    const at::Tensor shard = storage.shard();
    const bool pins = offload && offload->pin_memory && !device.is_cpu() &&
                      storage.holds_values() && shard.numel() > 0 && !shard.is_pinned();
    storage.place(std::make_unique<GatheredEntry>(),
                  pins ? pinned_memory(shard.nbytes(), device) : at::DataPtr());
    storage.entry()->is_for_custom = parameter->has_custom_all_gather();
    if (storage.is_alias()) {
      storage.entry()->memory = storage.shard_bytes();
    } else {
      storage.entry()->store = this;
      has_entries_ = true;
    }
  }
}

uint64_t GatheredWeights::check_retained(const Site& site, const ParameterList& parameters) {
  std::vector<uint64_t> current;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const Parameter& parameter = *parameters[index];
    GatheredEntry* entry = entry_of(parameter);
    if (entry == nullptr || entry->retention != Retention::kNextPass) {
      continue;
    }
    if (parameter.device().is_cpu()) {
      gather_.receive(site, *entry);
    }
    const bool is_on_its_way =
        entry->arrival && version_of(parameter.binding().handle()) == entry->version;
    if (is_on_its_way || copy_has_own_shard(parameter, *entry)) {
      current.push_back(index);
    } else {
      entry->retention = Retention::kNone;
    }
  }
  return hash_of(serialize(current));
}

void GatheredWeights::may_free(const ParameterList& parameters) {
  for (size_t index = 0; has_entries_ && index < parameters.size(); ++index) {
    may_free(parameters[index]);
  }
}

void GatheredWeights::may_free(const std::shared_ptr<Parameter>& parameter) {
  if (GatheredEntry* entry = entry_of(*parameter);
      entry != nullptr && !std::exchange(entry->may_be_free, true)) {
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
    if (entry->retention == Retention::kThisPass) {
      retained_for_pass_.push_back(parameter);
    }
    const bool is_in_use = parameter->unsharded().residency() != Residency::kSharded ||
                           entry->retention != Retention::kNone;
    if (!entry->is_missing() && (is_in_use || entry->needed_in == all_gathers_)) {
      entry->may_be_free = !is_in_use;
      return is_in_use;
    }
    entry->is_current_copy = entry->may_be_free = false;
    entry->arrival.reset();
    entry->checksum.reset();
    // The other strategies all-gather into the same memory again.
    if (parameter->policy().strategy == Strategy::kFull) {
      share_memory_of(entry->stream, std::exchange(entry->memory, {}));
    }
    return true;
  });
}

void GatheredWeights::end_pass() noexcept {
  free_unused();
  for (const auto& member : std::exchange(retained_for_pass_, {})) {
    const auto parameter = member.lock();
    if (GatheredEntry* entry = parameter ? entry_of(*parameter) : nullptr;
        entry != nullptr && entry->retention == Retention::kThisPass) {
      entry->retention = Retention::kNone;
      may_free(parameter);
    }
  }
  free_unused();
}

ParameterList GatheredWeights::missing_of(const ParameterList& parameters) const {
  ParameterList missing;
  for (const auto& parameter : parameters) {
    if (const GatheredEntry* entry = entry_of(*parameter);
        entry != nullptr && entry->is_missing() && parameter->id() != 0) {
      missing.push_back(parameter);
    }
  }
  return missing;
}

void GatheredWeights::demand(const ParameterList& parameters, GatheredEntry::Demand demand) {
  for (const auto& parameter : parameters) {
    if (GatheredEntry* entry = entry_of(*parameter)) {
      entry->demand =
          demand == GatheredEntry::Demand::kNone ? demand : std::max(entry->demand, demand);
      may_free(parameter);
    }
  }
}

void GatheredWeights::make_own_copies(const Site& site, ParameterList& missing) {
  std::vector<Bucket> buckets;
  std::erase_if(missing, [&](const auto& parameter) {
    if (parameter->spec().is_replicated()) {
      buckets.push_back(gather_.buckets_for(site, {parameter}, 1)[0]);
    }
    return parameter->spec().is_replicated();
  });
  if (!buckets.empty()) {
    gather_.post(site, buckets, std::make_shared<GatherOutcome>());
  }
}

void GatheredWeights::all_gather(const Site& site, const ParameterList& needed,
                                 const ParameterList& next) {
  using Demand = GatheredEntry::Demand;
  if (!has_entries_) {  // gradients may travel in buckets all the same
    schedule_.is_followed() ? schedule_.post_what_is_ready(site) : schedule_.ask_for(site, {}, {});
    return;
  }
  free_all_but(needed, next);
  if (communicator_.size() == 1) {  // there a reduction frees memory, and delays no transfer
    schedule_.ask_for(site, {}, {});
  }
  ParameterList missing = missing_of(needed);
  ParameterList coming = missing_of(next);
  std::erase_if(coming, [](const auto& parameter) { return !is_worth_prefetching(*parameter); });
  const auto end_demand = c10::make_scope_exit([&] {
    demand(needed, Demand::kNone);
    demand(next, Demand::kNone);
  });
  demand(needed, Demand::kNow);
  make_own_copies(site, missing);
  // The bucket of `needed` is freed before that of `next` is allocated, unless ranks must ask.
  if (!schedule_.post_as_planned(site, missing) || !schedule_.is_followed()) {
    demand(coming, Demand::kNext);
    make_own_copies(site, coming = missing_of(coming));
    schedule_.ask_for(site, missing_of(missing), coming);
  }
  for (const auto& parameter : needed) {
    if (GatheredEntry* entry = entry_of(*parameter)) {
      gather_.receive(site, *entry);
    }
  }
  demand(coming = missing_of(coming), Demand::kNext);
  make_own_copies(site, coming);
  schedule_.post_what_is_ready(site);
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

}  // namespace shardine::detail
