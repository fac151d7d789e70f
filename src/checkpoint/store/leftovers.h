#pragma once

// The hidden files and folders that a write puts beside its target, and how to remove those that a
// killed write has left. Their names do not contain the target's name, because frameworks find
// checkpoints by the names in a folder.

#include "checkpoint/store/claim.h"

namespace shardine::detail {

/// Empty files that keep a hidden folder from being removed, since the files around it are not
/// settled: a switch is changing them (folder_switch.h), or they are being written in place.
inline constexpr const char* kSwitchingMark = "switching";
inline constexpr const char* kInPlaceMark = "in-place";

/// The hidden folder of a write; and the reverse.
std::string partial_name(const WriteId& id);
WriteId id_of_partial(const Path& hidden);
/// Whether a write gives that name to something hidden, or did so in format version 1.
bool is_hidden_name(const std::string& name);
/// Whether a path has such a name, or is a folder in which a killed save or removal has left no
/// checkpoint, and which holds nothing else.
bool is_leftover(Store& store, const Path& path);
/// Version 1 moved a checkpoint to `<name>.previous` while it replaced it. Without the hidden
/// folder of a save that was killed then, that is a copy of the user's.
bool was_moved_aside_by_version_1(Store& store, const Path& target);

/// The hidden folders in a folder that have that mark.
std::vector<Path> partials_marked(Store& store, const Path& folder, const char* mark);

/// Makes the hidden folder, with a file in it, if the store can rename such a folder there.
bool stage_for_rename(Store& store, const Path& parent, const WriteId& id);

/// Tells later saves beside `target` to look into it. The parent need not allow that.
void leave_note(Store& store, const Path& target, const WriteId& id, bool is_folder_ours);
void remove_note(Store& store, const Path& target, const WriteId& id);

/// Removes what abandoned writes have left in a folder, and in those that their notes name. What
/// cannot be removed is harmless, and stays. `now` is as for `tidy`, and `own` is the name that the
/// caller writes.
void remove_leftovers(Store& store, const Path& folder, FileTime now, const std::string& own = "");

}  // namespace shardine::detail
