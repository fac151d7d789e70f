#pragma once

// An all-gather of small records on the control channel, in ceil(log2 N) rounds (Bruck et al.,
// 1997). In each round a rank passes on all that it has so far, to a rank twice as far away.

#include "comm/communicator.h"

#include <string>
#include <string_view>

namespace shardine::detail {

/// Every rank's record, in the order of the ranks. All have the same size, which is not 0.
std::string gather_in_rounds(Communicator& communicator, const Site& site, std::string_view record);

/// Takes part without waiting, by passing this record on in the place of all others. Each rank then
/// gets it at least once, and cannot trust the rest.
void flood_rounds(Communicator& communicator, const Site& site, std::string_view record);

}  // namespace shardine::detail
