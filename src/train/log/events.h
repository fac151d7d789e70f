#pragma once

// TensorBoard's event files: records with checksums, each an `Event` in protobuf's wire format.

#include <shardine/train/step.h>

namespace shardine::detail {

/// Those of later runs sort after it.
std::string events_file_name();

/// What a file begins with. TensorBoard drops what earlier files have from that step on.
std::string start_events(int64_t step);
std::string scalar_events(int64_t step, const Metrics& metrics);

}  // namespace shardine::detail
