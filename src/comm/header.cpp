#include "comm/header.h"

#include "base/text.h"
#include "comm/collectives.h"
#include "device/memory.h"

namespace shardine::detail {

Header::Header(const Site& at, std::string_view message)
    : topic(hash_of(at.topic)), body_size(message.size()), kind(at.kind) {
  at.text().copy(site.data(), site.size() - 1);
  message.copy(body.data(), body.size());
}

Headers::Headers(const Header& own, int rank, int ranks)
    : memory_(host_bytes(ranks * sizeof(Header))) {
  constexpr auto kSize = static_cast<int64_t>(sizeof(Header));
  bytes_.reserve(ranks);
  for (int each = 0; each < ranks; ++each) {
    bytes_.push_back(part_of(memory_, {.begin = each * kSize, .size = kSize}));
  }
  std::memcpy(bytes_[rank].mutable_data_ptr(), &own, sizeof(Header));
}

std::span<const Header> Headers::all() const {
  return {static_cast<const Header*>(memory_.const_data_ptr()), bytes_.size()};
}

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr size_t kMostNamed = 5;
  if (ranks.size() == 1) {
    return c10::str("rank ", ranks[0]);
  }
  const size_t listed = std::min(ranks.size(), kMostNamed) - 1;
  return c10::str("ranks ", c10::Join(", ", std::span(ranks).first(listed)), " and ",
                  ranks.size() <= kMostNamed ? c10::str(ranks.back())
                                             : c10::str(ranks.size() - listed, " more"));
}

}  // namespace shardine::detail
