#include "checkpoint/store/leftovers.h"

#include "checkpoint/store/tidy.h"

#include <algorithm>

namespace shardine::detail {
namespace {

constexpr std::string_view kPartialPrefix = ".shardine-partial-";
constexpr const char* kProbeSuffix = ".probe";
constexpr const char* kNoteSuffix = ".note";

void if_possible(const auto& work) {
  try {
    work();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

/// Version 1 wrote into `.<name>.partial-<16 digits>`.
std::optional<std::string> target_in_version_1(const std::string& name) {
  constexpr std::string_view kMark = ".partial-";
  const size_t mark = name.rfind(kMark);
  const bool is_one =
      name.starts_with('.') && mark != std::string::npos && mark > 0 &&
      name.size() == mark + kMark.size() + 16 &&
      name.find_first_not_of("0123456789abcdef", mark + kMark.size()) == std::string::npos;
  return is_one ? std::optional(name.substr(1, mark - 1)) : std::nullopt;
}

/// It may be the checkpoint that was replaced, with the user's files still in it.
void remove_version_1(Store& store, const Path& hidden, const Path& target) {
  for (const std::string& name : store.names_in(hidden)) {
    if (name == kManifestName ||
        (name.starts_with(kShardPrefix) && name.ends_with(kShardSuffixOfVersion1))) {
      store.remove(hidden / name);
    } else if (!store.status(target / name)) {
      store.move(hidden / name, target / name);
    }
  }
  store.remove(hidden);
}

bool is_moved_aside(Store& store, const Path& target) {
  return !store.status(target) && store.status(target.string() + ".previous");
}

Path note_path(const Path& target, const WriteId& id) {
  return target.parent_path() / (partial_name(id) + kNoteSuffix);
}

/// A note is '+' if the save made the folder, else '-', and the folder's name.
void follow_note(Store& store, const Path& note, const WriteId& id, FileTime now) {
  const std::string text = store.open_existing(note)->read_all(4096);
  if (text.size() > 1 && text.find('/') == std::string::npos) {
    const Path folder = note.parent_path() / text.substr(1);
    tidy(store, folder, now);
    const Contents contents = Contents::of(store, folder);
    if (std::ranges::count(contents.staged, Contents::Staged{id, Contents::Mark::kNone}) > 0) {
      return;
    }
    if (text[0] == '+' && contents.is_folder && store.access_of(folder)) {
      store.remove(folder);  // if it is empty
    }
  }
  store.remove(note);
}

void remove_if_left(Store& store, const Path& path, FileTime now, const std::string& own) {
  const std::string name = path.filename();
  const auto is_left = [&](const char* suffix) {
    const std::optional<WriteId> id = id_in(name, kPartialPrefix, suffix);
    return id && is_abandoned(store, path, *id, now) ? id : std::nullopt;
  };
  if (const auto id = is_left(kNoteSuffix)) {
    follow_note(store, path, *id, now);
  } else if (is_left(kProbeSuffix) || (is_left("") && !store.status(path / kSwitchingMark) &&
                                       !store.status(path / kInPlaceMark))) {
    store.remove_all(path);
  } else if (const auto target_name = target_in_version_1(name)) {
    const Path target = path.parent_path() / *target_name;
    const bool is_own = target_name == own;
    const bool may_go = store.status(target) || (!is_own && !is_moved_aside(store, target));
    if (may_go && (is_own || is_unchanged_since(store, path, now - kLongestSilence))) {
      remove_version_1(store, path, target);
    }
  }
}

}  // namespace

std::string partial_name(const WriteId& id) { return c10::str(kPartialPrefix, id); }

WriteId id_of_partial(const Path& hidden) {
  return hidden.filename().string().substr(kPartialPrefix.size());
}

bool is_hidden_name(const std::string& name) {
  return name.starts_with(kPartialPrefix) || target_in_version_1(name);
}

bool is_leftover(Store& store, const Path& path) {
  if (is_hidden_name(path.filename())) {
    return true;
  }
  try {
    const Contents contents = Contents::of(store, path);
    return contents.is_folder && !contents.has_files_of_others && !contents.has_checkpoint();
  } catch (const RemoteFault&) {
    throw;
  } catch (const Fault&) {
    return false;  // we may not list it
  }
}

bool was_moved_aside_by_version_1(Store& store, const Path& target) {
  return is_moved_aside(store, target) &&
         std::ranges::any_of(store.names_in(target.parent_path()), [&](const std::string& name) {
           return target_in_version_1(name) == target.filename();
         });
}

std::vector<Path> partials_marked(Store& store, const Path& folder, const char* mark) {
  std::vector<Path> found;
  for (const std::string& name : store.names_in(folder)) {
    if (id_in(name, kPartialPrefix) &&
        std::ranges::binary_search(store.names_in(folder / name), mark)) {
      found.push_back(folder / name);
    }
  }
  return found;
}

bool stage_for_rename(Store& store, const Path& parent, const WriteId& id) {
  if (store.is_remote()) {
    return false;
  }
  const Path probe = parent / (partial_name(id) + kProbeSuffix);
  store.make_folder(probe, {});
  store.put(probe / kStartedMark);  // some stores rename only empty folders
  if (store.move(probe, parent / partial_name(id)) == Store::Move::kDone) {
    return true;
  }
  if_possible([&] { store.remove_all(probe); });
  return false;
}

void leave_note(Store& store, const Path& target, const WriteId& id, bool is_folder_ours) {
  if_possible([&] {
    // Not made durable: it only speeds up the cleaning.
    store.put(note_path(target, id),
              c10::str(is_folder_ours ? '+' : '-', target.filename().string()));
  });
}

void remove_note(Store& store, const Path& target, const WriteId& id) {
  if_possible([&] { store.remove(note_path(target, id)); });
}

void remove_leftovers(Store& store, const Path& folder, FileTime now, const std::string& own) {
  if_possible([&] {
    for (const std::string& name : store.names_in(folder)) {
      if (is_hidden_name(name)) {
        if_possible([&] { remove_if_left(store, folder / name, now, own); });
      }
    }
  });
}

}  // namespace shardine::detail
