#include "checkpoint/reading/opening.h"

#include "checkpoint/reading/change_watch.h"
#include "checkpoint/reading/held_checkpoint.h"
#include "checkpoint/weights/folder_writer.h"
#include "checkpoint/weights/weights_files.h"

namespace shardine::detail {
namespace {

Fault absence_of(Store& store, const Path& path, const Contents& contents) {
  const Path previous = path.string() + ".previous";
  if (!contents.has_files_of_others && Contents::of(store, previous).has_checkpoint()) {
    return Fault("there is no checkpoint at ", path.string(), ", but there is one at ",
                 previous.string(), ". If a killed save has left it, load it by that path");
  }
  if (!contents.exists) {
    return Fault(path.string(), " does not exist");
  }
  if (contents.is_folder && store.status(path / ".metadata")) {
    return Fault(path.string(), " is a checkpoint of torch.distributed.checkpoint, which only ",
                 "Python's shardine.load opens");
  }
  if (path.extension() == ".safetensors" || (contents.is_folder && find_weights(path))) {
    return Fault(path.string(), " holds weights and is no checkpoint. Use load_pretrained");
  }
  if (!contents.staged.empty()) {
    return Fault(path.string(),
                 " is not a checkpoint: no save to it has finished, or it is being removed");
  }
  return Fault(path.string(), " is not a checkpoint: ", (path / kManifestName).string(),
               " is missing");
}

/// A checkpoint's staging folder, if it is still in one, and its manifest.
struct Found {
  std::string staging;
  std::string manifest;

  static auto fields(auto& self) { return std::tie(self.staging, self.manifest); }

  static Found in(Store& store, const Path& folder, const Contents& contents) {
    const Contents::Staged* staged = contents.current_staged();
    if (!contents.has_checkpoint() || (staged == nullptr && !contents.has_manifest)) {
      throw absence_of(store, folder, contents);
    }
    const std::string staging = staged != nullptr ? staging_name(staged->id) : "";
    std::unique_ptr<Store::Reader> file = store.open(folder / staging / kManifestName);
    if (!file) {  // it has moved up
      file = store.open_existing(folder / kManifestName);
    }
    return {staging, file->read_all(kLongestManifest)};
  }

  [[nodiscard]] Source source(Store& store, const Path& folder) const {
    // In this order, since files move up.
    std::vector<Path> folders =
        staging.empty() ? std::vector{folder} : std::vector{folder / staging, folder};
    return {store, folder, std::move(folders),
            about(folder / kManifestName, [&] { return Manifest::parse(manifest); })};
  }
};

/// Every export replaces the index, or the one file, at the instant that it replaces the rest.
std::string signature_of_weights(const Path& path) {
  Store& store = store_of(path);
  if (store.exists_now(path) && is_folder(path) && !find_weights(path)) {
    finish_killed_writes(path);
  }
  const std::optional<Path> file = is_folder(path) ? find_weights(path) : path;
  const Store::Status status = store.status(file.value_or(path)).value_or(Store::Status());
  return c10::str(file.value_or(""), status.identity, " ",
                  status.modified.time_since_epoch().count());
}

// NOLINTBEGIN(*-optional-access)
/// Rank 0 reads the manifest for all. Each save gives its files new names, so a file that opens
/// belongs to that manifest.
Path read_checkpoint(const Stages& stages, const Path& folder,
                     c10::function_ref<void(Source&)> read) {
  Store& store = store_of(folder);
  std::optional<Source> held;
  const std::vector<std::optional<int64_t>> times = stages.share([&] {
    held = take_held_checkpoint(folder);
    return held ? std::optional(held->manifest().saved_at) : std::nullopt;
  });
  const bool is_held_by_all = held && std::ranges::count(times, times[0]) == stages.size();
  ChangeWatch watch(stages, folder, [&] { return Contents::of(store, folder).signature(); });
  for (;;) {
    watch.start();
    std::optional<Found> found;
    std::optional<Source> source;
    const auto find = [&] {
      if (stages.rank() != 0) {
        return;
      }
      const Contents contents = Contents::of(store, folder);
      if (contents.has_checkpoint() || !is_held_by_all) {
        found = Found::in(store, folder, contents);
      }
    };
    const auto open = [&] {
      source = found->source(store, folder);
      source->hold_files();
      source->check_files(stages.rank(), stages.size());
    };
    if (!watch.succeeds(find)) {
      continue;
    }
    found = stages.run_on_first([&] { return std::move(found); });
    if (!found) {  // it was removed, but every rank still has its files open
      stages.run([&] { read(*held); });
      return folder;
    }
    if (watch.succeeds(open) && watch.succeeds([&] { read(*source); })) {
      return folder;
    }
  }
}

Path read_weights(const Stages& stages, const Path& path, c10::function_ref<void(Source&)> read) {
  std::optional<Source> source;
  bool has_read = false;
  const auto open = [&] {
    WeightsFiles files = read_weights_files(path);
    source.emplace(store_of(path), files.path, std::vector{files.folder},
                   std::move(files.manifest));
    has_read = !source->hold_files();
    source->check_files(stages.rank(), stages.size());
    if (has_read) {
      read(*source);
    }
  };
  open_weights_together(stages, {path}, open, [&] {
    if (!has_read) {
      read(*source);
    }
  });
  return source->path();
}
// NOLINTEND(*-optional-access)

}  // namespace

Source source_in(Store& store, const Path& folder, const Contents& contents) {
  return Found::in(store, folder, contents).source(store, folder);
}

Source open_checkpoint(Store& store, const Path& path) {
  try {
    return open_checked(store, path);
  } catch (const Fault&) {
    return source_in(store, expanded(path), Contents::of(store, expanded(path)));
  }
}

Source open_checked(Store& store, const Path& path) {
  return open_checked(store, expanded(path), {}, std::nullopt);
}

Source open_checked(Store& store, const Path& folder, const Contents& earlier,
                    std::optional<Source> parsed) {
  for (int tries = 1;; ++tries) {
    const Contents contents = Contents::of(store, folder);
    try {
      Source source = tries == 1 && parsed && contents == earlier
                          ? std::move(*parsed)
                          : source_in(store, folder, contents);
      source.hold_files();
      source.check_files();
      return source;
    } catch (const Fault&) {
      if (tries == kMostReadTries ||
          Contents::of(store, folder).signature() == contents.signature()) {
        throw;
      }
    }
  }
}

void open_weights_together(const Stages& stages, const std::vector<Path>& paths,
                           c10::function_ref<void()> open, c10::function_ref<void()> read) {
  // Weights keep their names when they are replaced, and have no checksums to show it.
  ChangeWatch watch(stages, paths.at(0), [&] {
    std::string signature;
    for (const Path& path : paths) {
      signature += signature_of_weights(path);
    }
    return signature;
  });
  do {
    watch.start();
  } while (!watch.succeeds(open) || watch.has_changed() || (read && !watch.succeeds(read)));
}

Path read_together(const Stages& stages, const Path& path, SourceKind kind,
                   c10::function_ref<void(Source&)> read) {
  Path local;
  stages.run([&] { store_of(local = expanded(path)); });
  return kind == SourceKind::kWeights ? read_weights(stages, local, read)
                                      : read_checkpoint(stages, local, read);
}

}  // namespace shardine::detail
