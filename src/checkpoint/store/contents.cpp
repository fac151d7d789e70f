#include "checkpoint/store/contents.h"

#include "checkpoint/format/manifest.h"
#include "checkpoint/store/leftovers.h"

#include <algorithm>
#include <iomanip>

namespace shardine::detail {
namespace {

constexpr std::string_view kStagingPrefix = "save-";
constexpr std::string_view kGuardPrefix = "incomplete-";
constexpr std::string_view kTensorsSuffix = ".safetensors";

std::optional<WriteId> id_of_shard(std::string_view name) {
  const size_t end = name.find_first_not_of("0123456789", kShardPrefix.size());
  if (!name.starts_with(kShardPrefix) || end == std::string_view::npos) {
    return std::nullopt;
  }
  const std::string_view rest = name.substr(end);
  return rest == kShardSuffixOfVersion1 ? WriteId() : id_in(rest, "-", kTensorsSuffix);
}

/// What a file system makes by itself.
bool is_of_the_system(const std::string& name) {
  return name == "lost+found" || name.starts_with(".nfs") || name.starts_with(".fuse_hidden");
}

bool starts_with_text(Store& store, const Path& path, std::string_view text) {
  constexpr int64_t kMostBytes = int64_t{16} << 20;
  const std::unique_ptr<Store::Reader> file = store.open(path);
  return file && file->read(0, std::min(file->size(), kMostBytes)).find(text) != std::string::npos;
}

Contents contents_named(Store& store, const Path& folder, const std::vector<std::string>& names) {
  Contents contents{.exists = true, .is_folder = true};
  contents.has_manifest = std::ranges::binary_search(names, kManifestName);
  for (const std::string& name : names) {
    const std::optional<WriteId> shard = id_of_shard(name);
    if (const auto id = id_in(name, kStagingPrefix)) {
      contents.staged.push_back({*id, Contents::mark_of(store, folder / name)});
    } else if (const auto guard = id_in(name, kGuardPrefix, kTensorsSuffix)) {
      contents.published.push_back({name, *guard, /*is_shard=*/false});
    } else if (shard && (!shard->empty() || contents.has_manifest ||
                         starts_with_text(store, folder / name, "\"shardine_id\""))) {
      contents.published.push_back({name, *shard, /*is_shard=*/true});
    } else if (name != kManifestName && !is_of_the_system(name) && !is_hidden_name(name)) {
      contents.has_files_of_others = true;
    }
  }
  if (contents.has_manifest && contents.staged.empty() && contents.published.empty() &&
      !starts_with_text(store, folder / kManifestName, kFormatName)) {
    contents.has_manifest = false;
    contents.has_files_of_others = true;
  }
  return contents;
}

}  // namespace

std::string shard_file_name(int rank, const WriteId& id) {
  return c10::str(kShardPrefix, std::setfill('0'), std::setw(5), rank + 1, "-", id, kTensorsSuffix);
}

std::string staging_name(const WriteId& id) { return c10::str(kStagingPrefix, id); }

bool is_staging_name(const std::string& name) { return id_in(name, kStagingPrefix).has_value(); }

std::string guard_name(const WriteId& id) { return c10::str(kGuardPrefix, id, kTensorsSuffix); }

std::vector<std::string> checkpoint_file_patterns() {
  return {kManifestName, c10::str(kShardPrefix, "*", kTensorsSuffix), c10::str(kGuardPrefix, "*"),
          c10::str(kStagingPrefix, "*/*")};
}

Contents Contents::of(Store& store, const Path& folder) {
  std::optional<std::vector<std::string>> names = store.list(folder);
  if (!names && store.exists_now(folder)) {
    names = store.list(folder);
    if (const auto found = store.status(folder); !names && found && !found->is_folder) {
      return {.exists = true, .has_files_of_others = true};
    }
  }
  // Until no name has come or gone while the staging folders were looked into.
  for (int tries = 0; names; ++tries) {
    Contents contents = contents_named(store, folder, *names);
    if (std::exchange(names, store.list(folder)) == names ||
        (names && tries >= 3 && contents_named(store, folder, *names) == contents)) {
      return contents;
    }
  }
  return {};
}

Contents::Mark Contents::mark_of(Store& store, const Path& staging) {
  const std::vector<std::string> names = store.names_in(staging);
  if (std::ranges::binary_search(names, kRemovedMark)) {
    return Mark::kRemoved;
  }
  return std::ranges::binary_search(names, kCommittedMark) ? Mark::kCommitted : Mark::kNone;
}

WriteId Contents::current_id() const {
  WriteId id;
  for (const Published& file : published) {
    id = file.is_shard ? std::max(id, file.id) : id;
  }
  for (const Staged& each : staged) {
    id = each.mark != Mark::kNone ? std::max(id, each.id) : id;
  }
  return id;
}

WriteId Contents::newest_id() const {
  return staged.empty() ? current_id() : std::max(current_id(), staged.back().id);
}

const Contents::Staged* Contents::current_staged() const {
  const auto found = std::ranges::find(staged, current_id(), &Staged::id);
  return found != staged.end() && found->mark != Mark::kNone ? &*found : nullptr;
}

bool Contents::has_checkpoint() const {
  if (const Staged* current = current_staged()) {
    return current->mark == Mark::kCommitted;
  }
  return has_manifest || std::ranges::any_of(published, &Published::is_shard);
}

std::string Contents::signature() const {
  return c10::str(current_id(), " ", current_staged() != nullptr, has_manifest, " ",
                  published.size());
}

}  // namespace shardine::detail
