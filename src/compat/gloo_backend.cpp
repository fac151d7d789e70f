#include "compat/gloo_backend.h"

#include "base/environment.h"
#include "base/serialize.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <map>
#include <sstream>

namespace shardine::detail {
namespace {

using Gloo = c10d::ProcessGroupGloo;

/// No message is ever sent with it.
constexpr int kProbeTag = 0x7ffffff1;

std::vector<std::string> interface_names() {
  std::vector<std::string> names;
  std::istringstream list(environment("GLOO_SOCKET_IFNAME").value_or(""));
  for (std::string name; std::getline(list, name, ',');) {
    names.push_back(name);
  }
  return names;
}

c10::intrusive_ptr<Gloo::Options> gloo_settings(const GlooOptions& options, bool is_lazy) {
  auto settings = Gloo::Options::create(is_lazy ? std::chrono::years(1) : options.timeout);
  for (const std::string& name : interface_names()) {
    settings->devices.push_back(Gloo::createDeviceForInterface(name, is_lazy));
  }
  if (settings->devices.empty()) {
    settings->devices.push_back(options.on_one_host
                                    ? Gloo::createDeviceForHostname("127.0.0.1", is_lazy)
                                    : Gloo::createDefaultDevice(is_lazy));
  }
  return settings;
}

/// A lazy Gloo backend only writes its addresses when it is made, and reads others' later.
class AddressBook final : public c10d::HashStore {
 public:
  using Entries = std::map<std::string, std::vector<uint8_t>>;

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    own_[key] = value;
  }
  [[nodiscard]] const Entries& own() const { return own_; }
  void add_entries(const Entries& entries) {
    for (const auto& [key, value] : entries) {
      HashStore::set(key, value);
    }
  }

 private:
  Entries own_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const GlooOptions& options) {
  return c10::make_intrusive<Gloo>(store, options.rank, options.size,
                                   gloo_settings(options, /*is_lazy=*/false));
}

c10::intrusive_ptr<c10d::Backend> make_lazy_gloo_backend(
    const GlooOptions& options,
    c10::function_ref<std::vector<std::string>(const std::string&)> share) {
  const auto book = c10::make_intrusive<AddressBook>();
  auto backend = c10::make_intrusive<Gloo>(book, options.rank, options.size,
                                           gloo_settings(options, /*is_lazy=*/true));
  for (const std::string& entries : share(serialize(book->own()))) {
    book->add_entries(deserialize<AddressBook::Entries>(entries));
  }
  return backend;
}

bool can_gloo_connect_lazily() {
  return environment("GLOO_DEVICE_TRANSPORT").value_or("TCP") == "TCP";
}

int gloo_interfaces_in_environment() {
  return std::max(static_cast<int>(interface_names().size()), 1);
}

int gloo_interfaces_of(c10d::Backend& backend) {
  auto* gloo = dynamic_cast<Gloo*>(&backend);
  return gloo != nullptr ? static_cast<int>(gloo->getOptions()->devices.size()) : 1;
}

// A receive throws at once on a closed connection. On an open one it stays unmatched, and Gloo lets
// go of its buffer with the work.
bool has_gloo_lost(c10d::Backend& backend, int rank) {
  if (dynamic_cast<Gloo*>(&backend) == nullptr || c10d::getDefaultGlooLazyInit()) {
    return false;
  }
  std::vector<at::Tensor> nothing{at::empty({1}, at::kByte)};
  try {
    backend.recv(nothing, rank, kProbeTag);
    return false;
  } catch (const std::runtime_error&) {
    return true;
  }
}

}  // namespace shardine::detail
