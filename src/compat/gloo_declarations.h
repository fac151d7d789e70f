#pragma once

// torch ships ProcessGroupGloo.hpp without the Gloo headers that it includes. The build stands this
// file in for each of them. It declares just what that header mentions; Shardine itself makes and
// calls none of these types.

#include <chrono>
#include <string>
#include <vector>

// NOLINTBEGIN: the names and shapes are Gloo's
namespace gloo {

class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};

namespace transport {
class Device;
class UnboundBuffer {
 public:
  virtual ~UnboundBuffer();
};
}  // namespace transport

namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string& key, const std::vector<char>& data) = 0;
  virtual std::vector<char> get(const std::string& key) = 0;
  virtual void wait(const std::vector<std::string>& keys) = 0;
  virtual void wait(const std::vector<std::string>& keys,
                    const std::chrono::milliseconds& timeout) = 0;
};
}  // namespace rendezvous

}  // namespace gloo
// NOLINTEND
