#pragma once

// The names in a checkpoint's folder, and which save they make the current one. See Note
// [Committing] in commit.h.

#include "checkpoint/store/claim.h"

namespace shardine::detail {

inline constexpr const char* kManifestName = "shardine-manifest.json";
inline constexpr std::string_view kShardPrefix = "shard-";
/// Version 1 had the names that torch's `HuggingFaceStorageWriter` gives.
inline constexpr std::string_view kShardSuffixOfVersion1 = "-model-00001-of-00001.safetensors";
/// Empty files in a staging folder.
inline constexpr const char* kStartedMark = "started";
inline constexpr const char* kCommittedMark = "committed";
inline constexpr const char* kRemovedMark = "removed";
/// The folder in a removal's staging folder that takes the manifest.
inline constexpr const char* kTrash = "trash";

std::string shard_file_name(int rank, const WriteId& id);
/// The folder inside a checkpoint's in which a save writes.
std::string staging_name(const WriteId& id);
bool is_staging_name(const std::string& name);
/// A file that stops torch's reader while the shard files are being exchanged.
std::string guard_name(const WriteId& id);
/// `fnmatch` patterns for all the files of a checkpoint, relative to its folder.
std::vector<std::string> checkpoint_file_patterns();

/// What a folder held at one moment.
struct Contents {
  enum class Mark : uint8_t { kNone, kCommitted, kRemoved };
  struct Staged {
    WriteId id;
    Mark mark;
    bool operator==(const Staged&) const = default;
  };
  /// A shard file or a guard, in the folder itself.
  struct Published {
    std::string name;
    WriteId id;
    bool is_shard;
    bool operator==(const Published&) const = default;
  };

  bool exists = false;
  bool is_folder = false;
  bool has_manifest = false;
  bool has_files_of_others = false;
  std::vector<Staged> staged = {};  ///< oldest first
  std::vector<Published> published = {};

  static Contents of(Store& store, const Path& folder);
  static Mark mark_of(Store& store, const Path& staging);

  /// The id of the newest save or removal that has been committed.
  [[nodiscard]] WriteId current_id() const;
  /// The newest id, committed or not.
  [[nodiscard]] WriteId newest_id() const;
  /// The current one, if it is still in its staging folder.
  [[nodiscard]] const Staged* current_staged() const;
  /// True for a damaged checkpoint too, even one that has lost its manifest.
  [[nodiscard]] bool has_checkpoint() const;
  /// Differs whenever the files of the current checkpoint have moved.
  [[nodiscard]] std::string signature() const;

  bool operator==(const Contents&) const = default;
};

}  // namespace shardine::detail
