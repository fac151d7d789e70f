#include "device/plugin.h"

#include "base/text.h"

#include <shardine/error.h>

#include <c10/util/StringUtil.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <filesystem>
#include <iostream>
#include <mutex>
#include <unordered_map>

namespace shardine::detail {
namespace {

struct Probes {
  std::mutex mutex;
  std::unordered_map<c10::DeviceType, KernelProbe> by_type;
  std::unordered_map<c10::Device, bool> verdicts;
};

Probes& probes() {
  static Probes all;
  return all;
}

}  // namespace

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

void register_kernel_probe(c10::DeviceType type, KernelProbe probe) {
  const std::scoped_lock lock(probes().mutex);
  probes().by_type[type] = probe;
  probes().verdicts.clear();
}

bool can_run_kernels(c10::Device device) {
  load_plugin(device.type());
  const std::scoped_lock lock(probes().mutex);
  if (const auto known = probes().verdicts.find(device); known != probes().verdicts.end()) {
    return known->second;
  }
  const KernelProbe probe = probes().by_type[device.type()];
  const std::string problem = probe != nullptr ? probe(device) : "";
  if (!problem.empty()) {
    std::cerr << error_text("device", device, " cannot run Shardine's kernels, so ATen's slower ",
                            "operations take their place: ", problem, "\n");
  }
  return probes().verdicts[device] = probe != nullptr && problem.empty();
}

}  // namespace shardine::detail
