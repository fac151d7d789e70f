#pragma once

#include "comm/communicator.h"
#include "engine/buffers.h"
#include "engine/route/route.h"

namespace shardine::detail {

struct Adoption {
  /// The new parameters, which now have an id.
  ParameterList added;
  /// Each rank's `buffers`, or one list if they are the same.
  std::vector<BufferReports> buffer_reports;
  /// Whether the copies that were retained from earlier passes are current.
  bool keeps_retained = true;
  /// A digest of the model and of every rank's `needs`.
  uint64_t schedule_key = 0;
};

/// The agreement that opens a tree of units. It throws on all ranks if their parameters differ.
///
/// A cast, `to_empty`, a load with `assign` or a copy gives a shard other memory, and may do so on
/// some ranks only. All ranks place such a parameter anew, as they do one that is new or a scalar
/// whose replicas differ. `buffers` travels along, which saves the caller an agreement. So does
/// `needs`, a digest of what else decides which collectives the pass will need.
Adoption agree_and_adopt(Communicator& communicator, Route& route, const Site& site,
                         const ParameterList& parameters, BufferReports buffers, uint64_t needs);

/// Whether the shard has moved. Throws if it cannot be used where it is now.
bool has_moved(const Parameter& parameter, int rank);

}  // namespace shardine::detail
