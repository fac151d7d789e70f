// The store for URLs. Its requests go through shardine._checkpoint.remote, and so through fsspec.

#include "bindings.h"
#include "checkpoint/store/files.h"

namespace shardine::python {
namespace {

using detail::Path;
using detail::Store;

/// Runs `call` with the module and the URL, on any thread. An error becomes a `RemoteFault`.
auto request(const char* action, const Path& path, const auto& call) {
  const py::gil_scoped_acquire acquired;
  try {
    return call(py::module_::import("shardine._checkpoint.remote"),
                py::bytes(detail::expanded(path).native()));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) {
      throw;
    }
    std::string cause = py::str(error.value());
    cause.erase(cause.find_last_not_of(". \n") + 1);
    throw detail::RemoteFault("could not ", action, " ", path.string(), ": ",
                              std::string(py::str(error.type().attr("__name__"))), ": ", cause);
  }
}

class RemoteReader final : public Store::Reader {
 public:
  RemoteReader(Path path, int64_t size) : path_(std::move(path)), size_(size) {}

  [[nodiscard]] const Path& path() const override { return path_; }
  [[nodiscard]] int64_t size() const override { return size_; }

  void read(int64_t offset, std::span<char> bytes) const override {
    if (!bytes.empty()) {
      request("read", path_, [&](const py::module_& remote, const py::bytes& url) {
        remote.attr("read_into")(url, offset,
                                 py::memoryview::from_memory(bytes.data(), std::ssize(bytes)));
      });
    }
  }

 private:
  Path path_;
  int64_t size_;
};

class RemoteWriter final : public Store::Writer {
 public:
  explicit RemoteWriter(Path path) : path_(std::move(path)) {
    request("write", path_, [&](const py::module_& remote, const py::bytes& url) {
      upload_ = remote.attr("Upload")(url);
    });
  }
  RemoteWriter(const RemoteWriter&) = delete;
  RemoteWriter& operator=(const RemoteWriter&) = delete;
  ~RemoteWriter() override {
    const PyGILState_STATE gil = PyGILState_Ensure();
    Py_XDECREF(PyObject_CallMethod(upload_.ptr(), "abandon", nullptr));
    PyErr_Clear();
    Py_XDECREF(upload_.release().ptr());
    PyGILState_Release(gil);
  }

  void append(std::string_view bytes) override {
    if (!bytes.empty()) {
      request("write", path_, [&](const auto&...) {
        upload_.attr("append")(py::memoryview::from_memory(bytes.data(), std::ssize(bytes)));
      });
    }
  }
  void close() override { finish(); }
  void finish() override {
    request("write", path_, [&](const auto&...) { upload_.attr("finish")(); });
  }

 private:
  Path path_;
  py::object upload_;
};

class RemoteStore final : public Store {
 public:
  std::optional<Status> status(const Path& path) override {
    using Facts = std::optional<std::tuple<bool, int64_t, int64_t, uint64_t>>;
    const Facts facts = request("look at", path, [](const py::module_& remote, const auto& url) {
      return py::cast<Facts>(remote.attr("status")(url));
    });
    if (!facts) {
      return std::nullopt;
    }
    const auto [is_folder, size, microseconds, identity] = *facts;
    return Status{.is_folder = is_folder,
                  .size = size,
                  .modified = detail::FileTime(std::chrono::microseconds(microseconds)),
                  .identity = identity};
  }

  std::optional<std::vector<std::string>> list(const Path& folder) override {
    return request("list", folder, [](const py::module_& remote, const auto& url) {
      return py::cast<std::optional<std::vector<std::string>>>(remote.attr("names_in")(url));
    });
  }

  std::unique_ptr<Reader> open(const Path& path) override {
    const std::optional<Status> found = status(path);
    if (found && found->is_folder) {
      throw detail::SystemFault("open", path, EISDIR);
    }
    return found ? std::make_unique<RemoteReader>(path, found->size) : nullptr;
  }

  std::unique_ptr<Writer> create(const Path& path,
                                 const std::optional<detail::Access>& /*access*/) override {
    return std::make_unique<RemoteWriter>(path);
  }

  void make_folder(const Path& folder, const std::optional<detail::Access>& /*access*/) override {
    request("make the folder", folder,
            [](const py::module_& remote, const auto& url) { remote.attr("make_folder")(url); });
  }

  void remove(const Path& path) override {
    request("remove", path,
            [](const py::module_& remote, const auto& url) { remote.attr("remove")(url); });
  }

  void sync(const Path& /*folder*/) override {}
  Move move(const Path& /*from*/, const Path& /*to*/) override { return Move::kUnsupported; }
  [[nodiscard]] bool is_remote() const override { return true; }
};

}  // namespace

void bind_remote_store(py::module_& module) {
  detail::set_remote_store(*new RemoteStore());  // a save may still use it at exit
  module.def("is_url", [](const std::string& path) { return detail::is_url(path); });
}

}  // namespace shardine::python
