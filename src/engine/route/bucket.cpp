#include "engine/route/bucket.h"

#include "comm/backends.h"

#include <algorithm>

namespace shardine::detail {
namespace {

bool travels_alone(const Bucket& like, int64_t row_bytes) {
  return like.kind.device.is_cpu() && like.shard_group->form() == Collectives::Form::kOrdered &&
         !like.kind.custom && row_bytes >= kSmallestRowAlone;
}

/// Slots of whole vectors come first, so that kernels find them aligned.
void lay_out(Bucket& bucket) {
  std::ranges::stable_partition(bucket.slots, [&](const Bucket::Slot& slot) {
    return slot.elements.size * c10::elementSize(bucket.kind.dtype) % 16 == 0;
  });
  for (Bucket::Slot& slot : bucket.slots) {
    slot.elements.begin = std::exchange(bucket.row_size, bucket.row_size + slot.elements.size);
  }
}

}  // namespace

std::vector<Bucket> buckets_of(Communicator& communicator, const Site& site,
                               std::span<const std::shared_ptr<Parameter>> parameters,
                               c10::function_ref<Bucket::Item(const Parameter&)> item_of) {
  std::vector<Bucket> buckets;
  std::vector<Bucket> alone;
  for (size_t index = 0; index < parameters.size(); ++index) {
    const auto& [kind, element_size] = item_of(*parameters[index]);
    auto bucket = std::ranges::find(buckets, kind, &Bucket::kind);
    if (bucket == buckets.end()) {
      const Subgroup ranks = kind.mesh.shard_group(kind.mesh.rank());
      bucket = buckets.insert(
          bucket,
          {.kind = kind, .shard_group = communicator.backends().of(site, ranks, kind.device)});
    }
    const int64_t bytes =
        parameters[index]->spec().resharded(kind.mesh.shards()).padded_bytes(element_size);
    Bucket& home =
        travels_alone(*bucket, bytes)
            ? alone.emplace_back(Bucket{.kind = kind, .shard_group = bucket->shard_group})
            : *bucket;
    const int64_t size = bytes / static_cast<int64_t>(c10::elementSize(kind.dtype));
    home.slots.push_back(
        {.parameter = parameters[index], .index = index, .elements = {.size = size}});
  }
  std::erase_if(buckets, [](const Bucket& bucket) { return bucket.slots.empty(); });
  std::ranges::move(alone, std::back_inserter(buckets));
  std::ranges::for_each(buckets, lay_out);
  return buckets;
}

}  // namespace shardine::detail
