#pragma once

#include "world.h"

#include <torch/types.h>
#include <unistd.h>

#include <filesystem>

/// A test whose ranks share a new folder.
class InFolder : public testing::Test {
 protected:
  void SetUp() override {
    const auto id = world().broadcast(torch::tensor(int64_t{::getpid()})).item<int64_t>();
    folder = std::filesystem::temp_directory_path() / ("shardine-test-" + std::to_string(id));
  }
  void TearDown() override {
    world().barrier();
    if (world().rank() == 0) {
      std::filesystem::remove_all(folder);
    }
  }

  std::filesystem::path folder;
};
