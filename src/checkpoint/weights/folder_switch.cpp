#include "checkpoint/weights/folder_switch.h"

#include "checkpoint/store/files.h"
#include "checkpoint/store/leftovers.h"

#include <algorithm>
#include <random>
#include <ranges>
#include <set>
#include <thread>

namespace shardine::detail {
namespace {

constexpr const char* kOldFiles = "old";
constexpr const char* kCurrentFiles = "current";
/// The names to switch, each after '+' if it has a new file, else '-'.
constexpr const char* kJournal = "journal";
constexpr const char* kWithoutLinksMark = "without-links";
/// A switch takes milliseconds.
constexpr std::chrono::minutes kLongestSwitch{2};

void rename_file(const Path& from, const Path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) {
    throw system_fault(("rename " + from.string() + " to").c_str(), to);
  }
}

/// False if the file system has no such links.
bool link_with(decltype(::link) make, const Path& target, const Path& link) {
  if (make(target.c_str(), link.c_str()) == 0) {
    return true;
  }
  if (!is_unsupported(errno) && errno != EACCES && errno != EIO) {
    throw system_fault("make the link", link);
  }
  return false;
}

void replace_by_link(const Path& hidden, const Path& target, const Path& link) {
  if (!link_with(::symlink, target, hidden / "link")) {
    throw system_fault("make the link", link);
  }
  rename_file(hidden / "link", link);
}

/// What the link of a name holds.
Path through_current(const Path& hidden, const Path& name) {
  return (hidden / kCurrentFiles / name)
      .lexically_relative((hidden.parent_path() / name).parent_path());
}

void sync_parents(const Path& root, const std::vector<Path>& names) {
  std::set<Path> folders{root};
  for (const Path& name : names) {
    folders.insert((root / name).parent_path());
  }
  std::ranges::for_each(folders, sync_path);
}

/// Readers start from an index or from the weights, so these come last and go first.
int readers_order(const Path& name) {
  if (name.has_parent_path()) {
    return 0;
  }
  if (name.native().ends_with(".index.json")) {
    return 2;
  }
  return name.extension() == ".safetensors" || name.filename() == "pytorch_model.bin" ? 1 : 0;
}

void settle_links(const Path& hidden, const std::vector<Path>& names) {
  for (const Path& name : names) {
    const Path link = hidden.parent_path() / name;
    std::error_code is_no_link;
    if (std::filesystem::read_symlink(link, is_no_link) != through_current(hidden, name)) {
      continue;
    }
    if (const Path file = hidden / kCurrentFiles / name; path_exists(file)) {
      rename_file(file, link);
    } else {
      local_store().remove(link);
    }
  }
}

void move_without_links(const Path& hidden, const std::vector<Path>& names,
                        const std::set<Path>& added) {
  const Path folder = hidden.parent_path();
  const auto is_waiting = [&](const Path& name) { return path_exists(hidden / kNewFiles / name); };
  for (const Path& name : names | std::views::reverse) {
    if (!added.contains(name) || is_waiting(name)) {
      local_store().remove(folder / name);
    }
  }
  sync_parents(folder, names);
  for (const Path& name : names | std::views::filter(is_waiting)) {
    rename_file(hidden / kNewFiles / name, folder / name);
  }
}

/// Brings a switch to its end, from wherever it stands, and lets others remove its hidden folder.
void finish_switch(const Path& hidden) {
  if (!path_exists(hidden / kSwitchingMark)) {
    return;
  }
  std::vector<Path> names;
  std::set<Path> added;
  if (path_exists(hidden / kJournal)) {
    std::istringstream journal(read_text(hidden / kJournal, int64_t{1} << 30));
    for (std::string entry; std::getline(journal, entry, '\0') && entry.size() > 1;) {
      names.emplace_back(entry.substr(1));
      if (entry[0] == '+') {
        added.insert(names.back());
      }
    }
  }
  if (path_exists(hidden / kWithoutLinksMark)) {
    move_without_links(hidden, names, added);
  } else {
    settle_links(hidden, names);
  }
  for (const Path& name : names) {
    for (Path above = name.parent_path(); !above.empty(); above = above.parent_path()) {
      ::rmdir((hidden.parent_path() / above).c_str());  // if that has left it empty
    }
  }
  sync_parents(hidden.parent_path(), names);
  local_store().remove(hidden / kSwitchingMark);
}

}  // namespace

FolderSwitch::FolderSwitch(Path hidden) : hidden_(std::move(hidden)) {
  Store& store = local_store();
  // Each puts its mark and then looks for others, so of two at least one sees the other.
  for (std::random_device random;;) {
    store.write_all(hidden_ / kSwitchingMark, "");
    const FileTime now = store.status(hidden_ / kSwitchingMark).value_or(Store::Status()).modified;
    std::vector<Path> others = partials_marked(store, hidden_.parent_path(), kSwitchingMark);
    std::erase(others, hidden_);
    if (std::ranges::all_of(others, [&](const Path& other) {
          return has_ended(id_of_partial(other)) ||
                 is_unchanged_since(store, other, now - kLongestSwitch);
        })) {
      std::ranges::for_each(others, finish_switch);
      return;
    }
    store.remove(hidden_ / kSwitchingMark);
    std::this_thread::sleep_for(std::chrono::milliseconds(random() % 50));
  }
}

FolderSwitch::~FolderSwitch() {
  try {
    finish_switch(hidden_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next write does it
  }
}

void FolderSwitch::run(std::vector<Path> names) {
  Store& store = local_store();
  const Path folder = hidden_.parent_path();
  std::ranges::stable_sort(names, {}, readers_order);
  if (names.size() == 1 && path_exists(hidden_ / kNewFiles / names[0])) {
    store.make_folder((folder / names[0]).parent_path(), {});
    rename_file(hidden_ / kNewFiles / names[0], folder / names[0]);
    sync_parents(folder, names);
    return;
  }
  std::string journal;
  for (const Path& name : names) {
    journal += (path_exists(hidden_ / kNewFiles / name) ? '+' : '-') + name.string() + '\0';
  }
  store.write_all(hidden_ / kJournal, journal);
  const bool has_links = try_links(names);
  sync_path(hidden_);
  for (const Path& name : names) {
    store.make_folder((folder / name).parent_path(), {});
  }
  if (has_links) {
    for (const Path& name : names) {
      replace_by_link(hidden_, through_current(hidden_, name), folder / name);
    }
    sync_parents(folder, names);
    replace_by_link(hidden_, kNewFiles, hidden_ / kCurrentFiles);
  } else {
    store.write_all(hidden_ / kWithoutLinksMark, "");
  }
  sync_path(hidden_);
  finish_switch(hidden_);
}

bool FolderSwitch::try_links(const std::vector<Path>& names) const {
  const auto keep_old = [&](const Path& name) {
    const Path file = hidden_.parent_path() / name;
    const Path kept = hidden_ / kOldFiles / name;
    const std::optional<Store::Status> status = local_store().status(file);
    if (!status) {
      return true;
    }
    local_store().make_folder(kept.parent_path(), {});
    return status->is_link ? link_with(::symlink, resolved(file), kept)
                           : link_with(::link, file, kept);
  };
  if (!link_with(::symlink, kOldFiles, hidden_ / kCurrentFiles) ||
      !std::ranges::all_of(names, keep_old)) {
    return false;
  }
  sync_parents(hidden_ / kOldFiles, names);
  return true;
}

}  // namespace shardine::detail
