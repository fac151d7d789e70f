#include "comm/connect.h"

#include "base/environment.h"
#include "comm/backends.h"
#include "comm/c10d/gloo_transport.h"
#include "comm/communicator.h"
#include "comm/hub.h"
#include "comm/lobby.h"
#include "comm/mixed_transport.h"
#include "comm/monitor.h"
#include "comm/shared/shared_transport.h"
#include "compat/gloo_backend.h"
#include "device/memory.h"

#include <sys/socket.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <algorithm>
#include <numeric>
#include <set>

namespace shardine::detail {
namespace {

/// What Gloo opens on each interface, beside its connections.
constexpr int kDescriptorsOfGloo = 8;

struct Invitation {
  std::string hub;    ///< the name of its Unix socket
  std::string token;  ///< only the group's ranks know it

  static auto fields(auto& self) { return std::tie(self.hub, self.token); }
};

/// Collective: connects every rank's monitor to a hub, and returns the group's token too. The hub
/// listens on the network only if a rank cannot reach it otherwise.
std::pair<std::shared_ptr<Monitor>, std::string> connect_monitor(Lobby& lobby,
                                                                 const Membership& membership) {
  using Reports = std::vector<std::string>;
  std::vector<Descriptor> listeners;
  const auto invitation = deserialize<Invitation>(
      lobby.confer([] { return std::string(); },
                   [&](const Reports& /*reports*/) {
                     const Invitation own{.hub = random_name(), .token = random_name()};
                     listeners.push_back(listen_on_this_host(own.hub, SOCK_STREAM));
                     return serialize(own);
                   }));

  Descriptor socket;
  std::unique_ptr<Hub> hub;
  const std::string address = lobby.confer(
      [&] {
        if (membership.rank != 0) {
          socket = call_on_this_host(invitation.hub, SOCK_STREAM);
        }
        return serialize(membership.rank == 0 || socket);
      },
      [&](const Reports& are_near) {
        NetworkListener far;
        if (!std::ranges::all_of(are_near, deserialize<bool>)) {
          far = listen_on_network();
          listeners.push_back(std::move(far.socket));
        }
        hub = std::make_unique<Hub>(membership.size, invitation.token, std::move(listeners));
        socket = hub->take_socket();
        return far.address;
      });

  std::shared_ptr<Monitor> monitor;
  lobby.confer(
      [&] {
        monitor = std::make_shared<Monitor>(membership.rank, invitation.token,
                                            socket ? std::move(socket) : call_over_network(address),
                                            std::move(hub));
        return std::string();
      },
      [](const Reports& /*reports*/) { return std::string(); });
  return {monitor, invitation.token};
}

/// What all ranks must have alike.
struct Settings {
  std::string shared_memory = environment("SHARDINE_SHARED_MEMORY").value_or("1");
  int interfaces = gloo_interfaces_in_environment();

  static auto fields(auto& self) { return std::tie(self.shared_memory, self.interfaces); }
};

bool may_share_memory(const std::vector<Settings>& settings) {
  const std::string& first = settings[0].shared_memory;
  for (size_t rank = 1; rank < settings.size(); ++rank) {
    if (settings[rank].shared_memory != first) {
      throw Error(error_text("connect", "SHARDINE_SHARED_MEMORY is ", first, " on rank 0 and ",
                             settings[rank].shared_memory, " on rank ", rank,
                             ". Set it alike on all."));
    }
  }
  if (first != "0" && first != "1") {
    throw Error(error_text("connect", "SHARDINE_SHARED_MEMORY must be 0 or 1, got '", first, "'."));
  }
  return first == "1";
}

/// Sets up a group's transports. Its ranks talk through their monitors meanwhile.
class Connection {
 public:
  Connection(const Membership& membership, c10::intrusive_ptr<c10d::Store> store,
             std::shared_ptr<Monitor> monitor)
      : membership_(membership), store_(std::move(store)), monitor_(std::move(monitor)) {}

