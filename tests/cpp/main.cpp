#include "accelerator/accelerator.h"
#include "world.h"

#include <shardine/launch.h>

#include <c10/core/impl/VirtualGuardImpl.h>
#include <gtest/gtest.h>

#include <string>

namespace {

void set_up_accelerator() {
  const char* name = std::getenv("SHARDINE_TEST_DEVICE");
  if (name == nullptr) {
    simulated_install();
    simulated_offer_backend(true);
    simulated_set_device(world().rank() + 1);  // so that nothing is right by default
    return;
  }
  const c10::impl::VirtualGuardImpl backend(at::Device(name).type());
  const int count = std::max<int>(backend.deviceCount(), 1);
  accelerator() =
      at::Device(backend.type(), static_cast<at::DeviceIndex>(world().local_rank() % count));
  backend.setDevice(accelerator());
  ::setenv("SHARDINE_THROUGH_HOST", world().size() > count ? "1" : "0", /*overwrite=*/1);
}

}  // namespace

// usage: shardine_tests [ranks] [GoogleTest's flags]
int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const int ranks = argc > 1 ? std::stoi(argv[1]) : 1;
  return shardine::launch({.ranks = ranks, .timeout = std::chrono::seconds(120)},
                          [](const shardine::Group& group) {
                            world() = group;
                            set_up_accelerator();
                            const int status = RUN_ALL_TESTS();
                            world() = {};
                            if (status != 0) {
                              throw std::runtime_error("tests failed");
                            }
                          });
}
