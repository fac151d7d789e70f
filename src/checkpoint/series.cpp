#include "checkpoint/series.h"

#include "checkpoint/commit.h"
#include "checkpoint/pending_save.h"
#include "checkpoint/source.h"

#include <algorithm>
#include <set>

namespace shardine::detail {
namespace {

/// What stands before and after the last number of a name.
std::optional<std::pair<std::string, std::string>> series_of(const std::string& name) {
  constexpr const char* kDigits = "0123456789";
  const size_t last = name.find_last_of(kDigits);
  if (last == std::string::npos) {
    return std::nullopt;
  }
  return std::pair(name.substr(0, name.find_last_not_of(kDigits, last) + 1), name.substr(last + 1));
}

struct Dated {
  int64_t saved_at;
  Path path;
};

/// Newest first. `skip` gets the fault of each whose manifest cannot be read.
std::vector<Dated> by_age(const std::set<Path>& paths, const auto& skip) {
  std::vector<Dated> dated;
  for (const Path& path : paths) {
    try {
      // Files with no manifest are a damaged checkpoint too.
      if (is_folder(path) == path_exists(path) &&
          (find_checkpoint(path) ||
           (is_folder(path) && std::ranges::any_of(names_in(path), is_shard_file_name)))) {
        dated.push_back({Source::of_checkpoint(path).manifest().saved_at, path});
      }
    } catch (const Fault& fault) {
      skip(fault);
    }
  }
  std::ranges::stable_sort(dated, std::greater(), &Dated::saved_at);
  return dated;
}

bool looks_whole(const Path& path, const auto& skip) {
  try {
    Source::of_checkpoint(path).check_files();
    return true;
  } catch (const Fault& fault) {
    skip(fault);
    return false;
  }
}

}  // namespace

void check_keep(const Path& path, int64_t keep) {
  require("save", keep >= 1, "keep must be at least 1", static_cast<double>(keep));
  if (!series_of((path.has_filename() ? path : path.parent_path()).filename())) {
    throw std::invalid_argument(
        error_text("save", "keep counts checkpoints whose names differ in their last number, and '",
                   path.string(), "' ends in a name with none. Name it like 'step-100'."));
  }
}

void keep_last(const Path& target, int64_t keep) {
  const Path folder = target.parent_path();
  const auto series = series_of(target.filename());
  std::set<Path> others;
  for (const std::string& name : series ? names_in(folder) : std::vector<std::string>()) {
    if (const auto killed = target_of_hidden(name)) {
      if (series_of(*killed) == series) {
        remove_leftovers(folder / *killed);
      }
    } else if (const Path path = folder / name;
               series_of(name) == series && path != target && resolved(path) == path) {
      others.insert(path);
    }
  }
  const auto leave = [](const Fault&) {};
  for (const Dated& other : by_age(others, leave)) {
    if (looks_whole(other.path, leave) && --keep < 1) {
      remove_checkpoint(other.path);
    }
  }
}

std::optional<Path> latest_in(const Path& folder) {
  PendingSave::await_last();
  if (find_checkpoint(folder)) {
    return folder;
  }
  if (!path_exists(folder)) {
    return std::nullopt;
  }
  std::set<Path> paths;
  for (const std::string& name : names_in(folder)) {
    if (const Path path = folder / name; !target_of_hidden(name) && name != "lost+found") {
      paths.insert(path.extension() == ".previous" ? folder / path.stem() : path);
    }
  }
  std::vector<std::string> faults;
  const auto note = [&](const Fault& fault) { faults.emplace_back(fault.what()); };
  for (const Dated& candidate : by_age(paths, note)) {
    if (looks_whole(candidate.path, note)) {
      for (const std::string& fault : faults) {
        TORCH_WARN(error_text("latest", "passing over a checkpoint: ", fault, "."));
      }
      return candidate.path;
    }
  }
  if (!faults.empty()) {
    throw Fault(faults.front(), ". No checkpoint in ", folder.string(), " is whole");
  }
  return std::nullopt;
}

}  // namespace shardine::detail