  /// Collective.
  Group make_group(const std::string& token) {
    const std::vector<Settings> settings = share(Settings());
    const bool may_share = may_share_memory(settings);
    find_hosts(token);
    on_one_host_ = std::ranges::count(hosts_, 0) == membership_.size;
    const int rank = membership_.rank;
    const auto earlier =
        static_cast<int>(std::count(hosts_.begin(), hosts_.begin() + rank, hosts_[rank]));
    if (!may_share) {
      std::iota(hosts_.begin(), hosts_.end(), 0);
    }
    std::unique_ptr<Transport> transport = may_share ? connect_near() : nullptr;
    if (std::ranges::count(hosts_, 0) < membership_.size) {
      std::unique_ptr<Transport> far = connect_far(settings);
      transport = transport ? std::make_unique<MixedTransport>(std::move(transport),
                                                               neighbours_->ranks(), std::move(far))
                            : std::move(far);
    }
    Group group(std::make_shared<Communicator>(rank, hosts_, std::move(transport), neighbours_,
                                               monitor_, membership_.timeout));
    group.communicator().local_rank = membership_.local_rank.value_or(earlier);
    return group;
  }

  [[nodiscard]] bool is_on_one_host() const { return on_one_host_; }

 private:
  /// Every rank's value.
  template <typename T>
  std::vector<T> share(const T& value) {
    return deserialize_each<T>(monitor_->share(serialize(value), deadline()));
  }
  void barrier() { monitor_->share({}, deadline()); }
  [[nodiscard]] Clock::time_point deadline() const { return Clock::now() + membership_.timeout; }

  /// For each rank, the first on its host. Unless all of a host see each other, each is on its own.
  void find_hosts(const std::string& token) {
    const std::string name = random_name();
    neighbours_ = std::make_shared<Neighbours>(name, token, membership_.rank, membership_.size);
    neighbours_->connect(share(name));
    barrier();
    neighbours_->accept();
    monitor_->note_neighbours(neighbours_);
    const std::vector<std::vector<int>> views = share(neighbours_->ranks());
    for (const std::vector<int>& view : views) {
      const bool is_mutual =
          std::ranges::all_of(view, [&](int rank) { return views[rank] == view; });
      hosts_.push_back(is_mutual ? view[0] : static_cast<int>(hosts_.size()));
    }
  }

  /// Shared memory among the ranks of this host, or null if this rank is on its own.
  std::unique_ptr<Transport> connect_near() {
    const int rank = membership_.rank;
    const std::vector<int> near = neighbours_->ranks();
    const auto size = static_cast<int>(std::ranges::count(hosts_, hosts_[rank]));
    const auto index = static_cast<int>(std::ranges::find(near, rank) - near.begin());
    std::string problem;
    const auto attempt = [&](c10::function_ref<void()> step) {
      try {
        if (size > 1 && problem.empty()) {
          step();
        }
      } catch (const Error& error) {
        problem = error.what();
      }
    };
    Descriptor memory;
    std::unique_ptr<Transport> transport;
    attempt([&] {
      memory = index == 0 ? make_memory_file(SharedTransport::memory_size(size)) : Descriptor();
      for (int other = 1; memory && other < size; ++other) {
        neighbours_->send(memory, near[other]);
      }
    });
    barrier();
    attempt([&] {
      transport = std::make_unique<SharedTransport>(
          memory ? std::move(memory) : neighbours_->receive(near[0]), index, size, neighbours_,
          monitor_);
    });
    split_hosts_with(share(problem));
    return std::ranges::count(hosts_, hosts_[rank]) > 1 ? std::move(transport) : nullptr;
  }

  /// The ranks of a host on which one has a problem with shared memory are each on their own.
  void split_hosts_with(const std::vector<std::string>& problems) {
    std::set<int> split;
    for (int rank = 0; rank < membership_.size; ++rank) {
      if (problems[rank].empty()) {
        continue;
      }
      if (split.empty() && rank == membership_.rank) {
        warn_of_no_shared_memory(rank, problems[rank]);
      }
      split.insert(hosts_[rank]);
    }
    for (int rank = 0; rank < membership_.size; ++rank) {
      hosts_[rank] = split.contains(hosts_[rank]) ? rank : hosts_[rank];
    }
  }

