#include "checkpoint/weights/folder_writer.h"

#include "checkpoint/store/contents.h"
#include "checkpoint/store/files.h"
#include "checkpoint/store/leftovers.h"
#include "checkpoint/weights/folder_switch.h"

#include <fnmatch.h>
#include <sys/stat.h>

#include <algorithm>
#include <set>

namespace shardine::detail {
namespace {

constexpr const char* kProbe = "probe";
/// Of a write in place: the patterns of which no file existed when it began, one on each line.
constexpr const char* kOwnPatterns = "own-patterns";

/// Every file at or below a path, relative to `root`.
void add_files(std::set<Path>& names, const Path& root, const Path& path) {
  store_of(path).walk(path, [&](const Path& each, const Store::Status& status) {
    if (!status.is_folder || status.is_link) {
      names.insert(each.lexically_relative(root));
    }
  });
}

/// It looks only into the folders that the pattern names, since the user's may be huge.
void add_matches(std::set<Path>& names, const Path& root, const Path& folder, Path::iterator part,
                 const Path::iterator& end) {
  const Path pattern = *part++;
  for (const std::string& name : store_of(folder).names_in(folder)) {
    if (::fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD) != 0) {
      continue;
    }
    if (part != end) {
      add_matches(names, root, folder / name, part, end);
    } else if (!is_folder(folder / name)) {
      names.insert((folder / name).lexically_relative(root));
    }
  }
}

std::set<Path> files_matching(const Path& folder, const Patterns& patterns) {
  std::set<Path> names;
  for (const Path pattern : patterns) {
    if (!pattern.empty()) {
      add_matches(names, folder, folder, pattern.begin(), pattern.end());
    }
  }
  return names;
}

Patterns patterns_owned_by(const std::vector<Path>& writes) {
  Patterns patterns;
  for (const Path& hidden : writes) {
    if (path_exists(hidden / kOwnPatterns)) {
      std::istringstream lines(read_text(hidden / kOwnPatterns, int64_t{1} << 30));
      for (std::string line; std::getline(lines, line) && !lines.eof();) {
        patterns.push_back(line);
      }
    }
  }
  return patterns;
}

/// A checkpoint's files have new names each time.
void add_replaced_checkpoint(std::set<Path>& names, const Path& root, const Path& folder) {
  const Contents contents = Contents::of(local_store(), folder);
  for (const Contents::Published& file : contents.published) {
    add_files(names, root, folder / file.name);
  }
  for (const Contents::Staged& staged : contents.staged) {
    add_files(names, root, folder / staging_name(staged.id));
  }
}

/// Then one rename often does the whole switch. Readers tell by the index that files have changed.
bool can_stay(const Path& old_file, const Path& new_file) {
  constexpr int64_t kMostBytes = int64_t{32} << 20;
  const auto size_of = [](const Path& path) {
    const std::optional<Store::Status> status = local_store().status(path);
    return status && !status->is_folder && !status->is_link ? status->size : -1;
  };
  const int64_t size = size_of(old_file);
  return size >= 0 && size <= kMostBytes && size == size_of(new_file) &&
         !old_file.native().ends_with(".index.json") && old_file.extension() != ".safetensors" &&
         read_text(old_file, kMostBytes) == read_text(new_file, kMostBytes);
}

void check_destination(const Path& folder, const Path& name) {
  const std::optional<Store::Status> there = local_store().status(folder / name);
  if (there && there->is_folder) {
    throw Fault((folder / name).string(), " is a folder, and a file of that name is to be written");
  }
  for (Path above = name.parent_path(); !above.empty(); above = above.parent_path()) {
    const std::optional<Store::Status> status = local_store().status(folder / above);
    if (status && (!status->is_folder || status->is_link)) {
      throw Fault((folder / above).string(), " is a file or a link, and a folder of that name is ",
                  "to be written. Move it away");
    }
  }
}

}  // namespace

