#include "engine/edits/edits.h"

#include "device/memory.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace shardine::detail {
namespace {

// Fletcher's two running sums, the second of which sees values move, in lanes that vectorize. The
// words are mixed first, so that changes to sign bits alone cannot cancel.
uint64_t digest_of(const at::Tensor& bytes) {
  constexpr size_t kLanes = 8;
  std::array<uint64_t, kLanes> sums{};
  std::array<uint64_t, kLanes> sums_of_sums{};
  std::string_view rest(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  for (; rest.size() >= sizeof(sums); rest.remove_prefix(sizeof(sums))) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint64_t word = 0;
      std::memcpy(&word, rest.data() + (lane * sizeof(word)), sizeof(word));
      sums[lane] += word ^ (word >> 47U);
      sums_of_sums[lane] += sums[lane];
    }
  }
  const auto view = [](const auto& words) {
    return std::string_view(reinterpret_cast<const char*>(words.data()), sizeof(words));
  };
  return hash_of(rest, hash_of(view(sums), hash_of(view(sums_of_sums))));
}

}  // namespace

at::Tensor checksum_of(const at::Tensor& bytes) {
  const PlainTensorScope plain;
  if (bytes.is_cpu()) {
    return at::scalar_tensor(static_cast<int64_t>(digest_of(bytes)), at::kLong);
  }
  // The sum of its words, and of the bytes that are left over.
  const int64_t in_words = bytes.storage_offset() % 8 == 0 ? bytes.numel() / 8 * 8 : 0;
  const at::Tensor sum = elements_of(bytes.narrow(0, 0, in_words), at::kLong).sum();
  return in_words == bytes.numel() ? sum : sum.add(bytes.slice(0, in_words).sum());
}

void refuse_different_edits(Communicator& communicator, const Site& site,
                            const std::vector<std::string>& lines) {
  if (const Difference difference = first_difference(lines); difference.rank != 0) {
    const std::string& line = difference.first.empty() ? difference.theirs : difference.first;
    communicator.refuse(error_text(site.operation, "the weight ", line.substr(line.find(' ') + 1),
                                   " was edited in ", site.topic, ", and rank 0 and rank ",
                                   difference.rank,
                                   " left different values in it. Make the same edit on every ",
                                   "rank, or edit the shard between steps."));
  }
}

std::string edit_line(const Parameter& parameter) {
  return c10::str(checksum_of(parameter.memory).item<int64_t>(), " ", parameter.title(), "\n");
}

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
