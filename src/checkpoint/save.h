#pragma once

#include "checkpoint/item.h"
#include "checkpoint/store/files.h"

#include <functional>
#include <memory>

namespace shardine::detail {

class PendingSave;

struct SaveRequest {
  Group group;
  Path path;
  /// Makes the items, to which torch's random state is added. If it throws, all ranks do.
  std::function<std::vector<Item>()> items;
  std::optional<int64_t> keep;
};

/// Collective: see `shardine::save`.
void save_items(const SaveRequest& request);

/// Collective: copies the state, and leaves the rest to a thread. `connect_twin` must give the same
/// ranks on another connection, since the program goes on using the first.
std::shared_ptr<PendingSave> start_saving_items(const SaveRequest& request,
                                                const std::function<Group()>& connect_twin);

}  // namespace shardine::detail
