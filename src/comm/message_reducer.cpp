#include "comm/message_reducer.h"

#include "comm/collectives.h"
#include "comm/sum.h"
#include "device/memory.h"

#include <algorithm>

namespace shardine::detail {

std::string MessageReducer::announcement() const {
  std::string used;
  for (const Reduction& reduction : offered_) {
    used.push_back(reduction.gradient.defined() ? 1 : 0);
  }
  return used;
}

void MessageReducer::advance(const Site& site, const std::vector<std::string_view>& announcements) {
  finish(site);
  const size_t ready = std::ranges::min(announcements, {}, &std::string_view::size).size();
  ticket_ = communicator_.post(site, [&](Transfer& transfer) {
    std::vector<bool> used(announcements.size());
    for (size_t i = 0; i < ready; ++i) {
      for (size_t rank = 0; rank < used.size(); ++rank) {
        used[rank] = announcements[rank][i] != 0;
      }
      if (std::ranges::find(used, true) != used.end()) {
        start(std::move(offered_.front()), used, transfer);
      }
      offered_.pop_front();
    }
  });
}

void MessageReducer::start(Reduction reduction, const std::vector<bool>& used, Transfer& transfer) {
  const int rank = communicator_.rank();
  std::vector<at::Tensor> received(used.size());
  for (int peer = 0; peer < communicator_.size(); ++peer) {
    if (peer != rank && used[rank]) {
      transfer.sends.push_back({peer, bytes_of_rows(reduction.gradient, reduction.cut, peer)});
    }
    if (peer != rank && used[peer]) {
      received[peer] = host_bytes(reduction.bytes(rank).size);
      transfer.receives.push_back({peer, received[peer]});
    }
  }
  started_.push_back({std::move(reduction), std::move(received)});
}

void MessageReducer::finish(const Site& site) {
  communicator_.await(site, [&](Clock::time_point deadline) {
    communicator_.transport().wait(ticket_, deadline);
    for (const Started& started : started_) {
      sum(started);
    }
    started_.clear();
  });
}

void MessageReducer::sum(const Started& started) const {
  const Reduction& reduction = started.reduction;
  const int rank = communicator_.rank();
  std::vector<const std::byte*> terms;
  terms.reserve(started.received.size());
  for (const at::Tensor& rows : started.received) {
    terms.push_back(rows.defined() ? static_cast<const std::byte*>(rows.const_data_ptr())
                                   : nullptr);
  }
  terms[rank] = reduction.rows_for(rank);
  const Reduction::Target target = reduction.target();
  sum_in_tree({.target = static_cast<std::byte*>(target.rows.mutable_data_ptr()),
               .terms = terms,
               .bytes = reduction.bytes(rank).size,
               .dtype = reduction.dtype,
               .scale = reduction.scale,
               .accumulate = target.accumulate});
}

void MessageReducer::abandon() {
  offered_.clear();
  started_.clear();
}

}  // namespace shardine::detail
