#include <shardine/checkpoint.h>

#include "checkpoint/pending_save.h"
#include "checkpoint/reading/held_checkpoint.h"
#include "checkpoint/save.h"
#include "checkpoint/weights/export.h"
#include "checkpoint/weights/pickled_weights.h"
#include "frontend/saving/items.h"
#include "frontend/saving/state_access.h"

namespace shardine {
namespace detail {
namespace {

std::vector<Item> items_of(const State& state) {
  std::vector<Item> items;
  items.reserve(state.size());
  for (const NamedStateful& entry : state) {
    items.push_back(item_of(entry));
  }
  return items;
}

void require_model(const Item& item, const char* operation) {
  if (item.kind != kinds::kModel) {
    throw std::invalid_argument(error_text(operation, "expected a sharded model or a module."));
  }
}

void rename_for_export(Item& model, const ExportOptions& options) {
  if (const auto dtype = options.dtype;
      dtype && (!c10::isFloatingType(*dtype) || c10::elementSize(*dtype) == 1)) {
    throw std::invalid_argument(
        error_text("export", "dtype must be fp16, bf16, fp32 or fp64, got ", *dtype, "."));
  }
  if (!options.rename) {
    return;
  }
  for (const Json old = std::exchange(model.value, Json::object());
       const auto& entry : old.items()) {
    const std::optional<std::string> key = options.rename(entry.key());
    if (key && !model.value.emplace(*key, entry.value()).second) {
      throw Fault("rename gives two tensors the key ", in_quotes(*key));
    }
  }
  if (model.value.empty()) {
    throw Fault("rename leaves out every tensor");
  }
}

SaveRequest save_request(const Path& path, const State& state, const SaveOptions& options) {
  reshard_models(state);
  return {.group = group_to_save(state, options.group, path),
          .path = path,
          .items = [&] { return items_of(state); },
          .keep = options.keep};
}

std::vector<LoadTarget> targets_of(const State& state) {
  std::vector<LoadTarget> targets;
  for (const NamedStateful& entry : state) {
    // A schedule sets learning rates, so it goes first: an optimizer then restores its saved ones.
    const bool is_schedule =
        std::holds_alternative<optim::Schedule*>(StateAccess::target(entry.stateful));
    targets.insert(is_schedule ? targets.begin() : targets.end(), load_target_of(entry));
  }
  return targets;
}

UnmatchedKeys fill_state(const State& state, const LoadRequest& request) {
  reshard_models(state);
  auto [missing, unexpected] = load_items(request);
  for (const auto& [name, stateful] : state) {
    if (const auto* model = std::get_if<ShardedModel>(&StateAccess::target(stateful))) {
      StateAccess::level_buffers(*model);
    }
  }
  return {std::move(missing), std::move(unexpected)};
}

}  // namespace
}  // namespace detail

Stateful without_frozen(const ShardedModel& model) {
  return detail::StateAccess::leaving_out(
      model, [weights = detail::StateAccess::weights_by_name(model)](const std::string& name) {
        const auto found = weights.find(name);
        return found != weights.end() && !found->second.requires_grad();
      });
}

void save(const std::filesystem::path& path, const State& state, const SaveOptions& options) {
  detail::save_items(detail::save_request(path, state, options));
}

Saving async_save(const std::filesystem::path& path, const State& state,
                  const SaveOptions& options) {
  const detail::SaveRequest request = detail::save_request(path, state, options);
  return detail::StateAccess::saving(
      detail::start_saving_items(request, request.group.communicator().twin));
}

Saving::~Saving() {
  if (pending_) {
    pending_->wait_and_print();
  }
}

bool Saving::done() const { return !pending_ || pending_->is_done(); }

void Saving::wait() const {
  if (pending_) {
    pending_->wait();
  }
}

UnmatchedKeys load(const std::filesystem::path& path, const State& state,
                   const LoadOptions& options) {
  return detail::fill_state(state, {.group = detail::group_of_state(state, options.group),
                                    .path = path,
                                    .targets = [&] { return detail::targets_of(state); },
                                    .strict = options.strict,
                                    .random_state = options.random_state});
}

std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& folder) {
  const auto found =
      detail::as_error("latest", [&] { return detail::find_and_hold_latest(folder); });
  return found ? std::optional(found->path) : std::nullopt;
}

UnmatchedKeys load_pretrained(const Stateful& model, const std::filesystem::path& path,
                              const PretrainedOptions& options) {
  const State state{{"model", model}};
  const auto target = [&] {
    std::vector<detail::LoadTarget> targets = detail::targets_of(state);
    detail::require_model(targets[0].item, "load");
    return targets;
  };
  return detail::fill_state(state,
                            {.group = detail::group_of_state(state, options.group),
                             .path = path,
                             .targets = target,
                             .strict = options.strict,
                             .rename =
                                 [&](const std::string& key) {
                                   return options.rename ? options.rename(key) : std::optional(key);
                                 },
                             .open_foreign = [&] { return detail::open_pickled_weights(path); }});
}

void export_model(const Stateful& model, const std::filesystem::path& folder,
                  const ExportOptions& options) {
  const State state{{"model", model}};
  detail::reshard_models(state);
  const auto item = [&] {
    detail::Item described = detail::item_of(state[0]);
    detail::require_model(described, "export");
    detail::rename_for_export(described, options);
    return described;
  };
  detail::export_item(detail::group_of_state(state, options.group), folder, item,
                      {options.max_file_bytes, options.file_stem, options.dtype});
}

}  // namespace shardine
