#include "checkpoint/store/store.h"

#include <atomic>

namespace shardine::detail {
namespace {

std::atomic<Store*>& remote_store() {
  static std::atomic<Store*> store = nullptr;
  return store;
}

}  // namespace

void set_remote_store(Store& store) { remote_store() = &store; }

Store& store_of(const Path& path) {
  if (!is_url(path)) {
    return local_store();
  }
  if (Store* store = remote_store()) {
    return *store;
  }
  throw Fault(in_quotes(path.native()), " is a URL, and remote storage needs Python. Use a ",
              "folder that all ranks see, such as a mount of the bucket");
}

std::string Store::Reader::read(int64_t offset, int64_t count) const {
  std::string bytes(count, '\0');
  read(offset, bytes);
  return bytes;
}

std::string Store::Reader::read_all(int64_t longest) const {
  if (size() > longest) {
    throw Fault(path().string(), " has ", size(), " bytes, more than the limit of ", longest);
  }
  return read(0, size());
}

std::vector<std::string> Store::names_in(const Path& folder) {
  return list(folder).value_or(std::vector<std::string>());
}

std::optional<Access> Store::access_of(const Path& path) {
  const std::optional<Status> found = status(path);
  return found && !found->is_link ? std::optional(found->access) : std::nullopt;
}

std::unique_ptr<Store::Reader> Store::open_existing(const Path& path) {
  std::unique_ptr<Reader> file = open(path);
  if (!file && exists_now(path)) {
    file = open(path);
  }
  if (!file) {
    throw SystemFault("open", path, ENOENT);
  }
  return file;
}

void Store::write_all(const Path& path, std::string_view text,
                      const std::optional<Access>& access) {
  const std::unique_ptr<Writer> file = create(path, access);
  file->append(text);
  file->finish();
}

void Store::put(const Path& path, std::string_view text) {
  const std::unique_ptr<Writer> file = create(path, {});
  file->append(text);
  file->close();
}

void Store::walk(const Path& path, c10::function_ref<void(const Path&, const Status&)> visit) {
  if (const std::optional<Status> found = status(path)) {
    if (found->is_folder && !found->is_link) {
      for (const std::string& name : names_in(path)) {
        walk(path / name, visit);
      }
    }
    visit(path, *found);
  }
}

void Store::remove_all(const Path& path) {
  walk(path, [&](const Path& each, const Status&) { remove(each); });
}

}  // namespace shardine::detail
