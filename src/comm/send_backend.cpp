#include "comm/send_backend.h"

#include "comm/communicator.h"
#include "device/memory.h"

#include <algorithm>
#include <bit>
#include <map>

namespace shardine::detail {
namespace {

std::vector<std::vector<int>> members_by_host(const Communicator& communicator,
                                              const std::vector<int>& ranks) {
  std::map<int, std::vector<int>> by_host;
  for (int member = 0; member < std::ssize(ranks); ++member) {
    by_host[communicator.host_of(ranks[member])].push_back(member);
  }
  std::vector<std::vector<int>> hosts;
  for (auto& [host, members] : by_host) {
    if (by_host.size() == 1 || members.size() == 1 ||
        members.size() * by_host.size() != ranks.size()) {
      return {};
    }
    hosts.push_back(std::move(members));
  }
  return hosts;
}

}  // namespace

SendBackend::SendBackend(Communicator& communicator, std::vector<int> ranks,
                         std::unique_ptr<Transport> transport)
    : ranks_(std::move(ranks)),
      index_(static_cast<int>(std::ranges::find(ranks_, communicator.rank()) - ranks_.begin())),
      hosts_(members_by_host(communicator, ranks_)),
      own_transport_(std::move(transport)),
      transport_(own_transport_ ? *own_transport_ : communicator.transport()) {}

at::Tensor SendBackend::row(const at::Tensor& rows, int member) const {
  return bytes_of(row_of(rows, member, size()));
}

Unfinished::Stage SendBackend::post(Transfer transfer) {
  return [this, ticket = transport_.post(std::move(transfer))](Clock::time_point deadline) {
    transport_.wait(ticket, deadline);
  };
}

Unfinished SendBackend::all_gather(const at::Tensor& rows, const at::Tensor& own) {
  return hosts_.empty() ? exchange(rows_of(rows), std::vector(size(), own))
                        : all_gather_by_host(rows, own);
}

Unfinished SendBackend::all_gather_by_host(const at::Tensor& rows, const at::Tensor& own) {
  const std::vector<int>& near = *std::ranges::find_if(
      hosts_, [&](const std::vector<int>& host) { return std::ranges::count(host, index_) > 0; });
  const size_t place = std::ranges::find(near, index_) - near.begin();
  Transfer between;
  Transfer within;
  for (const std::vector<int>& host : hosts_) {
    const int partner = host[place];
    const at::Tensor passed = partner == index_ ? bytes_of(own) : row(rows, partner);
    if (partner != index_) {
      between.sends.push_back({ranks_[partner], bytes_of(own)});
      between.receives.push_back({ranks_[partner], passed});
    }
    for (size_t other = 0; other < near.size(); ++other) {
      if (other != place) {
        within.sends.push_back({ranks_[near[other]], passed});
        within.receives.push_back({ranks_[near[other]], row(rows, host[other])});
      }
    }
  }
  const auto second = std::make_shared<Unfinished::Stage>();
  return {.relay =
              [=, this, first = post(std::move(between))](Clock::time_point deadline) {
                first(deadline);
                *second = post(within);
              },
          .finish = [second](Clock::time_point deadline) { (*second)(deadline); }};
}

std::vector<at::Tensor> SendBackend::rows_of(const at::Tensor& rows) const {
  std::vector<at::Tensor> each(size());
  for (int member = 0; member < size(); ++member) {
    each[member] = row(rows, member);
  }
  return each;
}

Unfinished SendBackend::exchange(at::TensorList received, at::TensorList sent) {
  Transfer transfer;
  for (int step = 1; step < size(); ++step) {
    const int member = (index_ + step) % size();
    transfer.sends.push_back({ranks_[member], bytes_of(sent[member])});
    transfer.receives.push_back({ranks_[member], bytes_of(received[member])});
  }
  return {.finish = post(std::move(transfer))};
}

Unfinished SendBackend::all_to_all(const at::Tensor& received_rows, const at::Tensor& sent_rows) {
  return exchange(rows_of(received_rows), rows_of(sent_rows));
}

// Along a binomial tree: counted from the root, a member gets it from the one whose number lacks
// its highest bit.
Unfinished SendBackend::broadcast(const at::Tensor& tensor, int from) {
  const int number = (index_ + size() - from) % size();
  const auto to = [&](int other) {
    return Message{ranks_[(other + from) % size()], bytes_of(tensor)};
  };
  const auto highest = static_cast<int>(std::bit_floor(static_cast<unsigned>(number)));
  Transfer from_parent;
  if (number > 0) {
    from_parent.receives.push_back(to(number - highest));
  }
  Transfer to_children;
  for (int bit = std::max(2 * highest, 1); number + bit < size(); bit *= 2) {
    to_children.sends.push_back(to(number + bit));
  }
  return {.relay = [=, this, first = post(std::move(from_parent))](Clock::time_point deadline) {
    first(deadline);
    post(to_children)(deadline);
  }};
}

Unfinished SendBackend::reduce_scatter(const at::Tensor& /*own*/, const at::Tensor& /*rows*/) {
  TORCH_INTERNAL_ASSERT(false, "messages cannot sum");
}

Unfinished SendBackend::all_reduce(const at::Tensor& /*tensor*/) {
  TORCH_INTERNAL_ASSERT(false, "messages cannot sum");
}

void SendBackend::abort() {
  if (own_transport_) {
    own_transport_->close();
  }
}

}  // namespace shardine::detail
