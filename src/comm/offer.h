#pragma once

// Note [Offers]
// A call that one rank may make alone, or all ranks together, starts with an offer: an agreement
// that other ranks need not come to. It pairs with their next agreement of any kind. A rank that
// came for something else repeats its agreement.

#include "comm/communicator.h"

#include <shardine/group.h>

namespace shardine::detail {

/// While it lives, `world` is the job of this process, and this thread may make offers to it.
class JobScope {
 public:
  explicit JobScope(const Group& world);
  JobScope(const JobScope&) = delete;
  JobScope& operator=(const JobScope&) = delete;
  ~JobScope();
};

/// The ranks that `launch` has joined, or a group of one outside it.
Group launched_world();

/// The launched ranks if all of them make this call for `what`, and else a group of one. It waits
/// until each other rank makes a collective call or ends. Throws if only some make it.
Group ranks_that_join(const std::string& operation, const std::string& what);

}  // namespace shardine::detail
