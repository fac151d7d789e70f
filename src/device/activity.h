#pragma once

// Where this process's time and traffic go, for the profiler and for `summary`.

#include <ATen/record_function.h>

#include <chrono>
#include <cstdint>
#include <string_view>

namespace shardine::detail {

enum class Activity : uint8_t { kCheck, kGather, kReduce, kStep, kWait };

/// Counts its lifetime towards an activity, less that of the scopes inside it. In a profiler's
/// trace it is the range "shardine::<activity> <subject>".
class ActivityScope {
 public:
  /// `subject` must outlive the scope. Without one, it takes that of the scope around it.
  explicit ActivityScope(Activity activity, std::string_view subject = {});
  ActivityScope(const ActivityScope&) = delete;
  ActivityScope& operator=(const ActivityScope&) = delete;
  ~ActivityScope();

 private:
  Activity activity_;
  std::string_view subject_;
  ActivityScope* outer_;
  std::chrono::steady_clock::time_point begin_;
  std::chrono::nanoseconds inside_{};
  at::RecordFunction range_{at::RecordScope::USER_SCOPE};
};

enum class Count : uint8_t {
  kForwards,
  kBackwards,
  kSteps,
  kGathersOnDemand,
  kBytesSent,
  kBytesReceived
};

void add_to(Count count, int64_t amount = 1);

/// Since the process began.
int64_t total_of(Count count);
double seconds_in(Activity activity);

}  // namespace shardine::detail
