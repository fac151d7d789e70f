#include "compat/gloo_backend.h"

#include "base/environment.h"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <sstream>

namespace shardine::detail {

c10::intrusive_ptr<c10d::Backend> make_gloo_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const GlooOptions& options) {
  using Gloo = c10d::ProcessGroupGloo;
  auto settings = Gloo::Options::create(options.timeout);
  std::istringstream interfaces(environment("GLOO_SOCKET_IFNAME").value_or(""));
  for (std::string name; std::getline(interfaces, name, ',');) {
    settings->devices.push_back(Gloo::createDeviceForInterface(name));
  }
  if (settings->devices.empty()) {
    settings->devices.push_back(options.on_one_host ? Gloo::createDeviceForHostname("127.0.0.1")
                                                    : Gloo::createDefaultDevice());
  }
  return c10::make_intrusive<Gloo>(store, options.rank, options.size, settings);
}

}  // namespace shardine::detail
