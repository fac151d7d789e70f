#include "engine/route/gathered_weights.h"

#include "comm/collectives.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {

struct GatheredWhole {
  /// The memory is current, or will be once these two are through.
  bool is_current = false;
  uint64_t wished_in = 0;
  uint64_t needed_in = 0;
  bool is_present = false;  ///< it is there or on its way
  bool is_to_check = false;
  bool was_edited = false;  ///< it is in `edited_`
  Transport::Ticket ticket = 0;
  uint64_t work = 0;
  /// After a forward: this rank's part of the whole, cut over `part_shards` ranks.
  at::Tensor part;
  int part_shards = 0;
  bool was_cut = false;  ///< it is in `resharded_`
  at::Tensor checksum;   ///< of the whole as it arrived
  bool is_edited = false;
};

namespace {

// Besides the unit that computes: one that is prefetched, and one that other ranks asked for.
constexpr uint64_t kGathersInFlight = 2;

}  // namespace

void GatheredWeights::place(Parameter& parameter) {
  const std::optional<CPUOffloadPolicy>& offload = parameter.policy().offload;
  const at::Tensor shard = parameter.shard();
  const bool pins = offload && offload->pin_memory && !parameter.device().is_cpu() &&
                    shard.numel() > 0 && !shard.is_pinned();
  parameter.place(pins ? pinned_memory(shard.nbytes(), parameter.device()) : at::DataPtr());
  if (parameter.is_alias()) {
    parameter.memory = parameter.rows();
  } else {
    parameter.gathered = std::make_shared<GatheredWhole>();
  }
}

void GatheredWeights::forget(const Parameter& parameter) {
  if (parameter.gathered) {
    parameter.gathered->is_current = false;
    parameter.gathered->part.reset();
  }
}

void GatheredWeights::may_free(const std::shared_ptr<Parameter>& parameter) {
  if (GatheredWhole* whole = parameter->gathered.get();
      whole != nullptr && whole->is_present && !std::exchange(whole->is_to_check, true)) {
    to_check_.push_back(parameter);
  }
}

void GatheredWeights::free_all_but(const ParameterList& needed, const ParameterList& next) {
  ++fetches_;
  for (const ParameterList* some : {&needed, &next}) {
    for (const auto& parameter : *some) {
      if (parameter->gathered) {
        parameter->gathered->needed_in = fetches_;
      }
    }
  }
  std::erase_if(to_check_, [&](const std::weak_ptr<Parameter>& entry) {
    const auto parameter = entry.lock();
    if (!parameter || !parameter->gathered) {
      return true;
    }
    GatheredWhole& whole = *parameter->gathered;
    const bool is_in_use =
        parameter->is_held() || parameter->is_pinned() || parameter->is_kept || whole.is_edited;
    if (whole.is_current && (is_in_use || whole.needed_in == fetches_)) {
      whole.is_to_check = !is_in_use;
      return is_in_use;
    }
    whole.is_current = whole.is_present = whole.is_to_check = false;
    whole.checksum.reset();
    // The other strategies gather into the same memory again, unless it may still be in use.
    if (parameter->policy().strategy == Strategy::kFull || whole.ticket != 0) {
      parameter->memory.reset();
    }
    return true;
  });
}

std::vector<Wish> GatheredWeights::wish_for(const ParameterList& parameters) {
  std::vector<Wish> wishes;
  for (const auto& parameter : parameters) {
    GatheredWhole* whole = parameter->gathered.get();
    if (whole == nullptr || whole->is_current || parameter->id == 0 ||
        std::exchange(whole->wished_in, fetches_) == fetches_) {
      continue;
    }
    if (!parameter->memory.defined()) {
      parameter->memory = new_bytes(parameter->whole_bytes(), parameter->device());
    }
    whole->is_present = true;
    may_free(parameter);
    wishes.push_back(
        {.id = parameter->id,
         .shards = whole->part.defined() ? whole->part_shards : parameter->spec().mesh().shards()});
  }
  return wishes;
}

