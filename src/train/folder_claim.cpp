#include "train/folder_claim.h"

#include "train/log/events.h"

#include <fcntl.h>

#include <algorithm>
#include <thread>

namespace shardine::detail {

FolderClaim::FolderClaim(Path folder) : folder_(std::move(folder)) {
  local_store().make_folder(folder_, {});
  lock();
  earlier_events_ = events_files();
  events_path_ = folder_ / events_file_name();
}

void FolderClaim::lock() {
  // A lock of fcntl's is seen across NFS, and ends with this process even if a child lives on.
  lock_ =
      Descriptor(::open((folder_ / ".shardine-lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  struct flock whole_file{};
  whole_file.l_type = F_WRLCK;
  constexpr int kTries = 30;  // a job that was just killed needs a moment to end
  for (int tries = 1; lock_ && ::fcntl(lock_.get(), F_SETLK, &whole_file) != 0 &&
                      (errno == EAGAIN || errno == EACCES);
       ++tries) {
    if (tries == kTries) {
      throw Fault("another job is training in ", folder_.string(),
                  ". Nothing was changed. Wait for it to end, or use another folder");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

std::vector<Path> FolderClaim::events_files() const {
  std::vector<Path> paths;
  for (const std::string& name : local_store().names_in(folder_)) {
    if (is_events_file_name(name)) {
      paths.push_back(folder_ / name);
    }
  }
  return paths;
}

void FolderClaim::check() const {
  for (const Path& path : events_files()) {
    if (path != events_path_ && !std::ranges::binary_search(earlier_events_, path)) {
      throw Fault("another job has started in ", folder_.string(), " (it writes ",
                  path.filename().string(),
                  "), so this one stops and leaves the checkpoints to it. Give each job its own "
                  "folder");
    }
  }
}

}  // namespace shardine::detail
