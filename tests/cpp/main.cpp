#include "world.h"

#include <shardine/launch.h>

#include <gtest/gtest.h>

#include <string>

// usage: shardine_tests [ranks] [GoogleTest's flags]
int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const int ranks = argc > 1 ? std::stoi(argv[1]) : 1;
  return shardine::launch({.ranks = ranks, .timeout = std::chrono::seconds(120)},
                          [](const shardine::Group& group) {
                            world() = group;
                            const int status = RUN_ALL_TESTS();
                            world() = {};
                            if (status != 0) {
                              throw std::runtime_error("tests failed");
                            }
                          });
}
