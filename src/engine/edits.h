#pragma once

#include "comm/communicator.h"
#include "engine/parameter.h"

namespace shardine::detail {

/// A checksum of a tensor of bytes, at the speed of memory.
uint64_t digest_of(const at::Tensor& bytes);

/// The values of a whole, as a line for ranks to compare.
std::string edit_line(const Parameter& parameter);
/// Throws, naming the weight, unless all ranks have brought the same lines.
void refuse_different_edits(Communicator& communicator, const Site& site,
                            const std::vector<std::string>& lines);

/// Collective, once some rank has edited a whole. If all made the same edits, as a clamp or a mask
/// does, they go into the shards, and the model ends as it would unsharded. Otherwise all throw.
void settle_edits(Communicator& communicator, const Site& site, Parameters edited);

}  // namespace shardine::detail
