#pragma once

#include <shardine/group.h>

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <functional>
#include <optional>

namespace c10d {
class Store;
}  // namespace c10d

namespace shardine::detail {

struct Membership {
  int rank;
  int size;
  std::chrono::milliseconds timeout;
  /// As a launcher tells it. Unset, ranks count those that they find on their host.
  std::optional<int> local_rank = {};
};

/// Tells without waiting that a rank is known to have ended, before there is a connection to it.
using HasEnded = std::function<bool(int rank)>;

/// `SHARDINE_TIMEOUT` if it is set, else `fallback`.
std::chrono::milliseconds timeout_from_environment(std::chrono::milliseconds fallback);

/// Collective: the same store under a prefix that no earlier group or run has used. A launcher's
/// store can outlive a restart, with its keys.
c10::intrusive_ptr<c10d::Store> fresh_store(const c10::intrusive_ptr<c10d::Store>& store,
                                            const Membership& membership);

/// A group of one that shares nothing with any other.
Group new_solo_group(std::chrono::milliseconds timeout = std::chrono::minutes(10));

/// One rank of a group whose others do not exist, as on torch's `fake` backend.
Group new_fake_group(const Membership& membership);

/// Collective: a group on a connection of its own. Ranks on one host share memory, unless
/// `SHARDINE_SHARED_MEMORY=0` or they cannot.
Group connect(const c10::intrusive_ptr<c10d::Store>& store, const Membership& membership,
              HasEnded has_ended = {});

/// Collective: the same, for a group that makes its twin and its subgroups through that store too.
Group connect_for_good(const c10::intrusive_ptr<c10d::Store>& store, const Membership& membership);

}  // namespace shardine::detail
