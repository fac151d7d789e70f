#include "checkpoint/matcher.h"

#include "checkpoint/format/values.h"
#include "checkpoint/model_fit.h"
#include "checkpoint/rank_values.h"
#include "comm/exchanges.h"
#include "comm/offer.h"
#include "device/memory.h"
#include "sharding/shard_spec.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <algorithm>

namespace shardine::detail {
namespace {

bool is_filled(const Item& item) {
  return item.kind == kinds::kModel || item.kind == kinds::kValue;
}

void check_kind(const Item& item, const StoredItem& stored) {
  const auto is_special = [](const std::string& kind) {
    return kind == kinds::kModel || kind == kinds::kOptimizer || kind == kinds::kScaler ||
           kind == kinds::kSchedule;
  };
  const bool kinds_clash = item.kind != stored.kind && is_special(item.kind) &&
                           (is_special(stored.kind) || item.kind == kinds::kOptimizer);
  const bool types_clash = item.kind == stored.kind && item.type != stored.type &&
                           (item.kind == kinds::kOptimizer || item.kind == kinds::kSchedule);
  if (kinds_clash || types_clash) {
    throw Fault("it was saved from the ", stored.kind, " ", in_quotes(stored.type),
                ", and is to fill the ", item.kind, " ", in_quotes(item.type));
  }
}

/// Old files lack it, and a batch norm's `load_state_dict` then keeps its own.
bool is_batch_count(const Item& item, const std::string& name) {
  constexpr std::string_view kCount = "num_batches_tracked";
  return name.ends_with(kCount) &&
         item.value.contains(name.substr(0, name.size() - kCount.size()) + "running_mean");
}

/// The casts that the load of a checkpoint makes. Any other means that the model is a different
/// one.
bool can_cast(c10::ScalarType from, c10::ScalarType to) {
  return from == to || (is_plain_float(from) && is_plain_float(to)) ||
         (c10::isComplexType(from) && c10::isComplexType(to));
}

}  // namespace

void Matcher::match(const Item& item, const StoredItem& stored, Loaded& loaded) {
  try {
    check_kind(item, stored);
    loaded.value = value_for_rank(item, stored, source_.manifest(), group_);
    if (item.kind == kinds::kOptimizer) {
      match_optimizer(item, stored, loaded);
    } else if (item.kind == kinds::kModel) {
      match_model(item, stored, loaded);
    } else {
      match_tensors(item, item.name, item.value, loaded.value, loaded);
    }
  } catch (const Fault& fault) {
    throw Fault(in_quotes(item.name), " does not fit: ", fault.what());
  }
}

void Matcher::match_optimizer(const Item& item, const StoredItem& stored, Loaded& loaded) {
  const size_t count = c10::sum_integers(item.optimizer.group_sizes);
  for (size_t index = 0; index < count; ++index) {
    check_storable(c10::str("parameter ", index), item.tensors[index], group_);
    if (item.tensors[index].local().is_meta()) {
      throw Fault("its parameters are on the meta device. Load the model alone first");
    }
  }
  const bool is_matched_by_key =
      std::all_of(item.tensors.begin(), item.tensors.begin() + static_cast<ptrdiff_t>(count),
                  [&](const Shard& each) { return keys_.contains(identity_of(each)); });
  if (is_saved_in_parts(stored) && !is_matched_by_key) {
    throw Fault("each pipeline stage saved a part of it. Load it together with its model");
  }
  if (is_saved_in_parts(stored) || (is_matched_by_key && !elsewhere_.empty())) {
    std::set<std::string> own;
    for (const auto& [identity, key] : keys_) {
      own.insert(key);
    }
    loaded.value = optimizer_part(loaded.value, stored,
                                  [&](const std::string& key) { return own.contains(key); });
  }
  loaded.optimizer = decode_optimizer(
      item, std::exchange(loaded.value, {}), source_.manifest(), keys_,
      [&](Json& key, std::optional<size_t> parameter) { want(key, item, parameter, loaded); });
}

void Matcher::match_model(const Item& item, const StoredItem& stored, Loaded& loaded) {
  if (!loaded.value.is_object() || tensor_in(loaded.value) != nullptr) {
    throw Fault("it is not the state of a model");
  }
  // A dict that was saved as a value lists its keys there. A model may have a tensor of that name.
  if (loaded.value.value("$order", Json()).is_array()) {
    loaded.value.erase("$order");
  }
  // A rank that loads alone answers only for what it saved.
  const bool is_alone = group_.size() < launched_world().size();
  const Json joined = joined_model(loaded.value, stored);
  for (const auto& saved : joined.items()) {
    if (!is_alone || item.value.contains(saved.key())) {
      loaded.value.emplace(saved.key(), saved.value());
    }
  }
  if (const auto others = elsewhere_.find(item.name); others != elsewhere_.end()) {
    for (const std::string& name : others->second) {
      loaded.value.erase(name);
    }
  }
  match_names(item, loaded);
  for (const auto& saved : loaded.value.items()) {
    match_tensors(item, item.name + "." + saved.key(), item.value[saved.key()], saved.value(),
                  loaded);
  }
  for (const auto& own : item.value.items()) {
    const Json* index = tensor_in(own.value());
    if (is_pretrained() && index != nullptr && is_batch_count(item, own.key()) &&
        !loaded.value.contains(own.key())) {
      if (const at::Tensor& count = item.tensors[*index].local(); count.is_meta()) {
        const PlainTensorScope plain;
        loaded.tensors.push_back(
            {at::zeros(count.sizes(), count.scalar_type()), index->get<size_t>()});
      }
    }
  }
}

void Matcher::match_names(const Item& item, Loaded& loaded) const {
  const auto shard_at = [&](const Json& own) -> const Shard& {
    return item.tensors.at(tensor_in(own)->get<size_t>());
  };
  ModelFit fit;
  std::set<Identity> filled;
  for (const auto& saved : loaded.value.items()) {
    const auto own = item.value.find(saved.key());
    if (own == item.value.end()) {
      fit.unexpected.push_back(saved.key());
      continue;
    }
    fit.fills_any = true;
    if (tensor_in(*own) != nullptr) {
      const Json* key = tensor_in(saved.value());
      if (key == nullptr) {
        throw Fault(in_quotes(saved.key()), " is not a tensor");
      }
      filled.insert(identity_of(shard_at(*own)));
      if (is_widened(source_.type_of(*key).dtype, shard_at(*own).local().scalar_type())) {
        fit.widened.push_back(saved.key());
      }
    }
  }
  for (const auto& own : item.value.items()) {
    // One name of a tie is enough.
    if (!loaded.value.contains(own.key()) &&
        !(is_pretrained() && is_batch_count(item, own.key())) &&
        (tensor_in(own.value()) == nullptr ||
         !filled.contains(identity_of(shard_at(own.value()))))) {
      fit.missing.push_back(own.key());
    }
  }
  fit.check(request_.strict, request_.may_lack);
  for (const std::string& name : fit.unexpected) {
    loaded.value.erase(name);
  }
  loaded.unmatched = {std::move(fit.missing), std::move(fit.unexpected)};
}

bool Matcher::fits(const Item& item, size_t index, const std::string& key) const {
  const Shard& shard = item.tensors.at(index);
  if (!is_filled(item) && !is_distributed(shard)) {
    return source_.type_of(key).shape == shard.shape();
  }
  check_storable(key, shard, group_);
  const TensorType& saved = source_.type_of(key);
  if (!saved.unsupported.empty()) {
    throw Fault(in_quotes(key), " has the dtype ", in_quotes(saved.unsupported),
                ", which is not supported. Dequantize the weights");
  }
  if (is_pretrained()
          ? !can_fill(saved, full_type(shard))
          : saved.shape != shard.shape() || !can_cast(saved.dtype, shard.local().scalar_type())) {
    throw Fault(in_quotes(key), " is ", saved.text(), " there, and ", full_type(shard).text(),
                " here");
  }
  if (is_filled(item) && at::has_internal_overlap(shard.local()) == at::MemOverlap::Yes) {
    throw Fault(in_quotes(key), " cannot be written here, since its elements share memory");
  }
  return true;
}

void Matcher::match_tensors(const Item& item, const std::string& root, Json present, Json& saved,
                            Loaded& loaded) {
  std::map<std::string, size_t> unmatched;
  UniqueNames own_names;
  each_tensor_in(present, root, [&](const Json& index, const std::string& path) {
    unmatched[own_names(path)] = index.get<size_t>();
  });
  UniqueNames saved_names;
  each_tensor_in(saved, root, [&](Json& key, const std::string& path) {
    const auto own = unmatched.extract(saved_names(path));
    if (!own || !fits(item, own.mapped(), key)) {
      want(key, item, std::nullopt, loaded);
      return;
    }
    const Identity identity = identity_of(item.tensors[own.mapped()]);
    keys_.emplace(identity, without_rank(key));
    want(key, item, own.mapped(), loaded);
    const size_t request = destinations_.back().request;
    if (is_filled(item) && request_of_.emplace(identity, request).first->second != request) {
      ties_.push_back({request_of_[identity], request, full_type(item.tensors[own.mapped()])});
    }
  });
  if (item.kind == kinds::kValue && !unmatched.empty()) {
    throw Fault("it has no tensor for ", in_quotes(unmatched.begin()->first));
  }
}

void Matcher::want(Json& key, const Item& item, std::optional<size_t> like, Loaded& loaded) {
  const Shard* shard = like ? &item.tensors[*like] : nullptr;
  // In a weights file, a scalar or a complex tensor may have one more dimension.
  Box box = Box::all_of(source_.type_of(key).shape);
  if (shard != nullptr) {
    check_own_copy(key, *shard, source_.manifest(), group_);
    const Box own = shard->spec().box();
    std::ranges::copy(own.offsets, box.offsets.begin());
    std::ranges::copy(own.sizes, box.sizes.begin());
  }
  const auto [found, is_new] =
      request_indices_.emplace(std::pair(key.get<std::string>(), box), requests_.size());
  if (is_new) {
    requests_.push_back({key, std::move(box)});
  }
  destinations_.push_back({&loaded, loaded.tensors.size(), found->second});
  if (is_pretrained() && shard != nullptr) {
    destinations_.back().own = full_type(*shard);
  }
  key = loaded.tensors.size();
  loaded.tensors.push_back({{}, like});
}

void Matcher::read() {
  const std::vector<at::Tensor> tensors = source_.read(requests_, group_.rank() == 0);
  const PlainTensorScope plain;
  for (const Tie& tie : ties_) {
    const auto values_of = [&](size_t request) {
      return rows_for(tensors[request], tie.own).to(tie.own.dtype);
    };
    if (bytes_in(values_of(tie.first)) != bytes_in(values_of(tie.second))) {
      throw Fault(source_.path().string(), ": ", in_quotes(requests_[tie.first].key), " and ",
                  in_quotes(requests_[tie.second].key),
                  " differ there, and are tied here: they are one tensor. Untie them in the model");
    }
  }
  for (const Destination& destination : destinations_) {
    const at::Tensor& rows = tensors[destination.request];
    destination.loaded->tensors[destination.tensor].rows =
        destination.own ? rows_for(rows, *destination.own) : rows;
  }
}

}  // namespace shardine::detail
