#include "comm/rounds.h"

#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {
namespace {

/// Sends the first records of `from`, and receives those that follow them into `into`. Record i of
/// either is that of the i-th rank after this one.
Transport::Ticket post_round(Communicator& communicator, const Site& site, int distance,
                             const at::Tensor& from, const at::Tensor& into) {
  const int ranks = communicator.size();
  const int64_t each = from.numel() / ranks;
  const int64_t bytes = std::min(distance, ranks - distance) * each;
  return communicator.post(site, [&](Transfer& transfer) {
    transfer.sends.push_back({(communicator.rank() + ranks - distance) % ranks,
                              part_of(from, {.begin = 0, .size = bytes})});
    transfer.receives.push_back({(communicator.rank() + distance) % ranks,
                                 part_of(into, {.begin = distance * each, .size = bytes})});
  });
}

}  // namespace

std::string gather_in_rounds(Communicator& communicator, const Site& site,
                             std::string_view record) {
  const at::Tensor records = host_bytes(record.size() * communicator.size());
  char* data = static_cast<char*>(records.mutable_data_ptr());
  record.copy(data, record.size());
  for (int distance = 1; distance < communicator.size(); distance *= 2) {
    communicator.wait(site, post_round(communicator, site, distance, records, records));
  }
  std::string by_rank(records.nbytes(), '\0');
  char* end = data + records.nbytes();
  std::rotate_copy(data, end - (record.size() * communicator.rank()), end, by_rank.begin());
  return by_rank;
}

void flood_rounds(Communicator& communicator, const Site& site, std::string_view record) {
  const at::Tensor copies = host_bytes(record.size() * communicator.size());
  for (size_t at = 0; at < copies.nbytes(); at += record.size()) {
    record.copy(static_cast<char*>(copies.mutable_data_ptr()) + at, record.size());
  }
  const at::Tensor ignored = host_bytes(copies.nbytes());
  for (int distance = 1; distance < communicator.size(); distance *= 2) {
    post_round(communicator, site, distance, copies, ignored);
  }
}

}  // namespace shardine::detail
