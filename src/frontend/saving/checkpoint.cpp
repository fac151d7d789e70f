#include <shardine/checkpoint.h>

#include "checkpoint/export.h"
#include "checkpoint/held_checkpoint.h"
#include "checkpoint/pending_save.h"
#include "checkpoint/save.h"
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

Item model_item(const Stateful& model, const char* operation) {
  Item item = item_of({"model", model});
  if (item.kind != kinds::kModel) {
    throw std::invalid_argument(error_text(operation, "expected a sharded model or a module."));
  }
  return item;
}

SaveRequest save_request(const Path& path, const State& state, const SaveOptions& options) {
  reshard_models(state);
  return {.group = group_to_save(state, options.group, path),
          .path = path,
          .items = [&] { return items_of(state); },
          .keep = options.keep};
}

UnmatchedKeys fill_state(const State& state, LoadRequest request) {
  reshard_models(state);
  UnmatchedKeys unmatched;
  std::vector<std::function<void()>> changes;
  request.prepare = [&](std::vector<Loaded> loaded) {
    for (size_t i = 0; i < state.size(); ++i) {
      std::ranges::copy(loaded[i].missing, std::back_inserter(unmatched.missing_keys));
      std::ranges::copy(loaded[i].unexpected, std::back_inserter(unmatched.unexpected_keys));
      // A schedule sets learning rates, which an optimizer that is loaded too has as they were.
      const bool is_schedule =
          std::holds_alternative<optim::Schedule*>(StateAccess::target(state[i].stateful));
      changes.insert(is_schedule ? changes.begin() : changes.end(),
                     prepare_change(state[i], std::move(loaded[i])));
    }
  };
  load_items(request);
  for (const auto& change : changes) {
    change();
  }
  return unmatched;
}

}  // namespace
}  // namespace detail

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
                                    .items = [&] { return detail::items_of(state); },
                                    .prepare = {},
                                    .strict = options.strict,
                                    .random_state = options.random_state});
}

std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& folder) {
  return detail::as_error("latest", [&] { return detail::find_and_hold_latest(folder); });
}

UnmatchedKeys load_pretrained(const Stateful& model, const std::filesystem::path& path,
                              const PretrainedOptions& options) {
  const State state{{"model", model}};
  return detail::fill_state(
      state, {.group = detail::group_of_state(state, options.group),
              .path = path,
              .items = [&] { return std::vector{detail::model_item(model, "load")}; },
              .prepare = {},
              .strict = options.strict,
              .rename =
                  [&](const std::string& key) {
                    return options.rename ? options.rename(key) : std::optional(key);
                  }});
}

void export_model(const Stateful& model, const std::filesystem::path& folder,
                  const ExportOptions& options) {
  const State state{{"model", model}};
  detail::reshard_models(state);
  detail::export_item(detail::group_of_state(state, options.group), folder,
                      [&] { return detail::model_item(model, "export"); },
                      {.max_file_bytes = options.max_file_bytes});
}

}  // namespace shardine
