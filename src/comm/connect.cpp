#include "comm/connect.h"

#include "base/environment.h"
#include "comm/c10d/gloo_transport.h"
#include "comm/communicator.h"
#include "comm/mixed_transport.h"
#include "comm/monitor.h"
#include "comm/shared/shared_transport.h"
#include "compat/gloo_backend.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

namespace shardine::detail {
namespace {

std::string random_name() {
  std::random_device random;
  return c10::str(std::hex, random(), random(), random());
}

/// Waits for ranks in the store. It polls, so that it can say who is missing.
class Lobby {
 public:
  Lobby(c10d::Store& store, const Membership& membership)
      : store_(store), membership_(membership) {}

  void wait_for(int rank, c10::function_ref<bool()> has_come) const {
    for (std::chrono::milliseconds pause{1}; !has_come();
         pause = std::min(2 * pause, kLongestPause)) {
      if (Clock::now() >= deadline_) {
        throw PeerError(error_text("connect", "rank ", rank, " did not join rank ",
                                   membership_.rank, " within ",
                                   static_cast<double>(membership_.timeout.count()) / 1000,
                                   " s. Every rank must set up its group at the same point."));
      }
      std::this_thread::sleep_for(pause);
    }
  }

  [[nodiscard]] std::string get(int rank, const std::string& key) const {
    wait_for(rank, [&] { return store_.check({key}); });
    return store_.get_to_str(key);
  }

  /// Every rank's `value`, by rank.
  std::vector<std::string> share(const std::string& key, const std::string& value) const {
    store_.set(c10::str(key, "/", membership_.rank), value);
    std::vector<std::string> values;
    values.reserve(membership_.size);
    for (int rank = 0; rank < membership_.size; ++rank) {
      values.push_back(get(rank, c10::str(key, "/", rank)));
    }
    return values;
  }

  void barrier(const std::string& key) const { share(key, {}); }

