#include "train/log/events.h"

#include "checkpoint/format/crc.h"
#include "train/raw_bytes.h"

#include <bit>
#include <chrono>

namespace shardine::detail {
namespace {

constexpr const char* kEventsPrefix = "events.out.tfevents.";
constexpr const char* kEventsSuffix = ".shardine";

enum class Wire : uint8_t { kVarint = 0, kDouble = 1, kBytes = 2, kFloat = 5 };

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) {
    bytes += static_cast<char>(value | 0x80);
  }
  return bytes + static_cast<char>(value);
}

std::string field(uint64_t number, Wire wire, const std::string& bytes) {
  return varint((number << 3) | static_cast<uint64_t>(wire)) +
         (wire == Wire::kBytes ? varint(bytes.size()) : "") + bytes;
}

std::string with_masked_crc(const std::string& bytes) {
  const uint32_t crc = crc32c(bytes);
  return bytes + raw_bytes<uint32_t>(std::rotr(crc, 15) + 0xa282ead8);
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// The fields of an Event.
constexpr uint64_t kWallTime = 1;
constexpr uint64_t kStep = 2;
constexpr uint64_t kFileVersion = 3;
constexpr uint64_t kSummary = 5;
constexpr uint64_t kSessionLog = 7;

std::string record(int64_t step, uint64_t kind, const std::string& content) {
  const std::string event =
      field(kWallTime, Wire::kDouble, raw_bytes<double>(seconds_since_1970())) +
      field(kStep, Wire::kVarint, varint(step)) + field(kind, Wire::kBytes, content);
  return with_masked_crc(raw_bytes<uint64_t>(event.size())) + with_masked_crc(event);
}

}  // namespace

std::string events_file_name() {
  return kEventsPrefix + std::to_string(seconds_since_1970()) + kEventsSuffix;
}

bool is_events_file_name(const std::string& name) {
  return name.starts_with(kEventsPrefix) && name.ends_with(kEventsSuffix);
}

std::string version_event() { return record(0, kFileVersion, "brain.Event:2"); }

std::string restart_event(int64_t step) {
  const std::string status_is_start = field(1, Wire::kVarint, varint(1));
  return record(step, kSessionLog, status_is_start);
}

std::string scalar_events(int64_t step, const Metrics& metrics) {
  std::string values;
  for (const auto& [name, value] : metrics) {
    const std::string tag_and_value =
        field(1, Wire::kBytes, name) +
        field(2, Wire::kFloat, raw_bytes<float>(static_cast<float>(value)));
    values += field(1, Wire::kBytes, tag_and_value);
  }
  return record(step, kSummary, values);
}

}  // namespace shardine::detail
