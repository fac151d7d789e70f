#pragma once

// TensorBoard's event files: records with checksums, each an `Event` in protobuf's wire format.

#include <shardine/train/step.h>

namespace shardine::detail {

/// Those of later runs sort after it.
std::string events_file_name();
bool is_events_file_name(const std::string& name);

/// What a file begins with.
std::string version_event();
/// TensorBoard drops what earlier files have from that step on.
std::string restart_event(int64_t step);
/// The names must be UTF-8.
std::string scalar_events(int64_t step, const Metrics& metrics);

}  // namespace shardine::detail
