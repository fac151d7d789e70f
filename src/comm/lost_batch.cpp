#include "comm/lost_batch.h"

#include "base/text.h"

#include <c10/core/GradMode.h>

#include <algorithm>

namespace shardine::detail {

void LostBatch::note_agreement(const Site& site) {
  if (site.kind == Site::Kind::kForward) {
    forwards_.insert(hash_of(site.topic));
    awaits_backward_ = awaits_backward_ || c10::GradMode::is_enabled();
  } else if (site.kind == Site::Kind::kGradients) {
    forwards_.clear();
    awaits_backward_ = false;
  }
}

std::optional<std::string> LostBatch::note_failure(std::span<const Header> headers, int rank) {
  const std::set<uint64_t> forwards = std::exchange(forwards_, {});
  const bool awaited_backward = std::exchange(awaits_backward_, false);
  const bool has_gradients = std::ranges::count(headers, Site::Kind::kGradients, &Header::kind) > 0;
  // Between a forward and its backward, ranks may sum their losses, or run a second model.
  const auto is_in_batch = [&](const Header& header) {
    if (header.kind == Site::Kind::kForward) {
      return awaited_backward && !has_gradients && !forwards.contains(header.topic);
    }
    return header.kind == Site::Kind::kGradients ||
           (header.kind == Site::Kind::kIndependent && awaited_backward);
  };
  std::vector<int> gone_on;
  for (int each = 0; each < std::ssize(headers); ++each) {
    if (headers[each].kind == Site::Kind::kForward && !is_in_batch(headers[each])) {
      gone_on.push_back(each);
    }
  }
  if (gone_on.empty() || std::ranges::none_of(headers, is_in_batch)) {
    return std::nullopt;
  }
  if (is_in_batch(headers[rank])) {
    lost_ = {.topic = headers[gone_on[0]].topic, .lost_by = name_ranks(gone_on)};
  }
  return c10::str(" Most likely ", name_ranks(gone_on), " caught an error in this batch, in the ",
                  "loss for example, and went on without the others; see the output there.");
}

void LostBatch::lose_next_forward(const std::vector<int>& gone_on) {
  lost_ = {.topic = std::nullopt, .lost_by = name_ranks(gone_on)};
}

std::optional<std::string> LostBatch::take(const Site& site) {
  const std::optional<Forward> lost = std::exchange(lost_, std::nullopt);
  if (!lost ||
      (lost->topic ? *lost->topic != hash_of(site.topic) : site.kind != Site::Kind::kForward)) {
    return std::nullopt;
  }
  return error_text(site.operation, "this forward is dropped, because ", lost->lost_by,
                    " had already gone on to this batch when the last error ended it there. All "
                    "ranks are now at the same batch again. Handle this error like that one.");
}

}  // namespace shardine::detail
