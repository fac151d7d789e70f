#include "device/plugin.h"

#include <shardine/error.h>

#include <c10/util/StringUtil.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <filesystem>

namespace shardine::detail {

void load_plugin(c10::DeviceType type) {
  static std::array<std::atomic<bool>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> is_done;
  std::atomic<bool>& done = is_done.at(static_cast<size_t>(type));
  Dl_info library{};
  if (done || ::dladdr(&is_done, &library) == 0) {
    return;
  }
  const auto path = std::filesystem::path(library.dli_fname)
                        .replace_filename("libshardine_" + c10::DeviceTypeName(type, true) + ".so");
  if (std::filesystem::exists(path) && ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) == nullptr) {
    throw Error(c10::str("[shardine.device] could not load ", ::dlerror(),
                         ". Rebuild Shardine against the torch that is installed."));
  }
  done = true;
}

}  // namespace shardine::detail
