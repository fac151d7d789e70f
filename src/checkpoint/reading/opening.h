#pragma once

// Opens checkpoints and weights. Another job may be replacing the files, so these try again if it
// has. They throw `Fault`s.

#include "checkpoint/reading/source.h"
#include "checkpoint/stages.h"
#include "checkpoint/store/contents.h"

namespace shardine::detail {

/// The manifest of what `contents` found in a folder. It looks at no other file.
Source source_in(Store& store, const Path& folder, const Contents& contents);

/// Opens a checkpoint even if its shard files are damaged.
Source open_checkpoint(Store& store, const Path& path);
/// Opens a checkpoint, and checks the size and the header of each shard file.
Source open_checked(Store& store, const Path& path);
/// The same. It spares parsing the manifest if the folder is as it was when `parsed` was made.
Source open_checked(Store& store, const Path& folder, const Contents& earlier,
                    std::optional<Source> parsed);

/// Collective: runs `open` until no export has replaced these weights while it ran. Then it runs
/// `read`, and starts again if that fails on replaced files, as NFS lets it even if they are open.
void open_weights_together(const Stages& stages, const std::vector<Path>& paths,
                           c10::function_ref<void()> open, c10::function_ref<void()> read = {});

enum class SourceKind : uint8_t { kCheckpoint, kWeights };

/// Collective: all ranks run `read` on the same files, whose path it returns. `read` may run again.
Path read_together(const Stages& stages, const Path& path, SourceKind kind,
                   c10::function_ref<void(Source&)> read);

}  // namespace shardine::detail
