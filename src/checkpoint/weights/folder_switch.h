#pragma once

// Note [Switching]
// Libraries read an export by fixed names, in a folder that also has the user's own files and may
// be a mount point. So several files must change at one instant, while the folder stays:
//
// 1. The hidden folder of the write has the new files in `new`. It gets hard links to the old ones
//    in `old`, and a symbolic link `current` that leads to `old`.
// 2. Each name becomes a link to `current/<name>`. Readers still see the old files.
// 3. One rename makes `current` lead to `new`.
// 4. Each link is replaced by the file that it leads to, or removed if it leads nowhere.
//
// Step 4 alone also finishes the switch of a killed write, whichever side of step 3 it was on.
//
// Without links the old files go before the new ones come, so a reader never sees a mix, but for a
// moment it sees neither. A write that is killed then is finished by the next write or load.

#include "checkpoint/store/store.h"

namespace shardine::detail {

/// Where in its hidden folder a write puts its files.
inline constexpr const char* kNewFiles = "new";

/// A lock on changing the files of a folder. `hidden` is a write's hidden folder in it.
class FolderSwitch {
 public:
  /// Waits for other writes, and finishes those that were killed.
  explicit FolderSwitch(Path hidden);
  FolderSwitch(const FolderSwitch&) = delete;
  FolderSwitch& operator=(const FolderSwitch&) = delete;
  ~FolderSwitch();

  /// Each of these relative paths gets its new file, or is removed if it has none.
  void run(std::vector<Path> names);

 private:
  [[nodiscard]] bool try_links(const std::vector<Path>& names) const;

  Path hidden_;
};

}  // namespace shardine::detail