bool GatheredWeights::serves(const Wish& wish, int asker) const {
  const RankMesh mesh = registry_.at(wish.id)->spec().mesh().with_shards(wish.shards);
  return mesh.replica_index(asker) == mesh.replica_index(mesh.rank());
}

GatheredWeights::Parts GatheredWeights::prepare_parts(const std::vector<Wishes>& wishes) {
  const int rank = communicator_.rank();
  Parts parts;
  std::vector<std::pair<std::shared_ptr<Parameter>, at::Tensor>> to_convert;
  bool uploads = false;
  for (const auto& [asker, list] : wishes) {
    for (const Wish& wish : list) {
      if (!serves(wish, asker) || parts.contains({wish.id, wish.shards})) {
        continue;
      }
      const auto parameter = registry_.at(wish.id);
      at::Tensor& part = parts[{wish.id, wish.shards}];
      if (wish.shards != parameter->spec().mesh().shards()) {
        part = parameter->gathered->part;
        TORCH_CHECK(part.defined(), "rank ", asker, " ran the forward of ", parameter->title(),
                    " with gradients, and this rank without.");
      } else if (parameter->is_converted()) {
        part = new_bytes(parameter->bytes(rank).size, parameter->device());
        to_convert.emplace_back(parameter, part);
        uploads = uploads || parameter->is_offloaded();
      } else {
        part = parameter->rows();
      }
    }
  }
  if (parts.empty()) {
    return parts;
  }
  const Role first = uploads ? Role::kCopy : Role::kGather;
  streams_.wait(first, streams_.mark(Role::kCompute));
  const Streams::Scope scope(streams_, first);
  for (const auto& [parameter, part] : to_convert) {
    parameter->convert_rows(part);
  }
  if (uploads) {
    uploaded_ = streams_.mark(Role::kCopy);
    streams_.wait(Role::kGather, uploaded_);
  }
  return parts;
}

void GatheredWeights::post(const Site& site, const std::vector<Wishes>& wishes) {
  if (std::ranges::all_of(wishes, [](const Wishes& some) { return some.list.empty(); })) {
    return;
  }
  Parts parts;
  communicator_.await(site, [&](Clock::time_point /*deadline*/) { parts = prepare_parts(wishes); });
  if (parts.empty()) {
    return;
  }
  const Streams::Scope scope(streams_, Role::kGather);
  std::vector<at::Tensor> memory;
  ParameterList arriving;
  ticket_ = communicator_.post(site, [&](Transfer& transfer) {
    for (const auto& [asker, list] : wishes) {
      for (const Wish& wish : list) {
        if (serves(wish, asker)) {
          plan(wish, asker, memory.emplace_back(parts.at({wish.id, wish.shards})), transfer);
        }
        if (asker == communicator_.rank()) {
          memory.push_back(arriving.emplace_back(registry_.at(wish.id))->memory);
        }
      }
    }
  });
  const uint64_t work = in_flight_.add(streams_.mark(Role::kGather), std::move(memory));
  for (const auto& parameter : arriving) {
    parameter->gathered->is_current = true;
    parameter->gathered->ticket = ticket_;
    parameter->gathered->work = work;
  }
}

void GatheredWeights::plan(const Wish& wish, int asker, const at::Tensor& part,
                           Transfer& transfer) const {
  if (asker != communicator_.rank()) {
    transfer.sends.push_back({asker, part});
    return;
  }
  const auto parameter = registry_.at(wish.id);
  const ShardSpec spec = parameter->spec().resharded(wish.shards);
  for (const int owner : spec.shard_group().ranks()) {
    const at::Tensor rows =
        part_of(parameter->memory, spec.bytes(owner, parameter->element_size()));
    if (owner == asker) {
      rows.copy_(part);
    } else {
      transfer.receives.push_back({owner, rows});
    }
  }
}

