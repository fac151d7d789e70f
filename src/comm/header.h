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

/// The fixed-size message that each rank sends in an agreement.
struct Header {
  uint64_t topic = 0;  ///< its hash
  uint64_t body_size = 0;
  StepCount::Report steps;
  Site::Kind kind = Site::Kind::kWeights;
  bool has_failed = false;  ///< then the body is the cause, cut to fit
  bool has_seen_threads = false;
  std::array<char, 208> site{};
  std::array<char, 768> body{};  ///< a longer body follows in a message of its own

  Header(const Site& at, std::string_view message);

  [[nodiscard]] bool holds_body() const { return body_size <= body.size(); }
  [[nodiscard]] std::string_view inline_body() const {
    return {body.data(), std::min<size_t>(body_size, body.size())};
  }
  [[nodiscard]] bool is_offer() const { return kind == Site::Kind::kOffer; }
};

/// One header for each rank, in the memory that a transport sends from and receives into.
class Headers {
 public:
  Headers(const Header& own, int rank, int ranks);

  [[nodiscard]] const at::Tensor& bytes_of(int rank) const { return bytes_[rank]; }
  [[nodiscard]] std::span<const Header> all() const;

 private:
  at::Tensor memory_;
  std::vector<at::Tensor> bytes_;
};

/// "rank 1", "ranks 1 and 2", "ranks 1, 2, 3, 4 and 12 more"
std::string name_ranks(const std::vector<int>& ranks);

}  // namespace shardine::detail
