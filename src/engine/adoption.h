#pragma once

#include "comm/communicator.h"
#include "engine/buffers.h"
#include "engine/route/weight_store.h"

namespace shardine::detail {

struct Adoption {
  /// The new parameters, which now have an id.
  ParameterList added;
  /// Each rank's `buffers`.
  std::vector<BufferReports> buffer_reports;
};

/// The agreement that opens a tree of units. It throws on all ranks if their parameters differ.
///
/// A cast, `to_empty`, a load with `assign` or a copy gives a shard other memory, and may do so on
/// some ranks only. All ranks place such a parameter anew, as they do one that is new or a scalar
/// whose replicas differ. `buffers` travels along, which saves the caller an agreement.
Adoption agree_and_adopt(Communicator& communicator, WeightStore& weights, const Site& site,
                         const ParameterList& parameters, BufferReports buffers);

}  // namespace shardine::detail
