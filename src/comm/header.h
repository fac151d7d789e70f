#pragma once

#include "comm/site.h"
#include "comm/step_count.h"

#include <ATen/core/Tensor.h>

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardine::detail {

/// What a rank says of itself in an agreement. It travels only if the ranks' digests differ.
struct Header {
  uint64_t topic = 0;  ///< its hash
  StepCount::Report steps;
  Site::Kind kind = Site::Kind::kWeights;
  bool has_failed = false;
  bool has_seen_threads = false;
  std::array<char, 208> site{};
  std::array<char, 768> cause{};  ///< of the failure, cut to fit

  Header() = default;
  explicit Header(const Site& at);

  [[nodiscard]] bool is_offer() const { return kind == Site::Kind::kOffer; }
};

/// What every rank learns of every other in an agreement.
struct Digest {
  uint64_t header = 0;  ///< a hash of all but its texts
  uint64_t body = 0;    ///< a hash
  uint64_t body_size = 0;
  bool has_failed = false;
  std::array<char, 39> short_body{};  ///< the body itself, if it fits

  Digest() = default;
  Digest(const Header& of, std::string_view message);

  [[nodiscard]] bool holds_body() const { return body_size <= short_body.size(); }
  [[nodiscard]] std::string_view held_body() const { return {short_body.data(), body_size}; }
};

/// One header for each rank, in the memory that a transport sends from and receives into.
class Headers {
 public:
  Headers(const Header& own, int rank, int ranks);

  [[nodiscard]] at::Tensor bytes_of(int rank) const;
  [[nodiscard]] std::span<const Header> all() const;

 private:
  at::Tensor memory_;
};

/// "rank 1", "ranks 1 and 2", "ranks 1, 2, 3, 4 and 12 more"
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace shardine::detail
