#include "comm/header.h"

#include "base/text.h"
#include "device/memory.h"

namespace shardine::detail {

Header::Header(const Site& at) : topic(hash_of(at.topic)), kind(at.kind) {
  at.text().copy(site.data(), site.size() - 1);
}

Digest::Digest(const Header& of, std::string_view message)
    : body(hash_of(message)), body_size(message.size()), has_failed(of.has_failed) {
  const std::array<uint64_t, 8> facts{of.topic,
                                      static_cast<uint64_t>(of.kind),
                                      static_cast<uint64_t>(of.has_seen_threads),
                                      of.steps.steps,
                                      of.steps.unfinished_writes,
                                      static_cast<uint64_t>(of.steps.is_in_step),
                                      static_cast<uint64_t>(of.steps.is_interrupted),
                                      static_cast<uint64_t>(of.steps.matters)};
  header = hash_of({reinterpret_cast<const char*>(facts.data()), sizeof(facts)});
  message.copy(short_body.data(), short_body.size());
}

Headers::Headers(const Header& own, int rank, int ranks)
    : memory_(host_bytes(ranks * sizeof(Header))) {
  std::memcpy(bytes_of(rank).mutable_data_ptr(), &own, sizeof(Header));
}

at::Tensor Headers::bytes_of(int rank) const {
  constexpr auto kSize = static_cast<int64_t>(sizeof(Header));
  return part_of(memory_, {.begin = rank * kSize, .size = kSize});
}

std::span<const Header> Headers::all() const {
  return {static_cast<const Header*>(memory_.const_data_ptr()), memory_.nbytes() / sizeof(Header)};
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
