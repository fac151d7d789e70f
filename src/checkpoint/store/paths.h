#pragma once

// What a path that a user gives means.

#include "checkpoint/format/json.h"

#include <filesystem>
#include <optional>

namespace shardine::detail {

using Path = std::filesystem::path;

/// Whether a path that is `expanded` starts with a scheme, such as `s3://`.
bool is_url(const Path& path);

/// With `~` and `file://` spelled out, and no slash at its end. Any other URL gets its two slashes.
Path expanded(const Path& path);
/// The same, and absolute. It looks up nothing, since NFS would cache what it did not find.
Path absolute_path(const Path& path);
/// The same, with links resolved.
Path resolved(const Path& path);

/// Runs `work`, and puts the path before the text of its `Fault`.
auto about(const Path& path, const auto& work) {
  try {
    return work();
  } catch (const Fault& fault) {
    throw Fault(path.string(), ": ", fault.what());
  }
}

}  // namespace shardine::detail
