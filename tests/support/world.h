#pragma once

#include <shardine/group.h>

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <string_view>

/// The ranks that run the tests.
inline shardine::Group& world() {
  static shardine::Group group;
  return group;
}

/// The simulated one, unless SHARDINE_TEST_DEVICE names a real one.
inline at::Device& accelerator() {
  static at::Device device(at::kPrivateUse1);
  return device;
}

/// Whether gradients on that device are summed as a fixed tree, and not in the backend's order.
inline bool sums_in_order(at::Device device) {
  const char* form = std::getenv("SHARDINE_COLLECTIVES");
  return world().size() <= 2 ||
         (form != nullptr ? std::string_view(form) == "ordered" : device.is_cpu());
}

/// Whether `action` throws an error whose text has all the `parts`.
testing::AssertionResult throws_with(const auto& action,
                                     std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const std::exception& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return testing::AssertionFailure() << "no '" << part << "' in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

inline testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                         double tolerance = 1e-5) {
  if (actual.sizes() == expected.sizes() && actual.dtype() == expected.dtype() &&
      actual.allclose(expected, tolerance, tolerance)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got\n" << actual << "\nexpected\n" << expected;
}