FolderWriter::FolderWriter(Patterns superseded, Path folder)
    : folder_(std::move(folder)), superseded_(std::move(superseded)) {}

FolderWriter::FolderWriter(const Path& folder, Patterns superseded,
                           const std::optional<Path>& beside)
    : FolderWriter(std::move(superseded), resolved(folder)) {
  const bool exists = store_.exists_now(folder_);
  if (exists && !is_folder(folder_)) {
    throw Fault(folder_.string(), " is a file, and a folder of that name is to be written");
  }
  Path parent = folder_.parent_path();
  // The kernel compares the mounts of a rename before it looks for the file.
  if (const Path none = partial_name(claim_.id());
      beside && store_.move(resolved(*beside) / none, parent / none) == Store::Move::kMissing) {
    parent = resolved(*beside);
  }
  const auto clean_up = [&] {
    remove_leftovers(store_, parent, now_);
    remove_leftovers(store_, folder_, now_);
  };
  clean_up();
  const bool is_beside = !exists && stage_for_rename(store_, parent, claim_.id());
  if (is_beside) {
    hidden_ = parent / partial_name(claim_.id());
  }
  const bool can_rename = is_beside || stage_inside();
  now_ = store_.status(hidden_ / (can_rename ? kStartedMark : kProbe))
             .value_or(Store::Status())
             .modified;
  clean_up();
  if (!can_rename) {
    write_in_place();
    return;
  }
  path_ = hidden_ / kNewFiles;
  store_.make_folder(path_, {});
}

