#pragma once

#include "comm/communicator.h"
#include "device/streams.h"
#include "engine/parameter/parameter.h"

namespace shardine::detail {

/// Who might edit a whole.
enum class Watch : uint8_t { kForward, kRecomputation, kUser };

/// A checksum of a tensor of bytes, at the speed of memory. It is a scalar on the same device.
at::Tensor checksum_of(const at::Tensor& bytes);

/// The values of a whole, as a line for ranks to compare. It makes the host wait for the device.
std::string edit_line(const Parameter& parameter);
/// Throws, naming the weight, unless all ranks have brought the same lines.
void refuse_different_edits(Communicator& communicator, const Site& site,
                            const std::vector<std::string>& lines);

/// Edits on an accelerator that only a checksum can show: those made through `.data`.
///
/// To read each checksum at once would stall the device at every unit. So they are read when the
/// backward has been queued. By then the whole is gone, and the edit can only be refused.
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
