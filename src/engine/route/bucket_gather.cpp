#include "engine/route/bucket_gather.h"

#include "compat/autograd.h"
#include "compat/foreach.h"
#include "compat/tensor.h"
#include "device/memory.h"
#include "device/uploads.h"

#include <ATen/ops/split_with_sizes_copy.h>

#include <algorithm>

namespace shardine::detail {

/// The all-gather of one bucket.
struct Arrival {
  Bucket bucket;
  at::Tensor rows;
  ProgramStream owner;  ///< of `rows`
  /// `rows` becomes the copy of the bucket's only parameter.
  bool is_in_place = false;
  std::vector<at::Tensor> sources = {};
  std::shared_ptr<GatherOutcome> outcome = {};
  Work work = {};
  Mark end = {};
};

namespace {

Bucket::Item item_to_gather(const Parameter& parameter, int shards) {
  const Layout& layout = parameter.storage().full_layout();
  // Every backend knows these dtypes, and bytes.
  const bool is_common = at::isFloatingType(layout.dtype) && can_sum(layout.dtype);
  return {.kind = {.dtype = is_common ? layout.dtype : at::kByte,
                   .device = layout.device,
                   .mesh = parameter.spec().mesh().with_shards(shards),
                   .custom = parameter.has_custom_all_gather() && shards > 1 &&
                                     shards == parameter.spec().mesh().shards()
                                 ? parameter.options().custom
                                 : nullptr},
          .element_size = parameter.storage().element_size()};
}

/// Null if this rank has freed or moved the parameter.
GatheredEntry* entry_in(const Bucket::Slot& slot) {
  const auto parameter = slot.parameter.lock();
  return parameter ? gathered_entry_of(*parameter) : nullptr;
}

bool is_wanted(const Bucket& bucket, const Bucket::Slot& slot) {
  const GatheredEntry* entry = entry_in(slot);
  return entry != nullptr && entry->demand != GatheredEntry::Demand::kNone && entry->is_missing() &&
         shards_to_gather(*slot.parameter.lock()) == bucket.kind.mesh.shards();
}

/// Memory for a copy with its padding: that of the last one, if the entry has kept it.
at::Tensor memory_for(GatheredEntry& entry, const Bucket& bucket, const Bucket::Slot& slot) {
  const int64_t numel = slot.elements.size * bucket.shard_group->size();
  const at::Tensor kept = std::exchange(entry.memory, {});
  if (!kept.defined() || kept.use_count() > 1 || entry.stream != stream_of(bucket.kind.device) ||
      kept.storage().nbytes() < numel * c10::elementSize(bucket.kind.dtype)) {
    return new_flat(numel, bucket.kind.dtype, bucket.kind.device);
  }
  return tensor_on(kept.storage(), {numel}, {1}, bucket.kind.dtype);
}

/// On an accelerator, for `EditGuard`: queues the checksums of what arrives, on the current stream.
void take_checksums(const std::vector<std::shared_ptr<Arrival>>& arrivals) {
  std::vector<GatheredEntry*> entries;
  std::vector<ByteRows> all;
  for (const auto& arrival : arrivals) {
    const Bucket& bucket = arrival->bucket;
    const int64_t width = arrival->rows.element_size();
    for (const Bucket::Slot& slot : bucket.slots) {
      GatheredEntry* entry = entry_in(slot);
      if (entry == nullptr || entry->arrival != arrival || bucket.kind.device.is_cpu() ||
          (in_backward() && !entry->is_checked_in_backward)) {
        continue;
      }
      entries.push_back(entry);
      all.push_back(
          {.matrix = tensor_on(arrival->rows.storage(),
                               {bucket.shard_group->size(), slot.elements.size * width},
                               {bucket.row_size * width, 1}, at::kByte,
                               (arrival->rows.storage_offset() + slot.elements.begin) * width),
           .size = static_cast<int64_t>(slot.parameter.lock()->storage().full_size())});
    }
  }
  const std::vector<Checksum> checksums = start_checksums(all);
  for (size_t index = 0; index < entries.size(); ++index) {
    entries[index]->checksum = checksums[index];
  }
}

}  // namespace

GatheredEntry* gathered_entry_of(const Parameter& parameter) {
  StoreEntry* entry = parameter.storage().entry();
  return entry != nullptr && entry->store != nullptr ? dynamic_cast<GatheredEntry*>(entry)
                                                     : nullptr;
}

int shards_to_gather(const Parameter& parameter) {
  const GatheredEntry& entry = *gathered_entry_of(parameter);
  return entry.partial.defined() ? entry.partial_shards : parameter.spec().mesh().shards();
}

BucketGather::~BucketGather() {
  try {
    abandon();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device is gone already, as it may be at exit.
  }
}

std::vector<Bucket> BucketGather::buckets_for(const Site& site, const ParameterList& parameters,
                                              int shards) {
  return buckets_of(communicator_, site, parameters,
                    [&](const Parameter& parameter) { return item_to_gather(parameter, shards); });
}

bool BucketGather::wants(const std::vector<Bucket>& buckets) {
  return std::ranges::any_of(buckets, [](const Bucket& bucket) {
    return std::ranges::any_of(bucket.slots,
                               [&](const Bucket::Slot& slot) { return is_wanted(bucket, slot); });
  });
}

std::shared_ptr<Arrival> BucketGather::allocate(const Bucket& bucket) {
  auto arrival = std::make_shared<Arrival>(
      Arrival{.bucket = bucket, .rows = {}, .owner = stream_of(bucket.kind.device)});
  const Bucket::Slot& first = bucket.slots[0];
  auto& custom = arrival->bucket.kind.custom;
  if (const auto parameter = custom ? first.parameter.lock() : nullptr;
      parameter && parameter->has_custom_all_gather()) {
    custom = parameter->options().custom;  // the user may have replaced it since
  }
  if (custom) {
    arrival->rows =
        custom->allocate_for_all_gather(bucket.numel(), bucket.kind.dtype, bucket.kind.device);
  } else if (bucket.slots.size() == 1 && is_wanted(bucket, first)) {
    arrival->rows = memory_for(*entry_in(first), bucket, first);
    arrival->is_in_place = true;
  } else {
    arrival->rows = new_flat(bucket.numel(), bucket.kind.dtype, bucket.kind.device);
  }
  return arrival;
}

void BucketGather::post(const Site& site, const std::vector<Bucket>& buckets,
                        const std::shared_ptr<GatherOutcome>& outcome) {
  const PlainTensorScope plain;
  make_room(site);
  std::vector<std::shared_ptr<Arrival>> arrivals;
  bool uploads = false;
  for (const Bucket& bucket : buckets) {
    arrivals.push_back(allocate(bucket));
    arrivals.back()->outcome = outcome;
    for (const Bucket::Slot& slot : bucket.slots) {
      if (const auto parameter = slot.parameter.lock();
          parameter && parameter->storage().is_offloaded()) {
        uploads = true;
        hides_writes_ = hides_writes_ || !parameter->options().awaits_uploads;
      }
    }
  }
  in_flight_.insert(in_flight_.end(), arrivals.begin(), arrivals.end());
  const Role first = uploads ? Role::kCopy : Role::kGather;
  streams_.wait(first, streams_.mark(Role::kCompute));
  communicator_.await(site, [&](Clock::time_point /*deadline*/) {
    const Streams::Scope scope(streams_, first);
    std::ranges::for_each(arrivals, [&](const auto& arrival) { copy_in(*arrival); });
  });
  copied_in_ = streams_.mark(first);
  if (uploads) {
    uploaded_ = copied_in_;
    streams_.wait(Role::kGather, uploaded_);
  }
  const Streams::Scope scope(streams_, Role::kGather);
  for (const auto& arrival : arrivals) {
    start(site, *arrival);
    for (const Bucket::Slot& slot : arrival->bucket.slots) {
      if (is_wanted(arrival->bucket, slot)) {
        entry_in(slot)->arrival = arrival;
        entry_in(slot)->checksum.reset();
        entry_in(slot)->version = version_of(slot.parameter.lock()->binding().handle());
      }
    }
  }
  communicator_.await(site, [&](Clock::time_point /*deadline*/) { take_checksums(arrivals); });
  const Mark end = streams_.mark(Role::kGather);
  std::ranges::for_each(arrivals, [&](const auto& arrival) { arrival->end = end; });
}

void BucketGather::copy_in(Arrival& arrival) {
  const Bucket& bucket = arrival.bucket;
  const at::Tensor own = bucket.shard_group->own_row(arrival.rows);
  std::vector<at::Tensor> targets;
  for (const Bucket::Slot& slot : bucket.slots) {
    const auto parameter = slot.parameter.lock();
    const GatheredEntry* entry = entry_in(slot);
    const int shards = bucket.kind.mesh.shards();
    const bool is_partial = parameter && shards != parameter->spec().mesh().shards();
    if (entry == nullptr || (is_partial && shards_to_gather(*parameter) != shards)) {
      arrival.outcome->lacking = parameter ? parameter->title() : "a weight";
      part_of(own, slot.elements).zero_();
      continue;
    }
    const ParameterStorage& storage = parameter->storage();
    const Range held = storage.spec().resharded(shards).bytes(storage.element_size());
    const at::Tensor bytes = part_of(bytes_of(part_of(own, slot.elements)), {.size = held.size});
    if (held.size == 0) {
      continue;
    }
    if (!is_partial && storage.is_offloaded()) {
      storage.convert_shard(bytes);
    } else if (!is_partial && storage.is_converted()) {
      targets.push_back(elements_of(bytes, storage.full_layout().dtype));
      arrival.sources.push_back(elements_of(storage.shard_bytes(), storage.shard_layout().dtype));
    } else {
      targets.push_back(elements_of(bytes, bucket.kind.dtype));
      arrival.sources.push_back(
          elements_of(is_partial ? entry->partial : storage.shard_bytes(), bucket.kind.dtype));
    }
  }
  if (!targets.empty()) {
    foreach_copy_(targets, arrival.sources);
  }
}

void BucketGather::start(const Site& site, Arrival& arrival) const {
  const Bucket& bucket = arrival.bucket;
  if (bucket.kind.custom) {
    communicator_.await(site, [&](Clock::time_point /*deadline*/) {
      bucket.kind.custom->all_gather(arrival.rows, bucket.shard_group->own_row(arrival.rows));
    });
  } else {
    arrival.work = bucket.shard_group->all_gather(site, arrival.rows);
  }
}

void BucketGather::relay(const Site& site) {
  for (const auto& arrival : in_flight_) {
    arrival->work.relay(site);
  }
}

void BucketGather::complete(const Site& site, Arrival& arrival) const {
  // Second stages are posted in the order of their all-gathers, whichever is needed first.
  for (size_t index = 0; in_flight_[index].get() != &arrival; ++index) {
    in_flight_[index]->work.relay(site);
  }
  arrival.work.wait(site);
  await_on_stream(arrival);
}

void BucketGather::await_on_stream(Arrival& arrival) const {
  streams_.wait(Role::kCompute, std::exchange(arrival.end, nullptr));
  share_memory_of(arrival.owner, arrival.rows);
  share_memory_of(arrival.owner, arrival.sources);
}

void BucketGather::receive(const Site& site, GatheredEntry& entry) {
  if (entry.arrival) {
    copy_out(site, std::shared_ptr(entry.arrival));
  }
  take_over(entry.stream, entry.memory);
}

void BucketGather::copy_out(const Site& site, const std::shared_ptr<Arrival>& arrival) {
  const PlainTensorScope plain;
  const Bucket& bucket = arrival->bucket;
  const int64_t ranks = bucket.shard_group->size();
  std::vector<int64_t> sizes;
  std::vector<at::Tensor> copies;
  for (const Bucket::Slot& slot : bucket.slots) {
    GatheredEntry* entry = entry_in(slot);
    sizes.push_back(slot.elements.size);
    if (arrival->is_in_place) {
      copies.push_back(arrival->rows);
    } else if (entry != nullptr && entry->arrival == arrival) {
      copies.push_back(memory_for(*entry, bucket, slot));
    } else {
      copies.push_back(new_flat(slot.elements.size * ranks, bucket.kind.dtype, bucket.kind.device));
    }
  }
  complete(site, *arrival);
  const auto as_matrix = [&](const at::Tensor& flat) {
    const int64_t row = flat.numel() / ranks;
    return tensor_on(flat.storage(), {ranks, row}, {row, 1}, flat.scalar_type(),
                     flat.storage_offset());
  };
  if (!arrival->is_in_place && bucket.row_size > 0) {
    std::vector<at::Tensor> matrices(copies.size());
    std::ranges::transform(copies, matrices.begin(), as_matrix);
    at::split_with_sizes_copy_out(matrices, as_matrix(arrival->rows), sizes, /*dim=*/1);
  }
  for (size_t index = 0; index < copies.size(); ++index) {
    if (GatheredEntry* entry = entry_in(bucket.slots[index]);
        entry != nullptr && entry->arrival == arrival) {
      const auto bytes = bucket.slots[index].parameter.lock()->storage().full_size();
      entry->memory = part_of(bytes_of(copies[index]), {.size = static_cast<int64_t>(bytes)});
      entry->is_current_copy = true;
      entry->stream = stream_of(bucket.kind.device);
      entry->arrival.reset();
    }
  }
  arrival->outcome->is_used = true;
  std::erase(in_flight_, arrival);
}

void BucketGather::make_room(const Site& site) {
  const auto is_needed_now = [](const std::shared_ptr<Arrival>& arrival) {
    return std::ranges::any_of(arrival->bucket.slots, [&](const Bucket::Slot& slot) {
      const GatheredEntry* entry = entry_in(slot);
      return entry != nullptr && entry->arrival == arrival &&
             entry->demand == GatheredEntry::Demand::kNow;
    });
  };
  for (size_t index = 0; index < in_flight_.size();) {
    const std::shared_ptr<Arrival>& arrival = in_flight_[index];
    if (arrival->outcome == in_flight_.back()->outcome) {
      return;
    }
    if (arrival.use_count() == 1) {  // it was for other ranks, or a wrong guess
      complete(site, *arrival);
      in_flight_.erase(in_flight_.begin() + static_cast<ptrdiff_t>(index));
    } else if (is_needed_now(arrival)) {
      copy_out(site, std::shared_ptr(arrival));
    } else {
      ++index;
    }
  }
}

void BucketGather::finish(const Site& site) {
  for (const auto& arrival : std::deque(in_flight_)) {
    bool is_retained = false;
    for (const Bucket::Slot& slot : arrival->bucket.slots) {
      if (GatheredEntry* entry = entry_in(slot); entry != nullptr && entry->arrival == arrival) {
        is_retained = is_retained || entry->retention == Retention::kNextPass;
        entry->arrival = entry->retention == Retention::kNextPass ? arrival : nullptr;
      }
    }
    if (!is_retained) {
      complete(site, *arrival);
      std::erase(in_flight_, arrival);
    }
  }
  streams_.wait(Role::kCompute, in_flight_.empty() ? nullptr : copied_in_);
  if (site.kind == Site::Kind::kForward && c10::GradMode::is_enabled() && !hides_writes_) {
    note_uploads(uploaded_);
  } else {
    hides_writes_ = false;
    Streams::wait_on_host(std::exchange(uploaded_, nullptr));
  }
}

void BucketGather::drop_unwanted() {
  std::erase_if(in_flight_, [&](const std::shared_ptr<Arrival>& arrival) {
    const bool is_unwanted = arrival.use_count() == 1 && !arrival->rows.is_cpu();
    if (is_unwanted) {
      await_on_stream(*arrival);
    }
    return is_unwanted;
  });
}

void BucketGather::abandon() {
  for (const auto& arrival : in_flight_) {
    arrival->work = {};  // its backend keeps the memory for as long as it needs it
    for (const Bucket::Slot& slot : arrival->bucket.slots) {
      if (GatheredEntry* entry = entry_in(slot); entry != nullptr && entry->arrival == arrival) {
        entry->arrival.reset();
      }
    }
  }
  finish({});
}

}  // namespace shardine::detail
