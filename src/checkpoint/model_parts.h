#pragma once

// Note [Parts of a model]
// Pipeline stages each have a part of one model, under the full model's names. A checkpoint stores
// each rank's own lists of names. A reader joins them, and then takes what its ranks have now.

#include "checkpoint/format/manifest.h"
#include "checkpoint/item.h"
#include "checkpoint/stages.h"

namespace shardine::detail {

/// By the name of a model's item, the names that other ranks have and this one lacks.
using NamesElsewhere = std::map<std::string, std::set<std::string>>;

/// Collective.
NamesElsewhere names_elsewhere(const Stages& stages, const std::vector<Item>& items);

/// One rank's value of a model, with the names that only other ranks have saved.
Json joined_model(Json own, const StoredItem& stored);

/// The keys of the parameters that any rank's optimizers have.
std::set<std::string> keys_of_trained_parameters(const Manifest& manifest);

/// Whether ranks have saved the state of different parameters.
bool is_saved_in_parts(const StoredItem& optimizer);

/// One rank's value of an optimizer, with the parameters of all ranks whose key is `wanted`.
Json optimizer_part(const Json& own, const StoredItem& stored,
                    c10::function_ref<bool(const std::string& key)> wanted);

}  // namespace shardine::detail
