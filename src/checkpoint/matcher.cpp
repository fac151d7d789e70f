#include "checkpoint/matcher.h"

#include "checkpoint/rank_values.h"
#include "checkpoint/values.h"
#include "comm/collectives.h"

#include <ATen/MemoryOverlap.h>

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

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 5;
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), kShown); ++i) {
    text += (i > 0 ? ", " : "") + in_quotes(names[i]);
  }
  return names.size() > kShown ? c10::str(text, " and ", names.size() - kShown, " more") : text;
}

bool can_cast(c10::ScalarType from, c10::ScalarType to) {
  // An 8-bit float means nothing without the scale that goes with it.
  const auto is_float = [](c10::ScalarType dtype) {
    return c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
  };
  return from == to || (is_float(from) && is_float(to)) ||
         (c10::isComplexType(from) && c10::isComplexType(to));
}

}  // namespace

void Matcher::match(const Item& item, const StoredItem& stored, Loaded& loaded) {
  try {
    check_kind(item, stored);
    loaded.value = value_for_rank(item, stored, source_.manifest(), group_);
    if (item.kind == kinds::kOptimizer) {
      match_optimizer(item, loaded);
      return;
    }
    if (item.kind == kinds::kModel) {
      match_names(item, loaded);
    }
    match_tensors(item, loaded);
  } catch (const Fault& fault) {
    throw Fault(in_quotes(item.name), " does not fit: ", fault.what());
  }
}

void Matcher::match_names(const Item& item, Loaded& loaded) const {
  if (!loaded.value.is_object() || tensor_in(loaded.value) != nullptr) {
    throw Fault("it is not the state of a model");
  }
  loaded.value.erase("$order");
  const auto identity = [&](const Json& own) {
    return identity_of(item.tensors.at(tensor_in(own)->get<size_t>()));
  };
  std::set<Identity> filled;
  for (const auto& saved : loaded.value.items()) {
    const auto own = item.value.find(saved.key());
    if (own == item.value.end()) {
      loaded.unexpected.push_back(saved.key());
    } else if (tensor_in(*own) != nullptr) {
      if (tensor_in(saved.value()) == nullptr) {
        throw Fault(in_quotes(saved.key()), " is not a tensor");
      }
      filled.insert(identity(*own));
    }
  }
  for (const auto& own : item.value.items()) {
    // One name of a tie is enough.
    if (!loaded.value.contains(own.key()) &&
        (tensor_in(own.value()) == nullptr || !filled.contains(identity(own.value())))) {
      loaded.missing.push_back(own.key());
    }
  }
  if (is_strict_ && !(loaded.missing.empty() && loaded.unexpected.empty())) {
    throw Fault(
        loaded.missing.empty() ? "" : "it lacks " + some_of(loaded.missing),
        loaded.missing.empty() || loaded.unexpected.empty() ? "" : "; ",
        loaded.unexpected.empty() ? "" : "the model here has no " + some_of(loaded.unexpected),
        ". Build the model that was saved, or turn `strict` off");
  }
  for (const std::string& name : loaded.unexpected) {
    loaded.value.erase(name);
  }
}

bool Matcher::fits(const Item& item, size_t index, const std::string& key) const {
  const Shard& shard = item.tensors.at(index);
  if (!is_filled(item) && !is_spread(shard)) {
    return source_.type_of(key).shape == shard.shape();
  }
  check_storable(key, shard, group_);
  const TensorType& saved = source_.type_of(key);
  if (saved.shape != shard.shape() || !can_cast(saved.dtype, shard.local().scalar_type())) {
    throw Fault(in_quotes(key), " is ", saved.text(), " there, and ", whole_type(shard).text(),
                " here");
  }
  if (is_filled(item) && at::has_internal_overlap(shard.local()) == at::MemOverlap::Yes) {
    throw Fault(in_quotes(key), " cannot be written here, since its elements share memory");
  }
  return true;
}

void Matcher::match_tensors(const Item& item, Loaded& loaded) {
  std::map<std::string, size_t> unmatched;
  Json present = item.value;
  UniqueNames own_names;
  each_tensor_in(present, item.name, [&](const Json& index, const std::string& path) {
    unmatched[own_names(path)] = index.get<size_t>();
  });
  UniqueNames saved_names;
  each_tensor_in(loaded.value, item.name, [&](Json& key, const std::string& path) {
    const auto own = unmatched.extract(saved_names(path));
    if (!own || !fits(item, own.mapped(), key)) {
      want(key, item, std::nullopt, loaded);
      return;
    }
    const Identity identity = identity_of(item.tensors[own.mapped()]);
    const auto& text = key.get_ref<const std::string&>();
    const std::string suffix = suffix_of_rank(group_.rank());
    keys_.emplace(identity,
                  text.substr(0, text.size() - (text.ends_with(suffix) ? suffix.size() : 0)));
    want(key, item, own.mapped(), loaded);
    const size_t request = places_.back().request;
    if (is_filled(item) && request_of_.emplace(identity, request).first->second != request) {
      ties_.emplace_back(request_of_[identity], request);
    }
  });
  if (item.kind == kinds::kValue && !unmatched.empty()) {
    throw Fault("it has no tensor for ", in_quotes(unmatched.begin()->first));
  }
}

void Matcher::want(Json& key, const Item& item, std::optional<size_t> like, Loaded& loaded) {
  const Shard* shard = like ? &item.tensors[*like] : nullptr;
  const Range rows = shard != nullptr ? cut_of(*shard).rows(shard->group().rank())
                                      : Range{.size = source_.type_of(key).rows()};
  const auto [found, is_new] = request_indices_.emplace(
      std::tuple(key.get<std::string>(), rows.begin, rows.size), requests_.size());
  if (is_new) {
    requests_.push_back({key, rows});
  }
  places_.push_back({&loaded, loaded.tensors.size(), found->second});
  key = loaded.tensors.size();
  loaded.tensors.push_back({{}, like});
}

void Matcher::read() {
  const std::vector<at::Tensor> tensors = source_.read(requests_);
  for (const auto& [first, second] : ties_) {
    if (bytes_in(tensors[first]) != bytes_in(tensors[second])) {
      throw Fault(source_.path().string(), ": ", in_quotes(requests_[first].key), " and ",
                  in_quotes(requests_[second].key),
                  " differ there, and are tied here: they are one tensor");
    }
  }
  for (const Place& place : places_) {
    place.loaded->tensors[place.tensor].rows = tensors[place.request];
  }
}

}  // namespace shardine::detail
