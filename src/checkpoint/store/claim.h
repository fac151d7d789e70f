#pragma once

// Note [Ids]
// Each write has an id of 28 hexadecimal digits, which is part of the name of everything that it
// writes. The id is a time, so that ids sort by age, then the host, then the process. From the id,
// anyone can tell whether the writer is gone. A lock would not do: NFS and FUSE keep locks per
// host.

#include "checkpoint/store/store.h"

namespace shardine::detail {

/// A checkpoint of format version 1 has the empty id, which sorts as the oldest.
using WriteId = std::string;

/// A new id, whose writer counts as alive for as long as this object is.
class Claim {
 public:
  /// For a write that starts now. It sorts after `newest`, whatever the clocks say.
  static Claim after(const WriteId& newest);
  /// One that sorts after `id`, and before any write that starts later.
  static Claim right_after(const WriteId& id);

  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { release(); }

  [[nodiscard]] const WriteId& id() const { return id_; }
  /// From now on, what it has left may be removed.
  void release();

 private:
  explicit Claim(uint64_t microseconds);

  WriteId id_;
};

/// The id in a name that is `prefix`, an id and `suffix`.
std::optional<WriteId> id_in(std::string_view name, std::string_view prefix,
                             std::string_view suffix = "");

/// Whether the writer ran on this host, and has ended or given up.
bool has_ended(const WriteId& id);

/// Whether no file at or below the path has changed since then.
bool is_unchanged_since(Store& store, const Path& path, FileTime time);

}  // namespace shardine::detail
