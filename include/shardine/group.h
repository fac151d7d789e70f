#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <memory>
#include <string_view>

namespace shardine {

namespace detail {
class Communicator;
}  // namespace detail

/// The ranks that talk to each other. A small handle: copies share one connection.
///
/// Every rank must make the same collective calls in the same order, from one thread at a time.
/// Ranks that do not get an `Error` that says what each was doing. After a rank has died or missed
/// the deadline, every call throws a `PeerError`.
class Group {
 public:
  /// A group of one.
  Group();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// This rank's index on its host. A model gets the accelerator with that index by default.
  [[nodiscard]] int local_rank() const;
  /// "solo", "shared memory", "gloo" or "shared memory and gloo".
  [[nodiscard]] std::string_view transport() const;

  /// How long this rank waits for another before it throws.
  [[nodiscard]] std::chrono::milliseconds timeout() const;
  void set_timeout(std::chrono::milliseconds timeout) const;

  /// Collective: returns once every rank has called it.
  void barrier() const;
  /// Collective: the sum of every rank's tensor, with the same bits on all.
  [[nodiscard]] at::Tensor sum(const at::Tensor& tensor) const;
  /// Collective: the tensor of rank `from`. All ranks pass the same shape and dtype.
  [[nodiscard]] at::Tensor broadcast(const at::Tensor& tensor, int from = 0) const;

  /// Collective: the ranks that pass the same `color`, in the order of their `key` and then of
  /// their rank here. It has a connection of its own, and a model that is sharded over it waits for
  /// no other rank.
  [[nodiscard]] Group split(int color, int key = 0) const;

  bool operator==(const Group&) const = default;

  // Not part of the API: only the library's own code knows this type.
  explicit Group(std::shared_ptr<detail::Communicator> communicator);
  [[nodiscard]] detail::Communicator& communicator() const { return *communicator_; }

 private:
  std::shared_ptr<detail::Communicator> communicator_;
};

}  // namespace shardine
