#include "engine/route/pairwise_gather.h"

#include "comm/collectives.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {
namespace {

// Besides the unit that computes: one that is prefetched, and one that other ranks asked for.
constexpr uint64_t kGathersInFlight = 2;

GatheredEntry& gathered_entry_of(const Parameter& parameter) {
  auto* entry = dynamic_cast<GatheredEntry*>(parameter.storage().entry());
  TORCH_CHECK(entry != nullptr, "another rank needs ", parameter.title(),
              ", which this rank has moved since its forward.");
  return *entry;
}

}  // namespace

bool PairwiseGather::serves(const GatherRequest& request, int asker) const {
  const RankMesh mesh = registry_.at(request.id)->spec().mesh().with_shards(request.shards);
  return mesh.replica_index(asker) == mesh.replica_index(mesh.rank());
}

PairwiseGather::Shards PairwiseGather::prepare_shards(const std::vector<GatherRequests>& requests) {
  Shards shards;
  std::vector<std::pair<std::shared_ptr<Parameter>, at::Tensor>> to_convert;
  bool uploads = false;
  for (const auto& [asker, list] : requests) {
    for (const GatherRequest& request : list) {
      if (!serves(request, asker) || shards.contains({request.id, request.shards})) {
        continue;
      }
      const auto parameter = registry_.at(request.id);
      const ParameterStorage& storage = parameter->storage();
      const GatheredEntry& entry = gathered_entry_of(*parameter);
      at::Tensor& shard = shards[{request.id, request.shards}];
      if (request.shards != storage.spec().mesh().shards()) {
        shard = entry.partial;
        TORCH_CHECK(shard.defined(), "rank ", asker, " ran the forward of ", parameter->title(),
                    " with gradients, and this rank without.");
      } else if (storage.is_converted()) {
        shard = new_bytes(storage.spec().bytes(storage.element_size()).size, parameter->device());
        to_convert.emplace_back(parameter, shard);
        uploads = uploads || storage.is_offloaded();
      } else {
        shard = storage.shard_bytes();
      }
    }
  }
  if (shards.empty()) {
    return shards;
  }
  const Role first = uploads ? Role::kCopy : Role::kGather;
  streams_.wait(first, streams_.mark(Role::kCompute));
  const Streams::Scope scope(streams_, first);
  for (const auto& [parameter, shard] : to_convert) {
    parameter->storage().convert_shard(shard);
  }
  if (uploads) {
    uploaded_ = streams_.mark(Role::kCopy);
    streams_.wait(Role::kGather, uploaded_);
  }
  return shards;
}

void PairwiseGather::post(const Site& site, const std::vector<GatherRequests>& requests) {
  if (std::ranges::all_of(requests, [](const GatherRequests& some) { return some.list.empty(); })) {
    return;
  }
  Shards shards;
  communicator_.await(site,
                      [&](Clock::time_point /*deadline*/) { shards = prepare_shards(requests); });
  if (shards.empty()) {
    return;
  }
  const Streams::Scope scope(streams_, Role::kGather);
  std::vector<at::Tensor> in_use;
  ParameterList arriving;
  ticket_ = communicator_.post(site, [&](Transfer& transfer) {
    for (const auto& [asker, list] : requests) {
      for (const GatherRequest& request : list) {
        if (!serves(request, asker)) {
          continue;
        }
        const at::Tensor shard = in_use.emplace_back(shards.at({request.id, request.shards}));
        if (asker == communicator_.rank()) {
          plan_own(request, shard, transfer);
          in_use.push_back(arriving.emplace_back(registry_.at(request.id))->storage().full_bytes());
        } else {
          transfer.sends.push_back({asker, shard});
        }
      }
    }
  });
  const uint64_t work = in_flight_.add(streams_.mark(Role::kGather), std::move(in_use));
  for (const auto& parameter : arriving) {
    GatheredEntry& entry = gathered_entry_of(*parameter);
    entry.is_current_copy = true;
    entry.ticket = ticket_;
    entry.work = work;
  }
}

void PairwiseGather::plan_own(const GatherRequest& request, const at::Tensor& shard,
                              Transfer& transfer) const {
  const auto parameter = registry_.at(request.id);
  const ParameterStorage& storage = parameter->storage();
  const ShardSpec spec = storage.spec().resharded(request.shards);
  for (const int owner : spec.shard_group().ranks()) {
    const at::Tensor part =
        part_of(storage.full_bytes(), spec.bytes(owner, storage.element_size()));
    if (owner == communicator_.rank()) {
      part.copy_(shard);
    } else {
      transfer.receives.push_back({owner, part});
    }
  }
}

void PairwiseGather::wait(const Site& site, GatheredEntry& entry) {
  communicator_.wait(site, std::exchange(entry.ticket, 0));
  in_flight_.finish(entry.work);
}

void PairwiseGather::limit_in_flight() { in_flight_.finish_all_but(kGathersInFlight); }

void PairwiseGather::finish(const Site& site) {
  communicator_.wait(site, ticket_);
  wait_for_device();
}

void PairwiseGather::wait_for_device() {
  in_flight_.finish_all_but(0);
  Streams::wait_on_host(std::exchange(uploaded_, nullptr));
}

}  // namespace shardine::detail
