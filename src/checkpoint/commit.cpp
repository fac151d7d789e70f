#include "checkpoint/commit.h"

#include "checkpoint/manifest.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <thread>

namespace shardine::detail {
namespace {

constexpr std::string_view kHiddenMark = ".partial-";

Path previous_of(const Path& target) { return target.string() + ".previous"; }

bool is_written_by_save(const std::string& name) {
  return name == kManifestName || is_shard_file_name(name);
}

bool is_free(const Path& path) {
  return !path_exists(path) || (is_folder(path) && names_in(path).empty());
}

void check_replaceable(const Path& path) {
  if (!is_free(path) && !is_checkpoint(path)) {
    throw Fault(path.string(), " exists and is not a checkpoint, so a save will not replace it. ",
                "Save to another path, such as a new folder inside it");
  }
}

/// Not valid if a living save holds the folder. Where there are no locks, none does.
Descriptor lock_folder(const Path& folder) {
  Descriptor lock(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (lock && ::flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return {};
  }
  return lock;
}

/// Whatever cannot be removed now is harmless, and the next save tries again.
void remove_hidden(const Path& hidden, const Path& target) noexcept {
  try {
    for (const std::string& name : names_in(hidden)) {
      if (is_written_by_save(name)) {
        remove_file(hidden / name);
      } else if (!name.starts_with(".nfs") && !path_exists(target / name)) {
        make_folders(target);
        rename_path(hidden / name, target / name);
      }
    }
    ::rmdir(hidden.c_str());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

/// The last close of a removed file frees its pages and blocks, which a save need not wait for. A
/// thread does that. NFS would keep such files in their folder.
void remove_without_waiting(const Path& hidden, const Path& target) noexcept {
  constexpr size_t kMostHeld = 64;
  std::vector<File> held;
  try {
    for (const std::string& name : names_in(hidden)) {
      if (is_shard_file_name(name) && held.size() < kMostHeld) {
        held.push_back(File::open(hidden / name));
      }
    }
    remove_hidden(hidden, target);
    std::thread([files = std::move(held)] {}).detach();
  } catch (const std::exception&) {
    remove_hidden(hidden, target);
  }
}

void hide_and_remove(const Path& folder, const Path& target) {
  const Path hidden = hidden_name_for(target);
  rename_path(folder, hidden);
  remove_hidden(hidden, target);
}

/// False if the file system cannot do it.
bool exchange_paths(const Path& first, const Path& second) {
  if (environment("SHARDINE_RENAME_EXCHANGE") == "0") {
    return false;
  }
  if (::renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0) {
    return true;
  }
  if (errno != EINVAL && errno != ENOSYS && errno != ENOTSUP) {
    throw system_fault("replace", second);
  }
  return false;
}

}  // namespace

bool is_checkpoint(const Path& folder) {
  if (!path_exists(folder / kManifestName)) {
    return false;
  }
  // Either will do, so that a damaged checkpoint is still one.
  if (std::ranges::any_of(names_in(folder), is_shard_file_name)) {
    return true;
  }
  return read_text(folder / kManifestName, kLongestManifest).find(kFormatName) != std::string::npos;
}

std::optional<Path> find_checkpoint(const Path& path) {
  if (path_exists(path / kManifestName)) {
    return path;
  }
  if (Path previous = previous_of(resolved(path)); is_free(path) && is_checkpoint(previous)) {
    return previous;
  }
  return std::nullopt;
}

Staging::Staging(Path target) : target_(std::move(target)), folder_(hidden_name_for(target_)) {
  check_replaceable(target_);
  if (target_ == resolved(".")) {
    throw Fault(target_.string(), " is the working directory, and a save replaces its folder. ",
                "Save to a folder inside it");
  }
  make_folders(target_.parent_path());
  follows_killed_save_ =
      remove_leftovers(target_);  // first, since the disk may be too full for both
  if (::mkdir(folder_.c_str(), 0777) != 0) {
    throw system_fault("make a folder in", target_.parent_path());
  }
  lock_ = lock_folder(folder_);
}

Staging::~Staging() {
  if (!holds_last_checkpoint_) {
    remove_hidden(folder_, target_);
  }
}

void Staging::commit() {
  sync_folder(folder_);
  check_replaceable(target_);
  const Path previous = previous_of(target_);
  bool has_previous = false;
  if (is_free(target_)) {
    // Of a save that was killed between its two renames. Else it is the user's own.
    has_previous = follows_killed_save_ && is_checkpoint(previous);
    rename_path(folder_, target_);
  } else if (exchange_paths(folder_, target_)) {
    holds_last_checkpoint_ = true;
  } else {
    replace_by_two_renames();
    has_previous = true;
  }
  // The old checkpoint may go only once the rename is on the disk.
  sync_folder(target_.parent_path());
  lock_ = {};
  if (std::exchange(holds_last_checkpoint_, false)) {
    remove_without_waiting(folder_, target_);
  }
  try {
    if (has_previous) {
      hide_and_remove(previous, target_);
    }
  } catch (const Fault&) {  // NOLINT(bugprone-empty-catch): the save has succeeded
  }
}

void Staging::replace_by_two_renames() {
  const Path previous = previous_of(target_);
  check_replaceable(previous);
  if (!is_free(previous)) {
    hide_and_remove(previous, target_);
  }
  rename_path(target_, previous);
  try {
    sync_folder(target_.parent_path());
    rename_path(folder_, target_);
  } catch (const Fault&) {
    ::rename(previous.c_str(), target_.c_str());  // failing that, readers fall back to it
    throw;
  }
}

void remove_checkpoint(const Path& folder) { hide_and_remove(folder, folder); }

Path hidden_name_for(const Path& target) {
  return target.parent_path() /
         c10::str(".", target.filename().string(), kHiddenMark, random_token());
}

std::optional<std::string> target_of_hidden(const std::string& name) {
  const size_t mark = name.rfind(kHiddenMark);
  if (!name.starts_with('.') || mark == std::string::npos || mark == 0) {
    return std::nullopt;
  }
  const std::string token = name.substr(mark + kHiddenMark.size());
  const bool is_token = token.size() == random_token().size() &&
                        token.find_first_not_of("0123456789abcdef") == std::string::npos;
  return is_token ? std::optional(name.substr(1, mark - 1)) : std::nullopt;
}

bool remove_leftovers(const Path& target) {
  bool has_found = false;
  try {
    for (const std::string& name : names_in(target.parent_path())) {
      const Path hidden = target.parent_path() / name;
      if (target_of_hidden(name) == target.filename() && lock_folder(hidden)) {
        has_found = true;
        remove_hidden(hidden, target);
      }
    }
  } catch (const Fault&) {  // NOLINT(bugprone-empty-catch)
  }
  return has_found;
}

}  // namespace shardine::detail
