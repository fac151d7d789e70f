#include "checkpoint/load.h"

#include "checkpoint/format/values.h"
#include "checkpoint/generators.h"
#include "checkpoint/matcher.h"
#include "checkpoint/pending_save.h"
#include "checkpoint/reading/opening.h"
#include "checkpoint/weights/weights_files.h"
#include "comm/step_count.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace shardine::detail {
namespace {

StoredItem renamed_weights(const Source& source, const LoadRequest& request) {
  StoredItem weights{.kind = kinds::kModel, .type = {}, .value = Json::object()};
  for (const auto& [name, key] : keys_by_name(source.manifest(), request.rename)) {
    weights.value[name] = {{kTensorTag, key}};
  }
  return weights;
}

const StoredItem& stored_item(const Manifest& manifest, const std::string& name) {
  if (const auto found = manifest.items.find(name); found != manifest.items.end()) {
    return found->second;
  }
  std::string names;
  for (const auto& [other, item] : manifest.items) {
    if (item.kind != kinds::kRandom && names.size() < 300) {
      names += (names.empty() ? "" : ", ") + in_quotes(other);
    }
  }
  throw Fault("it holds no ", in_quotes(name), ", only ", names);
}

std::vector<Loaded> read_items(Source& source, const std::vector<Item>& items,
                               const LoadRequest& request, const NamesElsewhere& elsewhere) {
  const auto is_optimizer = [](const Item& item) { return item.kind == kinds::kOptimizer; };
  const bool wants_random = request.random_state.value_or(std::ranges::any_of(items, is_optimizer));
  const Manifest& manifest = source.manifest();
  Matcher matcher(source, request, elsewhere);
  std::vector<Loaded> loaded(items.size());
  about(source.path(), [&] {
    // Optimizers last, since they go by the keys of their parameters.
    for (const bool optimizers : {false, true}) {
      for (size_t i = 0; i < items.size(); ++i) {
        const Item& item = items[i];
        const bool is_left_out =
            item.kind == kinds::kRandom && (!wants_random || !manifest.items.contains(item.name) ||
                                            request.group.rank() >= manifest.world_size);
        if (is_optimizer(item) != optimizers || is_left_out) {
          continue;
        }
        if (request.rename) {
          matcher.match(item, renamed_weights(source, request), loaded[i]);
        } else {
          matcher.match(item, stored_item(manifest, item.name), loaded[i]);
        }
      }
    }
  });
  matcher.read();
  return loaded;
}

/// See Note [Step counts].
void tell_step_counts(const std::vector<Item>& items, void (StepCount::*note)(const at::Tensor&)) {
  for (const Item& item : items) {
    for (size_t i = 0; item.kind != kinds::kOptimizer && i < item.tensors.size(); ++i) {
      (item.tensors[i].group().communicator().steps().*note)(item.tensors[i].local());
    }
  }
}

}  // namespace

const at::Tensor& Loaded::tensor(const Json& reference) const {
  const Json* index = tensor_in(reference);
  if (index == nullptr) {
    throw Fault("it is of type ", reference.type_name(), ", not a tensor");
  }
  return tensors.at(index->get<size_t>()).rows;
}

UnmatchedNames load_items(const LoadRequest& request) {
  const Stages stages = Stages::of_load(request.group, request.path);
  std::vector<LoadTarget> targets;
  std::vector<Item> items;
  stages.run([&] {
    PendingSave::finish_last();
    targets = request.targets();
    for (LoadTarget& target : targets) {
      items.push_back(std::move(target.item));
    }
    check_names("load", items);
    items.push_back(generators_item(items));
  });
  const NamesElsewhere elsewhere = names_elsewhere(stages, items);
  std::vector<Loaded> loaded;
  const SourceKind kind = request.rename ? SourceKind::kWeights : SourceKind::kCheckpoint;
  const auto read = [&](Source& source) {
    loaded = read_items(source, items, request, elsewhere);
    check_generators(items, loaded.back());
  };
  const auto read_foreign = [&] {
    std::optional<Source> source = request.open_foreign();
    if (source) {
      read(*source);
    }
    return source.has_value();
  };
  const bool is_foreign =
      request.open_foreign && std::ranges::count(stages.share(read_foreign), false) == 0;
  const Path path = is_foreign ? request.path : read_together(stages, request.path, kind, read);
  UnmatchedNames unmatched;
  bool is_committing = false;
  const auto if_interrupted = c10::make_scope_exit([&] {
    if (is_committing && stages.size() > 1) {
      tell_step_counts(items, &StepCount::note_interrupted);
    }
  });
  LoadTransaction::run(stages, path, [&](LoadTransaction& transaction) {
    transaction.on_commit([&] { is_committing = true; });
    transaction.on_commit([&] { restore_generators(items, loaded.back()); });
    for (size_t i = 0; i < targets.size(); ++i) {
      std::ranges::copy(loaded[i].unmatched.missing, std::back_inserter(unmatched.missing));
      std::ranges::copy(loaded[i].unmatched.unexpected, std::back_inserter(unmatched.unexpected));
      targets[i].prepare(std::move(loaded[i]), transaction);
    }
    transaction.on_commit([&] {
      is_committing = false;
      tell_step_counts(items, &StepCount::note_load);
    });
  });
  return unmatched;
}

std::vector<std::string> keys_of_weights(const Group& group, const Path& path) {
  std::vector<std::string> keys;
  open_weights_together(Stages::of_load(group, path), {path}, [&] {
    keys.clear();
    const WeightsFiles files = read_weights_files(path);
    for (const auto& [key, tensor] : files.manifest.tensors) {
      keys.push_back(key);
    }
  });
  return keys;
}

}  // namespace shardine::detail
