#pragma once

#include "comm/communicator.h"
#include "engine/parameter/parameter.h"
#include "engine/route/exchange.h"

namespace shardine::detail {

/// Throws unless the engine can train this parameter.
void check_shardable(const std::string& name, const at::Tensor& tensor);

struct Adoption {
  /// The new parameters, which now have an id.
  ParameterList added;
  /// Each rank's `body`.
  std::vector<std::string> bodies;
};

/// The agreement that opens a forward.
///
/// A cast, `to_empty`, a load with `assign` or a copy gives a shard other memory, and may do so on
/// some ranks only. All ranks place such a parameter anew, as they do one that is new or a scalar
/// whose replicas differ. Throws on all ranks if their parameters differ.
/// `body` is brought along for the caller.
Adoption agree_and_adopt(Communicator& communicator, Exchange& exchange, const Site& site,
                         const ParameterList& parameters, std::string_view body);

}  // namespace shardine::detail