 private:
  static constexpr std::chrono::milliseconds kLongestPause{50};
  c10d::Store& store_;
  Membership membership_;
  Clock::time_point deadline_ = Clock::now() + membership_.timeout;
};

bool agree_on_sharing(const Lobby& lobby) {
  const auto settings = lobby.share("sharing", environment("SHARDINE_SHARED_MEMORY").value_or("1"));
  if (const Difference difference = first_difference(settings); difference.rank != 0) {
    throw Error(error_text("connect", "SHARDINE_SHARED_MEMORY is ", difference.first,
                           " on rank 0 and ", difference.theirs, " on rank ", difference.rank,
                           ". Set it alike on all."));
  }
  if (settings[0] != "0" && settings[0] != "1") {
    throw Error(
        error_text("connect", "SHARDINE_SHARED_MEMORY must be 0 or 1, got '", settings[0], "'."));
  }
  return settings[0] == "1";
}

/// For each rank, the first on its host. Unless all of a host see each other, each is on its own.
std::vector<int> agree_on_hosts(const Lobby& lobby, const std::vector<int>& near) {
  const std::vector<std::string> views = lobby.share("neighbours", serialize(near));
  std::vector<int> hosts;
  for (const std::string& view : views) {
    const auto ranks = deserialize<std::vector<int>>(view);
    const bool is_mutual =
        std::ranges::all_of(ranks, [&](int rank) { return views[rank] == view; });
    hosts.push_back(is_mutual ? ranks[0] : static_cast<int>(hosts.size()));
  }
  return hosts;
}

/// Collective: shared memory among `members`, or null if this rank is the only one.
std::unique_ptr<Transport> connect_near(const Lobby& lobby, int rank,
                                        const std::vector<int>& members,
                                        const std::shared_ptr<Neighbours>& neighbours) {
  const auto size = static_cast<int>(members.size());
  const auto index = static_cast<int>(std::ranges::find(members, rank) - members.begin());
  Descriptor memory;
  for (int other = 1; index == 0 && other < size; ++other) {
    if (!memory) {
      memory = make_memory_file(SharedTransport::memory_size(size));
    }
    neighbours->send(memory, members[other]);
  }
  lobby.barrier("memory sent");
  if (index != 0) {
    memory = neighbours->receive(members[0]);
  }
  return memory ? std::make_unique<SharedTransport>(memory, index, size, neighbours) : nullptr;
}

}  // namespace

std::chrono::milliseconds timeout_from_environment(std::chrono::milliseconds fallback) {
  constexpr double kLongest = 1e8;
  const auto text = environment("SHARDINE_TIMEOUT");
  if (!text) {
    return std::min(fallback, std::chrono::milliseconds(static_cast<int64_t>(kLongest * 1000)));
  }
  char* end = nullptr;
  const double seconds = std::strtod(text->c_str(), &end);
  if (*end != '\0' || !(seconds >= 0.001)) {
    throw Error(error_text(
        "connect", "SHARDINE_TIMEOUT must be a positive number of seconds, got '", *text, "'."));
  }
  return std::chrono::milliseconds(static_cast<int64_t>(std::min(seconds, kLongest) * 1000));
}

// Each rank asks under a name that it has just drawn, so no answer from an earlier run can reach
// it. Rank 0 may read an earlier run's question, so it answers until it hears back.
c10::intrusive_ptr<c10d::Store> fresh_store(const c10::intrusive_ptr<c10d::Store>& store,
                                            const Membership& membership) {
  const Lobby lobby(*store, membership);
  const auto question = [](int rank) { return c10::str("shardine/question/", rank); };
  const auto answer = [](const std::string& name) { return "shardine/answer/" + name; };
  std::string prefix = "shardine/" + random_name();
  const auto receipt = [&](int rank) { return c10::str(prefix, "/receipt/", rank); };
  if (membership.rank != 0) {
    const std::string name = random_name();
    store->set(question(membership.rank), name);
    prefix = lobby.get(0, answer(name));
    store->set(receipt(membership.rank), name);
  }
  for (int rank = 1; membership.rank == 0 && rank < membership.size; ++rank) {
    std::string answered;
    lobby.wait_for(rank, [&] {
      if (std::string name = lobby.get(rank, question(rank)); name != answered) {
        store->set(answer(name), prefix);
        answered = std::move(name);
      }
      return store->check({receipt(rank)});
    });
  }
  return c10::make_intrusive<c10d::PrefixStore>(prefix, store);
}

Group new_solo_group(std::chrono::milliseconds timeout) {
  return Group(std::make_shared<Communicator>(0, std::vector{0},
                                              std::make_unique<NoTransport>("solo"), nullptr,
                                              std::make_shared<Monitor>(), timeout));
}

Group new_fake_group(const Membership& membership) {
  std::vector<int> hosts(membership.size);
  std::iota(hosts.begin(), hosts.end(), 0);
  return Group(std::make_shared<Communicator>(membership.rank, std::move(hosts),
                                              std::make_unique<NoTransport>("fake"), nullptr,
                                              std::make_shared<Monitor>(), membership.timeout));
}

Group connect(const c10::intrusive_ptr<c10d::Store>& store, const Membership& membership) {
  const auto [rank, size, timeout] = membership;
  const Lobby lobby(*store, membership);
  const bool may_share = agree_on_sharing(lobby);
  if (size == 1) {
    return new_solo_group(timeout);
  }

  if (rank == 0) {
    store->set("token", random_name());
  }
  const std::string name = random_name();
  const auto neighbours = std::make_shared<Neighbours>(name, lobby.get(0, "token"), rank, size);
  neighbours->connect(lobby.share("listening", name));
  lobby.barrier("connected");
  neighbours->accept();
  const std::vector<int> near = neighbours->ranks();
  std::vector<int> hosts = agree_on_hosts(lobby, near);
  const bool on_one_host = std::ranges::count(hosts, 0) == size;
  if (!may_share) {
    std::iota(hosts.begin(), hosts.end(), 0);
  }

  const auto monitor = std::make_shared<Monitor>();
  std::unique_ptr<Transport> transport = connect_near(
      lobby, rank, std::ranges::count(hosts, hosts[rank]) > 1 ? near : std::vector{rank},
      neighbours);
  if (!may_share || !on_one_host) {
    auto far = std::make_unique<GlooTransport>(
        messages_on(make_gloo_backend(
            store, {.rank = rank, .size = size, .timeout = timeout, .on_one_host = on_one_host})),
        monitor);
    if (transport) {
      transport = std::make_unique<MixedTransport>(std::move(transport), near, std::move(far));
    } else {
      transport = std::move(far);
    }
  }
  Group group(std::make_shared<Communicator>(rank, std::move(hosts), std::move(transport),
                                             neighbours, monitor, timeout));
  group.barrier();  // the store's host may leave after this
  return group;
}

}  // namespace shardine::detail
