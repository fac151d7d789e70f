#include "checkpoint/store/files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <atomic>
#include <thread>

namespace shardine::detail {
namespace {

bool is_missing(int error) {
  return error == ENOENT || error == ENOTDIR || error == ENAMETOOLONG || error == ESTALE;
}

/// The last close of a removed file frees its pages and blocks, which a save need not wait for.
/// This holds a large file open, for a thread to close. Not on NFS or FUSE, which would keep the
/// file in its folder meanwhile.
class LateClose {
 public:
  LateClose(const Path& path, const Store::Status& status) {
    struct statfs system{};
    if (status.size >= kLeastBytes && !status.is_link && threads() < kMostThreads &&
        ::statfs(path.c_str(), &system) == 0 && system.f_type != NFS_SUPER_MAGIC &&
        system.f_type != FUSE_SUPER_MAGIC) {
      file_ = Descriptor(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    }
  }
  LateClose(const LateClose&) = delete;
  LateClose& operator=(const LateClose&) = delete;
  ~LateClose() {
    try {
      if (file_) {
        ++threads();
        std::thread([file = std::move(file_)]() mutable {
          std::exchange(file, {});
          --threads();
        }).detach();
      }
    } catch (const std::exception&) {
      --threads();
    }
  }

 private:
  static constexpr int64_t kLeastBytes = int64_t{1} << 20;
  static constexpr int kMostThreads = 64;

  static std::atomic<int>& threads() {
    static std::atomic<int> count = 0;
    return count;
  }

  Descriptor file_;
};

class LocalStore final : public Store {
 public:
  std::optional<Status> status(const Path& path) override {
    struct stat own{};
    if (::lstat(path.c_str(), &own) != 0) {
      if (is_missing(errno)) {
        return std::nullopt;
      }
      throw system_fault("look at", path);
    }
    struct stat target{};
    const bool is_link = S_ISLNK(own.st_mode);
    const struct stat& found = is_link && ::stat(path.c_str(), &target) == 0 ? target : own;
    return Status{.is_folder = S_ISDIR(found.st_mode),
                  .is_link = is_link,
                  .size = found.st_size,
                  .modified = FileTime(std::chrono::seconds(found.st_mtim.tv_sec) +
                                       std::chrono::microseconds(found.st_mtim.tv_nsec / 1000)),
                  .identity = found.st_ino,
                  .access = {.mode = found.st_mode & ALLPERMS, .group = found.st_gid}};
  }

  std::optional<std::vector<std::string>> list(const Path& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename());
    }
    if (error && !is_missing(error.value())) {
      throw Fault("could not list ", folder.string(), ": ", error.message());
    }
    std::ranges::sort(names);
    return error ? std::nullopt : std::optional(std::move(names));
  }

  std::unique_ptr<Reader> open(const Path& path) override {
    std::optional<File> file = File::open_if_there(path);
    return file ? std::make_unique<File>(std::move(*file)) : nullptr;
  }

  std::unique_ptr<Writer> create(const Path& path, const std::optional<Access>& access) override {
    return std::make_unique<NewFile>(path, access);
  }

  void make_folder(const Path& folder, const std::optional<Access>& access) override {
    // Another job may remove an empty parent meanwhile.
    for (int tries = 0; !is_folder(folder); ++tries) {
      if (::mkdir(folder.c_str(), 0777) == 0) {
        grant(folder, access);
        sync(folder.parent_path());
        return;
      }
      const int error = errno;
      if ((error != ENOENT && error != EEXIST) || tries == 3 || !folder.has_parent_path()) {
        throw system_fault("make the folder", folder);
      }
      if (error == EEXIST && exists_now(folder)) {
        continue;
      }
      make_folder(folder.parent_path(), {});
    }
  }

  void sync(const Path& folder) override { sync_path(folder); }

  void remove(const Path& path) override {
    const std::optional<Status> found = status(path);
    if (found && found->is_folder && !found->is_link) {
      // The mount of a bucket refuses this, and drops an empty folder by itself.
      if (::rmdir(path.c_str()) != 0 && !is_missing(errno) && errno != ENOTEMPTY &&
          errno != EEXIST && errno != EPERM && errno != EBUSY) {
        throw system_fault("remove", path);
      }
    } else if (found) {
      const LateClose late(path, *found);
      if (::unlink(path.c_str()) != 0 && !is_missing(errno)) {
        throw system_fault("remove", path);
      }
    }
  }

  Move move(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) == 0) {
      return Move::kDone;
    }
    if (errno == ENOENT || errno == ESTALE) {
      return Move::kMissing;
    }
    if (errno == ENOTEMPTY || errno == EEXIST || errno == ENOTDIR || errno == EISDIR) {
      return Move::kTaken;
    }
    if (is_unsupported(errno)) {
      return Move::kUnsupported;
    }
    throw system_fault(("rename " + from.string() + " to").c_str(), to);
  }

  bool exists_now(const Path& path) override { return appears(path, /*is_expected=*/false); }
  bool await(const Path& path) override { return appears(path, /*is_expected=*/true); }

 private:
  /// NFS caches a failed look-up for up to a minute, until it sees that the folder has changed.
  /// Listing the folder makes it look, and shows whether waiting is of any use.
  bool appears(const Path& path, bool is_expected) {
    using std::chrono::steady_clock;
    constexpr std::chrono::seconds kIfListed{70};
    const std::chrono::seconds otherwise{is_expected ? 5 : 0};
    const auto parent_of = [](const Path& each) {
      return each.has_parent_path() ? each.parent_path() : Path(".");
    };
    for (const auto start = steady_clock::now(); !status(path);) {
      Path missing = path;
      while (missing != parent_of(missing) && !status(parent_of(missing))) {
        missing = parent_of(missing);
      }
      const bool is_listed = is_listed_in(parent_of(missing), missing.filename());
      if (steady_clock::now() - start >= (is_listed ? kIfListed : otherwise)) {
        return false;
      }
      if (is_listed && is_expected && !status(missing)) {
        ::mkdir(missing.c_str(), 0777);  // it fails, and makes FUSE look too
      }
      if (!status(missing)) {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
      }
    }
    return true;
  }

  bool is_listed_in(const Path& folder, const std::string& name) {
    try {
      return std::ranges::binary_search(names_in(folder), name);
    } catch (const Fault&) {
      return false;  // a folder may let us pass, and not list it
    }
  }
};

}  // namespace

Store& local_store() {
  static auto* const store = new LocalStore();  // a save may still use it at exit
  return *store;
}

}  // namespace shardine::detail