FolderWriter::~FolderWriter() {
  try {
    if (path_ == folder_) {
      for (const Path& name :
           is_committed_ ? std::set<Path>() : files_matching(folder_, superseded_)) {
        store_.remove(folder_ / name);
      }
      store_.remove(hidden_ / kInPlaceMark);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next write does it
  }
  claim_.release();
  for (const Path& each : {folder_, folder_.parent_path(), hidden_.parent_path()}) {
    remove_leftovers(store_, each, now_);
  }
}

bool FolderWriter::stage_inside() {
  hidden_ = folder_ / partial_name(claim_.id());
  store_.make_folder(hidden_, {});
  // Until they have the old files' mode, the new ones are as private as those.
  const std::set<Path> old_files = files_matching(folder_, superseded_);
  const auto old_access =
      old_files.empty() ? std::nullopt : store_.access_of(folder_ / *old_files.begin());
  if (auto access = store_.access_of(hidden_);
      access && old_access && (old_access->mode & S_IROTH) == 0) {
    access->mode &= ~static_cast<uint32_t>(S_IRWXG | S_IRWXO);
    grant(hidden_, access);
  }
  store_.put(hidden_ / kProbe);
  return store_.move(hidden_ / kProbe, hidden_ / kStartedMark) == Store::Move::kDone;
}

void FolderWriter::write_in_place() {
  const Fault is_busy(
      "another job is writing ", folder_.string(), ", or was killed on another ",
      "host while it did. This file system cannot rename, so write to a new folder");
  const std::vector<Path> others = partials_marked(store_, folder_, kInPlaceMark);
  const auto is_over = [&](const Path& other) {
    const auto is_quiet = [&](const Path& path) {
      return is_abandoned(store_, path, id_of_partial(other), now_);
    };
    return is_quiet(other) && std::ranges::all_of(files_matching(folder_, superseded_), is_quiet,
                                                  [&](const Path& name) { return folder_ / name; });
  };
  if (!superseded_.empty() && !std::ranges::all_of(others, is_over)) {
    throw Fault(is_busy);
  }
  const std::set<Path> old_files = files_matching(folder_, superseded_);
  const std::set<Path> unfinished = files_matching(folder_, patterns_owned_by(others));
  for (const Path& name : old_files) {
    if (!unfinished.contains(name)) {
      throw Fault((folder_ / name).string(), " exists, and this file system cannot rename, so a ",
                  "kill while it is replaced would lose it. Write to a new folder, or remove the ",
                  "old files first");
    }
  }
  for (const Path& name : old_files) {
    store_.remove(folder_ / name);
  }
  for (const Path& other : others) {
    store_.remove_all(other);
  }
  store_.write_all(hidden_ / kInPlaceMark, "");
  if (partials_marked(store_, folder_, kInPlaceMark).size() > 1 ||
      !files_matching(folder_, superseded_).empty()) {
    store_.remove(hidden_ / kInPlaceMark);
    throw Fault(is_busy);
  }
  path_ = folder_;
  store_.write_all(hidden_ / kOwnPatterns, c10::Join("\n", superseded_) + "\n");
}

void FolderWriter::commit(const Patterns& superseded) {
  if (!is_folder(hidden_) || !is_folder(path_)) {
    throw Fault(path_.string(), " was removed while it was being written");
  }
  if (path_ == folder_) {
    for (const Path& name : files_matching(folder_, superseded)) {
      store_.sync(folder_ / name);
    }
    store_.remove(hidden_ / kInPlaceMark);
  } else if (!store_.names_in(path_).empty() || !files_matching(folder_, superseded).empty()) {
    store_.walk(path_, [](const Path& each, const Store::Status&) { sync_path(each); });
    const bool is_beside = hidden_.parent_path() != folder_;
    if (is_beside) {
      store_.make_folder(folder_.parent_path(), {});
    }
    if (is_beside && store_.move(path_, folder_) == Store::Move::kDone) {
      store_.sync(folder_.parent_path());
    } else {
      if (is_beside) {
        move_inside();
      }
      switch_files(superseded);
    }
  }
  is_committed_ = true;
}

void FolderWriter::move_inside() {
  const Path beside = std::exchange(path_, folder_ / hidden_.filename() / kNewFiles);
  stage_inside();
  std::set<Path> names;
  add_files(names, beside, beside);
  for (const Path& name : names) {
    store_.make_folder((path_ / name).parent_path(), {});
    if (store_.move(beside / name, path_ / name) != Store::Move::kDone) {
      throw Fault("could not move ", (beside / name).string(), " to ", folder_.string());
    }
    sync_path((path_ / name).parent_path());
  }
  store_.remove_all(beside.parent_path());
}

void FolderWriter::switch_files(const Patterns& superseded) {
  FolderSwitch change(hidden_);
  std::set<Path> written;
  add_files(written, path_, path_);
  std::set<Path> names = files_matching(folder_, superseded);
  const auto usual = names.empty() ? std::nullopt : store_.access_of(folder_ / *names.begin());
  for (const Path& name : written) {
    check_destination(folder_, name);
    if (name.filename() == kManifestName) {
      add_replaced_checkpoint(names, folder_, (folder_ / name).parent_path());
    }
  }
  for (const Path& name : written) {
    if (can_stay(folder_ / name, path_ / name)) {
      names.erase(name);
    } else if (names.insert(name); store_.access_of(path_ / name)) {
      const std::optional<Access> own = store_.access_of(folder_ / name);
      grant(path_ / name, own ? own : usual);
    }
  }
  grant(hidden_, store_.access_of(folder_));  // readers are about to go through it
  change.run({names.begin(), names.end()});
}

void finish_killed_writes(const Path& folder) {
  try {
    if (!is_url(folder) && !partials_marked(local_store(), folder, kSwitchingMark).empty()) {
      Claim claim = Claim::after("");
      const Path hidden = folder / partial_name(claim.id());
      local_store().make_folder(hidden, {});
      {
        const FolderSwitch finishing(hidden);
      }
      claim.release();
      remove_leftovers(local_store(), folder, surely_past());
    }
  } catch (const Fault&) {  // NOLINT(bugprone-empty-catch): the reader then says what it lacks
  }
}

}  // namespace shardine::detail
