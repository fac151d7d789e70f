#include "engine/edits/late_edits.h"

#include "base/text.h"
#include "device/memory.h"

#include <shardine/error.h>

#include <ATen/ops/stack.h>

namespace shardine::detail {

void LateEdits::add(const std::string& title, at::Tensor before, at::Tensor after) {
  titles_.push_back(title);
  checksums_.push_back(std::move(before));
  checksums_.push_back(std::move(after));
}

void LateEdits::check(bool may_postpone) {
  std::vector<std::string> titles = std::exchange(titles_, {});
  const std::vector<at::Tensor> checksums = std::exchange(checksums_, {});
  check_sent();
  if (titles.empty()) {
    return;
  }
  const PlainTensorScope plain;
  sent_ = at::stack(checksums).to(at::kCPU, /*non_blocking=*/true);
  sent_titles_ = std::move(titles);
  arrived_ = streams_.mark(Role::kCompute);
  if (!may_postpone) {
    check_sent();
  }
}

void LateEdits::check_sent() {
  Streams::wait_on_host(std::exchange(arrived_, nullptr));
  const std::vector<std::string> titles = std::exchange(sent_titles_, {});
  for (size_t i = 0; i < titles.size(); ++i) {
    if (const int64_t* pair = sent_.const_data_ptr<int64_t>() + (2 * i); pair[0] != pair[1]) {
      throw Error(error_text(
          "forward", "the weight ", titles[i], " was edited through `.data` in a forward, which ",
          "on an accelerator shows too late to keep the edit. Edit the weight itself under ",
          "no_grad, or edit the shard between steps."));
    }
  }
}

}  // namespace shardine::detail
