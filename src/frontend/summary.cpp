#include <shardine/summary.h>

#include "base/text.h"
#include "comm/shared/mapping.h"
#include "device/activity.h"
#include "device/host_memory.h"
#include "device/memory.h"
#include "device/streams.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

namespace shardine {

Summary summary() {
  using namespace detail;  // NOLINT(*-using-namespace)
  return {.forwards = total_of(Count::kForwards),
          .backwards = total_of(Count::kBackwards),
          .steps = total_of(Count::kSteps),
          .gathers_on_demand = total_of(Count::kGathersOnDemand),
          .check_seconds = seconds_in(Activity::kCheck),
          .gather_seconds = seconds_in(Activity::kGather),
          .reduce_seconds = seconds_in(Activity::kReduce),
          .step_seconds = seconds_in(Activity::kStep),
          .wait_seconds = seconds_in(Activity::kWait),
          .bytes_sent = total_of(Count::kBytesSent),
          .bytes_received = total_of(Count::kBytesReceived),
          .host_bytes = static_cast<int64_t>(proportional_memory()),
          .device_bytes = allocated_on(accelerator_in_use()),
          .lacks_page_map = has_missed_page_map()};
}

Summary operator-(Summary later, const Summary& earlier) {
  const auto subtract = [&](auto... members) { ((later.*members -= earlier.*members), ...); };
  subtract(&Summary::forwards, &Summary::backwards, &Summary::steps, &Summary::gathers_on_demand,
           &Summary::check_seconds, &Summary::gather_seconds, &Summary::reduce_seconds,
           &Summary::step_seconds, &Summary::wait_seconds, &Summary::bytes_sent,
           &Summary::bytes_received);
  return later;
}

std::ostream& operator<<(std::ostream& out, const Summary& summary) {
  using detail::readable_bytes;
  const int64_t forwards = std::max<int64_t>(summary.forwards, 1);
  std::ostringstream table;
  const auto row = [&](const char* name, const std::string& total, const std::string& each) {
    table << std::left << std::setw(9) << name << std::right << std::setw(13) << total
          << std::setw(13) << each << '\n';
  };
  const auto time_row = [&](const char* name, double seconds) {
    row(name, c10::str(std::fixed, std::setprecision(3), seconds, " s"),
        c10::str(std::fixed, std::setprecision(2), seconds * 1e3 / static_cast<double>(forwards),
                 " ms"));
  };
  table << summary.forwards << " forwards, " << summary.backwards << " backwards, " << summary.steps
        << " steps";
  if (summary.gathers_on_demand > 0) {
    table << ", " << summary.gathers_on_demand << " gathers on demand";
  }
  table << '\n';
  row("", "in all", "per forward");
  time_row("check", summary.check_seconds);
  time_row("gather", summary.gather_seconds);
  time_row("reduce", summary.reduce_seconds);
  time_row("step", summary.step_seconds);
  time_row("wait", summary.wait_seconds);
  row("sent", readable_bytes(summary.bytes_sent), readable_bytes(summary.bytes_sent / forwards));
  row("received", readable_bytes(summary.bytes_received),
      readable_bytes(summary.bytes_received / forwards));
  table << "memory: " << readable_bytes(summary.host_bytes) << " on the host";
  if (summary.device_bytes > 0) {
    table << ", " << readable_bytes(summary.device_bytes) << " on the device";
  }
  if (summary.lacks_page_map) {
    table << "\nslow checks: /proc/self/pagemap cannot be read, so each pass compares all weights";
  }
  return out << table.str() << '\n';
}

}  // namespace shardine