void GatheredWeights::await(const Site& site, const ParameterList& parameters) {
  for (const auto& parameter : parameters) {
    if (GatheredWhole* whole = parameter->gathered.get(); whole != nullptr) {
      communicator_.wait(site, std::exchange(whole->ticket, 0));
      in_flight_.finish(whole->work);
    }
  }
  in_flight_.finish_all_but(kGathersInFlight);
}

void GatheredWeights::keep_cut(const ParameterList& parameters, int shards) {
  const PlainTensorScope plain;
  for (const auto& parameter : parameters) {
    if (parameter->gathered && shards < parameter->spec().mesh().shards()) {
      const Range own = parameter->spec().resharded(shards).bytes(parameter->element_size());
      parameter->gathered->part = part_of(parameter->memory, own).clone();
      parameter->gathered->part_shards = shards;
      if (!std::exchange(parameter->gathered->was_cut, true)) {
        resharded_.push_back(parameter);
      }
    }
  }
}

void GatheredWeights::finish(const Site& site) {
  communicator_.wait(site, ticket_);
  settle();
}

void GatheredWeights::settle() {
  in_flight_.finish_all_but(0);
  Streams::wait_on_host(std::exchange(uploaded_, nullptr));
}

void GatheredWeights::abandon() {
  settle();
  drop_cuts();  // other ranks may not have got as far
}

void GatheredWeights::drop_cuts() {
  for (const auto& entry : std::exchange(resharded_, {})) {
    if (const auto parameter = entry.lock(); parameter && parameter->gathered) {
      parameter->gathered->part.reset();
      parameter->gathered->was_cut = false;
    }
  }
}

void GatheredWeights::end_pass(bool was_backward) {
  for (const auto& parameter : edited()) {
    parameter->gathered->is_edited = false;
    parameter->is_kept = false;
    forget(*parameter);
  }
  for (const auto& entry : std::exchange(edited_, {})) {
    if (const auto parameter = entry.lock(); parameter && parameter->gathered) {
      parameter->gathered->was_edited = false;
      may_free(parameter);
    }
  }
  if (was_backward) {
    drop_cuts();
  }
  free_all_but({}, {});
}

void GatheredWeights::watch(const ParameterList& parameters, Watch how) {  // NOLINT(*-to-static)
  for (const auto& parameter : parameters) {
    if (parameter->gathered && !parameter->gathered->checksum.defined() &&
        (parameter->device().is_cpu() || how != Watch::kRecomputation)) {
      parameter->gathered->checksum = checksum_of(parameter->memory);
    }
  }
}

void GatheredWeights::inspect(const ParameterList& parameters, Watch how) {
  for (const auto& parameter : parameters) {
    GatheredWhole* whole = parameter->gathered.get();
    if (whole == nullptr || !whole->is_current || !whole->checksum.defined()) {
      continue;
    }
    if (parameter->device().is_cpu() || how == Watch::kUser || parameter->shows_an_edit()) {
      whole->is_edited = !checksum_of(parameter->memory).equal(whole->checksum);
      if (whole->is_edited && !std::exchange(whole->was_edited, true)) {
        edited_.push_back(parameter);
      }
    } else if (how == Watch::kForward) {
      late_edits_.add(parameter->title(), whole->checksum, checksum_of(parameter->memory));
    }
  }
}

bool GatheredWeights::is_edited(const Parameter& parameter) {
  return parameter.gathered && parameter.gathered->is_edited;
}

ParameterList GatheredWeights::edited() {
  ParameterList edited;
  for (const auto& entry : edited_) {
    if (auto parameter = entry.lock(); parameter && is_edited(*parameter)) {
      edited.push_back(std::move(parameter));
    }
  }
  return edited;
}

void GatheredWeights::note_settled(const Parameter& parameter) {
  if (parameter.gathered) {
    parameter.gathered->is_edited = false;
    parameter.gathered->checksum.reset();
  }
}

}  // namespace shardine::detail
