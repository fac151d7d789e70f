#pragma once

// Where checkpoints are kept. It asks no more of a file system than an object store gives: a file
// is written once, from start to end, under a new name, and nothing is locked. Every call throws a
// `Fault` that names its path, and any thread may make it.

#include "checkpoint/store/paths.h"

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <memory>
#include <span>
#include <tuple>

namespace shardine::detail {

using FileTime = std::chrono::system_clock::time_point;

/// A call to the file system has failed.
class SystemFault : public Fault {
 public:
  SystemFault(const char* action, const Path& path, int error)
      : Fault("could not ", action, " ", path.string(), ": ",
              std::generic_category().message(error)),
        error_(error) {}

  /// The value of `errno`.
  [[nodiscard]] int error() const { return error_; }

 private:
  int error_;
};

/// A call to remote storage has failed. That says nothing about the state of the files there.
class RemoteFault : public Fault {
 public:
  using Fault::Fault;
};

/// Who may use a file.
struct Access {
  uint32_t mode;
  uint32_t group;

  static auto fields(auto& self) { return std::tie(self.mode, self.group); }
};

class Store {
 public:
  /// Of what a link leads to, if it leads anywhere.
  struct Status {
    bool is_folder = false;
    bool is_link = false;
    int64_t size = 0;
    FileTime modified = {};  ///< by the store's clock
    uint64_t identity = 0;   ///< with `modified`, it differs once the file is replaced
    Access access = {};
  };

  class Reader {
   public:
    virtual ~Reader() = default;
    [[nodiscard]] virtual const Path& path() const = 0;
    /// When it was opened.
    [[nodiscard]] virtual int64_t size() const = 0;
    virtual void read(int64_t offset, std::span<char> bytes) const = 0;
    [[nodiscard]] std::string read(int64_t offset, int64_t count) const;
    [[nodiscard]] std::string read_all(int64_t longest) const;
  };

  class Writer {
   public:
    virtual ~Writer() = default;
    virtual void append(std::string_view bytes) = 0;
    /// Returns once others see all of it. A store may drop a file that was not closed or finished.
    virtual void close() {}
    /// The same, and it is durable. Without this call a power cut may lose the file.
    virtual void finish() = 0;
  };

  enum class Move : uint8_t { kDone, kMissing, kTaken, kUnsupported };

  virtual ~Store() = default;

  // These three give nothing for a path that does not exist.
  [[nodiscard]] virtual std::optional<Status> status(const Path& path) = 0;
  /// Sorted.
  [[nodiscard]] virtual std::optional<std::vector<std::string>> list(const Path& folder) = 0;
  [[nodiscard]] virtual std::unique_ptr<Reader> open(const Path& path) = 0;

  /// A new file, with that access where the store has such a thing.
  virtual std::unique_ptr<Writer> create(const Path& path, const std::optional<Access>& access) = 0;
  /// With its parents. It may exist.
  virtual void make_folder(const Path& folder, const std::optional<Access>& access) = 0;
  /// Makes the names in a folder durable.
  virtual void sync(const Path& folder) = 0;
  /// A file, or a folder if it is empty. It may be gone already.
  virtual void remove(const Path& path) = 0;
  /// Over a file or an empty folder. A store need not support it, or only for files.
  virtual Move move(const Path& from, const Path& to) = 0;

  /// Whether each call is a request to a server. Such a store moves nothing.
  [[nodiscard]] virtual bool is_remote() const { return false; }
  /// Whether a path exists, even if this host has cached that it does not.
  [[nodiscard]] virtual bool exists_now(const Path& path) { return status(path).has_value(); }
  /// The same for what another host has just made, which may take a moment to show here.
  [[nodiscard]] virtual bool await(const Path& path) { return exists_now(path); }

  /// As `list`, but empty for a folder that does not exist.
  [[nodiscard]] std::vector<std::string> names_in(const Path& folder);
  /// Nothing for a link, or for a path that does not exist.
  [[nodiscard]] std::optional<Access> access_of(const Path& path);
  /// As `open`, but it throws for a file that does not exist.
  [[nodiscard]] std::unique_ptr<Reader> open_existing(const Path& path);
  void write_all(const Path& path, std::string_view text, const std::optional<Access>& access = {});
  /// As `write_all`, but a power cut may lose the file.
  void put(const Path& path, std::string_view text = {});
  /// Visits all that is below a path, and then the path. It follows no link.
  void walk(const Path& path, c10::function_ref<void(const Path&, const Status&)> visit);
  void remove_all(const Path& path);
};

/// The file systems that this host has mounted.
Store& local_store();

/// The store that has a path, which must be `expanded`.
Store& store_of(const Path& path);
/// From now on URLs are served by this store, which must last as long as the process.
void set_remote_store(Store& store);

}  // namespace shardine::detail
