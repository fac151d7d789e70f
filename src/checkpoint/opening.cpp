#include "checkpoint/opening.h"

#include "checkpoint/folder_writer.h"
#include "checkpoint/weights_files.h"

namespace shardine::detail {
namespace {

/// Each try takes milliseconds, and fails only if a save ends within it.
constexpr int kMostTries = 200;

Fault absence_of(Store& store, const Path& path, const Contents& contents) {
  const Path previous = path.string() + ".previous";
  if (!contents.has_files_of_others && Contents::of(store, previous).has_checkpoint()) {
    return Fault("there is no checkpoint at ", path.string(), ", but there is one at ",
                 previous.string(), ". If a killed save has left it, load it by that path");
  }
  if (!contents.exists) {
    return Fault(path.string(), " does not exist");
  }
  if (path.extension() == ".safetensors" || (contents.is_folder && find_weights(path))) {
    return Fault(path.string(), " holds weights and is no checkpoint. Use load_pretrained");
  }
  if (!contents.staged.empty()) {
    return Fault(path.string(), " is not a checkpoint: no save to it has finished");
  }
  return Fault(path.string(), " is not a checkpoint: ", (path / kManifestName).string(),
               " is missing");
}

/// A checkpoint's staging folder, if it is still in one, and its manifest.
struct Found {
  std::string staging;
  std::string manifest;

  static Found in(Store& store, const Path& folder, const Contents& contents) {
    const Contents::Staged* staged = contents.current_staged();
    if (!contents.has_checkpoint() || (staged == nullptr && !contents.has_manifest)) {
      throw absence_of(store, folder, contents);
    }
    const std::string staging = staged != nullptr ? staging_name(staged->id) : "";
    const Path manifest = folder / staging / kManifestName;
    return {staging, store.read_all(store.status(manifest) ? manifest : folder / kManifestName,
                                    kLongestManifest)};
  }

  [[nodiscard]] Source source(Store& store, const Path& folder) const {
    // In this order, since files move up.
    std::vector<Path> folders =
        staging.empty() ? std::vector{folder} : std::vector{folder / staging, folder};
    return {store, folder, std::move(folders),
            about(folder / kManifestName, [&] { return Manifest::parse(manifest); })};
  }
};

/// Runs `work` until it succeeds, or fails on a checkpoint that has not changed meanwhile.
auto on_settled(Store& store, const Path& folder, const auto& work) {
  for (int tries = 1;; ++tries) {
    const Contents contents = Contents::of(store, folder);
    try {
      return work(contents);
    } catch (const Fault&) {
      if (tries == kMostTries || Contents::of(store, folder).signature() == contents.signature()) {
        throw;
      }
    }
  }
}

/// Every export replaces the index, or the one file, at the instant that it replaces the rest.
std::string signature_of_weights(const Path& path) {
  const std::optional<Path> file = is_folder(path) ? find_weights(path) : path;
  const Store::Status status = local_store().status(file.value_or(path)).value_or(Store::Status());
  return c10::str(file.value_or(""), status.identity, " ",
                  status.modified.time_since_epoch().count());
}

/// One try of all ranks. Rank 0 reads the manifest for all, and judges whether files have changed.
class SharedOpening {
 public:
  SharedOpening(const Stages& stages, Path path, SourceKind kind, bool is_last)
      : stages_(stages), path_(std::move(path)), kind_(kind), is_last_(is_last) {}

  /// The path of the source, or none to try again.
  std::optional<Path> run(c10::function_ref<void(Source&)> read) {
    const std::vector<std::string> found =
        split_parts(stages_.run_on_first([&] { return find(); }));
    std::optional<Source> source;
    bool holds_files = false;
    // NOLINTBEGIN(*-optional-access)
    const auto open = [&] {
      if (kind_ == SourceKind::kWeights) {
        WeightsFiles files = read_weights_files(path_);
        source.emplace(local_store(), files.path, std::vector{files.folder},
                       std::move(files.manifest));
      } else {
        source = Found{found[0], found[1]}.source(local_store(), path_);
      }
      holds_files = source->hold_files();
      source->check_files(stages_.rank(), stages_.size());
    };
    // Weights keep their names when they are replaced, and have no checksums to show it.
    const bool are_weights = kind_ == SourceKind::kWeights;
    if (!succeeds(open) || (are_weights && has_changed(true)) ||
        !succeeds([&] { read(*source); }) || (are_weights && has_changed(!holds_files))) {
      return std::nullopt;
    }
    return source->path();
    // NOLINTEND(*-optional-access)
  }

 private:
  std::string find() {
    if (kind_ == SourceKind::kWeights) {
      if (local_store().exists_now(path_) && is_folder(path_) && !find_weights(path_)) {
        finish_killed_writes(path_);
      }
      signature_ = signature_of_weights(path_);
      return join_parts({"", ""});
    }
    return on_settled(local_store(), path_, [&](const Contents& contents) {
      signature_ = contents.signature();
      const Found found = Found::in(local_store(), path_, contents);
      return join_parts({found.staging, found.manifest});
    });
  }

  /// Collective. Only rank 0's `matters` counts.
  [[nodiscard]] bool has_changed(bool matters) const {
    return !stages_
                .run_on_first([&]() -> std::string {
                  if (!matters ||
                      signature_ == (kind_ == SourceKind::kWeights
                                         ? signature_of_weights(path_)
                                         : Contents::of(local_store(), path_).signature())) {
                    return "";
                  }
                  if (is_last_) {
                    throw Fault(path_.string(), " is replaced faster than it can be read");
                  }
                  return "changed";
                })
                .empty();
  }

  /// Collective: false if it has failed on some rank, and the files have changed.
  [[nodiscard]] bool succeeds(c10::function_ref<void()> work) const {
    std::optional<Fault> own;
    const std::vector<std::string> results = stages_.share([&] {
      try {
        work();
      } catch (const Fault& fault) {
        own = fault;
      }
      return std::string(own ? "failed" : "");
    });
    if (std::ranges::all_of(results, &std::string::empty)) {
      return true;
    }
    if (!has_changed(true)) {
      stages_.run([&] {
        if (own) {
          throw Fault(*own);
        }
      });
    }
    return false;
  }

  const Stages& stages_;
  Path path_;
  SourceKind kind_;
  bool is_last_;
  std::string signature_;
};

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
  const Path folder = expanded(path);
  return on_settled(store, folder, [&](const Contents& contents) {
    Source source = source_in(store, folder, contents);
    source.hold_files();
    source.check_files();
    return source;
  });
}

Path read_together(const Stages& stages, const Path& path, SourceKind kind,
                   c10::function_ref<void(Source&)> read) {
  Path local;
  stages.run([&] { local = expanded(path); });
  for (int tries = 1;; ++tries) {
    if (auto opened = SharedOpening(stages, local, kind, tries == kMostTries).run(read)) {
      return *opened;
    }
  }
}

}  // namespace shardine::detail
