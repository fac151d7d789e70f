#pragma once

#include "device/streams.h"

#include <string>
#include <vector>

namespace shardine::detail {

/// Edits on an accelerator that only a checksum can show: those made through `.data`.
///
/// To read each checksum at once would stall the device at every unit. So they are read when the
/// backward has been queued. By then the unsharded parameter is gone, and the edit can only be
/// refused.
class LateEdits {
 public:
  explicit LateEdits(const Streams& streams) : streams_(streams) {}

  void add(const std::string& title, at::Tensor before, at::Tensor after);
  /// At the end of a pass: throws if a weight has changed. What this pass added may wait for the
  /// next.
  void check(bool may_postpone);

 private:
  void check_sent();

  const Streams& streams_;
  std::vector<std::string> titles_;
  std::vector<at::Tensor> checksums_;  ///< before and after, for each title
  std::vector<std::string> sent_titles_;
  at::Tensor sent_;  ///< on its way to the host
  Mark arrived_;
};

}  // namespace shardine::detail
