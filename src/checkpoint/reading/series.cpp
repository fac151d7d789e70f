#include "checkpoint/reading/series.h"

#include "checkpoint/pending_save.h"
#include "checkpoint/reading/change_watch.h"
#include "checkpoint/reading/opening.h"
#include "checkpoint/reading/series_name.h"
#include "checkpoint/store/commit.h"
#include "checkpoint/store/leftovers.h"

#include <algorithm>
#include <ranges>

namespace shardine::detail {
namespace {

struct Dated {
  int64_t saved_at;
  Path path;
  Contents contents;
  std::optional<Source> source;  ///< its parsed manifest, if it is among the newest

  /// Every job sorts them alike. A copy, such as `<name>.previous`, comes after its original.
  [[nodiscard]] auto order() const { return std::pair(-saved_at, path); }
};

/// The checkpoints among some paths, as they were when it looked.
class Survey {
 public:
  Survey(Store& store, const std::vector<Path>& paths) : store_(store) {
    for (const Path& path : paths) {
      noting_faults([&] {
        const Contents contents = Contents::of(store, path);
        signature_ += path.string() + contents.signature();
        if (contents.has_checkpoint()) {
          Source source = source_in(store, path, contents);
          add({source.manifest().saved_at, path, contents, std::move(source)});
        }
      });
    }
  }

  [[nodiscard]] std::vector<Dated>& newest_first() { return dated_; }
  [[nodiscard]] const std::vector<std::string>& faults() const { return faults_; }
  [[nodiscard]] const std::string& signature() const { return signature_; }

  /// With its sizes and headers checked. Nothing if it is damaged or gone.
  std::optional<Source> open(Dated& checkpoint) {
    std::optional<Source> source;
    noting_faults([&] {
      source = open_checked(store_, checkpoint.path, checkpoint.contents,
                            std::exchange(checkpoint.source, {}));
    });
    return source;
  }

 private:
  void add(Dated checkpoint) {
    constexpr size_t kMostManifests = 16;  // a run may have thousands of checkpoints
    const auto later = std::ranges::upper_bound(dated_, checkpoint.order(), {}, &Dated::order);
    dated_.insert(later, std::move(checkpoint));
    for (Dated& old : dated_ | std::views::drop(kMostManifests)) {
      old.source.reset();
    }
  }

  void noting_faults(const auto& work) {
    try {
      work();
    } catch (const RemoteFault&) {
      throw;  // or a failed request would pass for damage, and a run would resume from an older one
    } catch (const Fault& fault) {
      faults_.emplace_back(fault.what());
    }
  }

  Store& store_;
  std::vector<Dated> dated_;
  std::vector<std::string> faults_;
  std::string signature_;
};

/// The folders of its series by their number, its own too. A link is the user's.
std::multimap<long double, Path> series_of(Store& store, const Path& target) {
  std::multimap<long double, Path> paths;
  if (const std::optional<SeriesName> series = SeriesName::of(target.filename())) {
    std::vector<std::string> names = store.names_in(target.parent_path());
    std::erase(names, target.filename());
    names.push_back(target.filename());
    for (const std::string& name : names) {
      if (const std::optional<long double> number = series->number_of(name)) {
        paths.emplace(*number, target.parent_path() / name);
      }
    }
  }
  return paths;
}

/// The folder itself if it is a checkpoint, else all in it that could be one.
std::vector<Path> candidates_in(Store& store, const Path& folder) {
  const Contents contents = Contents::of(store, folder);
  if (contents.has_checkpoint()) {
    return {folder};
  }
  if (contents.exists && !contents.is_folder) {
    throw Fault(folder.string(), " is a file, and not a folder of checkpoints");
  }
  std::vector<Path> paths;
  for (const std::string& name : store.names_in(folder)) {
    if (!is_hidden_name(name) && !is_staging_name(name) && name != "lost+found" &&
        store.status(folder / name).value_or(Store::Status{.is_folder = true}).is_folder) {
      paths.push_back(folder / name);
    }
  }
  return paths;
}

}  // namespace

int64_t time_of_saving(Store& store, const Path& target) {
  int64_t time = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  try {
    const auto series = series_of(store, target);
    const auto own =
        std::ranges::find(series, target, [](const auto& each) { return each.second; });
    if (own != series.begin()) {
      Survey before(store, {std::prev(own)->second});
      for (const Dated& each : before.newest_first()) {
        time = std::max(time, std::min(each.saved_at, std::numeric_limits<int64_t>::max() - 1) + 1);
      }
    }
  } catch (const Fault&) {  // NOLINT(bugprone-empty-catch): the parent need not let us list it
  }
  return time;
}

void keep_last(Store& store, const Path& target, int64_t saved_at, int64_t keep) {
  std::vector<Path> paths;
  for (const auto& [number, path] : series_of(store, target)) {
    if (path == target || !store.status(path).value_or(Store::Status()).is_link) {
      paths.push_back(path);
    }
  }
  Survey survey(store, paths);
  for (Dated& each : survey.newest_first()) {
    const bool is_intact = each.path == target || survey.open(each).has_value();
    if (is_intact && --keep < 0 && each.saved_at < saved_at && each.path != target) {
      remove_checkpoint(store, each.path, each.contents.current_id());
    }
  }
}

std::optional<Source> latest_in(Store& store, const Path& path) {
  PendingSave::await_last();
  const Path folder = expanded(path);
  // Another job may add one checkpoint and remove the one before while it looks. So it believes in
  // damage, or in there being none, only once it has seen the same twice.
  std::optional<std::string> before;
  for (int surveys = 1;; ++surveys) {
    Survey survey(store, candidates_in(store, folder));
    std::optional<Source> latest;
    for (Dated& each : survey.newest_first()) {
      latest = survey.open(each);
      if (latest) {
        break;
      }
    }
    if ((!latest || !survey.faults().empty()) && surveys < kMostReadTries &&
        std::exchange(before, survey.signature()) != survey.signature()) {
      continue;
    }
    if (latest) {
      for (const std::string& fault : survey.faults()) {
        TORCH_WARN(error_text("latest", "passing over a checkpoint: ", fault, "."));
      }
      return latest;
    }
    if (!survey.faults().empty()) {
      throw Fault(survey.faults().front(), ". No checkpoint in ", folder.string(), " is intact");
    }
    if (store.status(folder.string() + ".previous") &&
        was_moved_aside_by_version_1(store, resolved(folder))) {
      throw Fault("a killed save has left the checkpoint ", folder.string(), " at ",
                  folder.string(), ".previous. Load it by that path, or rename it");
    }
    return std::nullopt;
  }
}

}  // namespace shardine::detail
