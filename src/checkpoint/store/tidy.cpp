#include "checkpoint/store/tidy.h"

#include "checkpoint/format/safetensors.h"

#include <algorithm>

namespace shardine::detail {
namespace {

void remove_staging(Store& store, const Path& staging) {
  // Another job's tidying may still move a file in.
  for (int tries = 0; tries < 3; ++tries) {
    for (const std::string& name : store.names_in(staging)) {
      if (name != kCommittedMark && name != kRemovedMark) {
        store.remove_all(staging / name);
      }
    }
    if (store.names_in(staging).size() > 1) {
      continue;
    }
    store.remove_all(staging);
    if (store.names_in(staging).empty()) {
      return;
    }
  }
  throw Fault("could not remove ", staging.string(), ": a file in it is still open");
}

/// torch's reader takes whatever files it finds, and leaves rows that they lack as they were. It
/// raises at this one, whose sharding is not JSON.
void put_guard(Store& store, const Path& path) {
  const Json metadata = {{"DCP_SHARDING_INFO", "This checkpoint is being replaced."}};
  for (int tries = 1;; ++tries) {
    try {
      store.put(path, lay_out_file({}, metadata).header);
      return;
    } catch (const Fault&) {
      // Another job's will do, and so will an empty one on a full disk.
      if (store.status(path) || !store.status(path.parent_path())) {
        return;
      }
      if (tries == 3) {
        throw;
      }
    }
  }
}

/// False if they must stay where they are.
bool move_up(Store& store, const Path& staging) {
  for (const std::string& name : store.names_in(staging)) {  // sorted, so the manifest comes last
    if (name.starts_with(kShardPrefix) || name == kManifestName) {
      const Path destination = staging.parent_path() / name;
      if (store.move(staging / name, destination) == Store::Move::kUnsupported) {
        return false;
      }
      if (store.status(staging / name)) {
        throw Fault("could not move ", (staging / name).string(), " to ", destination.string());
      }
    }
  }
  return true;
}

void publish(Store& store, const Path& folder, const Contents::Staged& current) {
  const Path staging = folder / staging_name(current.id);
  const Path guard = folder / guard_name(current.id);
  const Path manifest = folder / kManifestName;
  put_guard(store, guard);
  // Listed anew: until their staging folders had gone, older saves could move files up.
  for (const Contents::Published& file : Contents::of(store, folder).published) {
    if (file.id < current.id) {
      store.remove(folder / file.name);
    }
  }
  const bool is_removal = current.mark == Contents::Mark::kRemoved;
  const bool has_moved = is_removal ? store.move(manifest, staging / kTrash / kManifestName) !=
                                          Store::Move::kUnsupported
                                    : move_up(store, staging);
  if (!has_moved) {
    store.remove(manifest);  // it came with a copy from elsewhere
  }
  store.sync(folder);
  store.remove(guard);
  if (has_moved || is_removal) {
    remove_staging(store, staging);
  }
}

}  // namespace

FileTime surely_past() { return std::chrono::system_clock::now() - std::chrono::hours(24); }

bool is_abandoned(Store& store, const Path& path, const WriteId& id, FileTime now) {
  return has_ended(id) || is_unchanged_since(store, path, now - kLongestSilence);
}

void tidy(Store& store, const Path& folder, FileTime now) {
  const Contents contents = Contents::of(store, folder);
  const Contents::Staged* current = contents.current_staged();
  if (current != nullptr) {
    store.sync(folder / staging_name(current->id));  // its writer may have been killed before that
  }
  for (const Contents::Staged& staged : contents.staged) {
    const Path staging = folder / staging_name(staged.id);
    // The mark is read after the writer is seen to be gone, since it may have just committed.
    if (staged.mark != Contents::Mark::kNone
            ? &staged != current
            : is_abandoned(store, staging, staged.id, now) &&
                  Contents::mark_of(store, staging) == Contents::Mark::kNone) {
      remove_staging(store, staging);
    }
  }
  if (current == nullptr) {
    return;
  }
  const Path started = folder / staging_name(current->id) / kStartedMark;
  const bool has_nothing_to_do =
      current->mark == Contents::Mark::kCommitted && contents.published.empty() &&
      !contents.has_manifest &&
      store.move(started, started.parent_path() / "moving") == Store::Move::kUnsupported;
  if (!has_nothing_to_do) {
    publish(store, folder, *current);
  }
}

}  // namespace shardine::detail