  std::unique_ptr<Transport> connect_far(const std::vector<Settings>& settings) {
    const int interfaces = settings[0].interfaces;
    for (size_t rank = 1; rank < settings.size(); ++rank) {
      if (settings[rank].interfaces != interfaces) {
        throw Error(error_text("connect", "GLOO_SOCKET_IFNAME names ", interfaces,
                               " interfaces on rank 0 and ", settings[rank].interfaces, " on rank ",
                               rank, ". Name as many on all."));
      }
    }
    // Gloo aborts the process if it cannot accept a connection.
    reserve_descriptors(interfaces * (membership_.size + kDescriptorsOfGloo));
    const GlooOptions options{.rank = membership_.rank,
                              .size = membership_.size,
                              .timeout = membership_.timeout,
                              .on_one_host = on_one_host_};
    if (!can_gloo_connect_lazily()) {
      const auto store = c10::make_intrusive<c10d::PrefixStore>("control channel", store_);
      return std::make_unique<GlooTransport>(messages_on(make_gloo_backend(store, options)),
                                             monitor_);
    }
    GlooMessages messages = messages_on(
        make_lazy_gloo_backend(options, [&](const std::string& own) { return share(own); }));
    messages.is_lazy = true;
    if (on_one_host_) {
      connect_all_pairs(messages);
    }
    return std::make_unique<GlooTransport>(std::move(messages), monitor_);
  }

  /// Gloo asks a caller for no token, so any process could claim a connection that is not made yet.
  void connect_all_pairs(const GlooMessages& messages) {
    Transfer transfer;
    for (int peer = 0; peer < membership_.size; ++peer) {
      if (peer != membership_.rank) {
        transfer.sends.push_back({peer, host_bytes(1).zero_()});
        transfer.receives.push_back({peer, host_bytes(1)});
      }
    }
    GlooTransport transport(messages, monitor_);
    transport.wait(transport.post(std::move(transfer)), deadline());
  }

  Membership membership_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::shared_ptr<Monitor> monitor_;
  std::shared_ptr<Neighbours> neighbours_;
  std::vector<int> hosts_;
  bool on_one_host_ = false;
};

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

c10::intrusive_ptr<c10d::Store> fresh_store(const c10::intrusive_ptr<c10d::Store>& store,
                                            const Membership& membership) {
  return Lobby(store, membership).fresh_store();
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

Group connect(const c10::intrusive_ptr<c10d::Store>& store, const Membership& membership,
              HasEnded has_ended) {
  if (membership.size == 1) {
    may_share_memory({Settings()});
    return new_solo_group(membership.timeout);
  }
  const PlainTensorScope plain;
  Lobby lobby(store, membership, std::move(has_ended));
  const auto [monitor, token] = connect_monitor(lobby, membership);
  const Site site = connecting_site();
  const Monitor::Wait waiting(*monitor, site, patience_for(membership.timeout));
  try {
    Connection connection(membership, lobby.fresh_store(), monitor);
    Group group = connection.make_group(token);
    group.communicator().backends().use_store(lobby.fresh_store(), connection.is_on_one_host());
    group.barrier();  // connects the peers of an agreement, so that a rank that fails need not wait
    return group;
  } catch (const Unreachable& problem) {
    throw PeerError(loss_text(monitor->blame(problem), site, membership.rank));
  } catch (const std::exception& error) {
    monitor->give_up(
        error_text("connect", "rank ", membership.rank, " failed: ", summary_of(error)));
    throw;
  }
}

Group connect_for_good(const c10::intrusive_ptr<c10d::Store>& store, const Membership& membership) {
  Group group = connect(store, membership);
  group.communicator().twin = [=, twin = std::optional<Group>()]() mutable {
    return twin ? *twin : twin.emplace(connect(store, membership));
  };
  group.communicator().connect_some = [=](const std::string& name, const Membership& some) {
    return connect_for_good(c10::make_intrusive<c10d::PrefixStore>(name, store), some);
  };
  return group;
}

}  // namespace shardine::detail
