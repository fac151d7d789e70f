#include "comm/loss.h"

#include "base/text.h"

#include <iostream>

namespace shardine::detail {
namespace {

std::string name_of_rank(int rank) {
  return rank == Unreachable::kUnknown ? "another rank" : c10::str("rank ", rank);
}

std::string facts_about(const Straggler& straggler) {
  std::string text;
  if (straggler.is_silent) {
    text += " It does not answer, so it is stopped or its host cannot be reached.";
  }
  if (!straggler.whereabouts.empty()) {
    text += " It was last seen in " + straggler.whereabouts + ".";
  }
  if (straggler.others > 0) {
    text +=
        c10::str(" ", straggler.others, straggler.others == 1 ? " more rank is" : " more ranks are",
                 " as far behind.");
  }
  return text;
}

}  // namespace

std::string loss_text(const Loss& loss, const Site& site, int rank, std::string_view hint) {
  if (!loss.error.empty()) {
    return loss.error;
  }
  const std::string fate = Unreachable(loss.culprit.rank, loss.reason).what();
  return error_text(
      site.operation, name_of_rank(loss.culprit.rank), " ", fate, " while ",
      loss.culprit.rank == rank ? "the other ranks waited for it, and is now"
                                : c10::str("rank ", rank, " waited for it"),
      " in ", site.text(), ".", facts_about(loss.culprit), hint, site.why_collective,
      " The group cannot be used again; see that rank's output, and restart the job.");
}

std::chrono::milliseconds patience_for(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout / 2, std::chrono::seconds(30));
}

void warn_of_wait(const Straggler& straggler, const Site& site, int rank,
                  std::chrono::milliseconds waited) {
  std::cerr << error_text(
      site.operation, "rank ", rank, " has waited ", std::chrono::duration<double>(waited).count(),
      " s for ", name_of_rank(straggler.rank), " in ", site.text(), ".", facts_about(straggler),
      straggler.is_silent ? ""
                          : " The usual cause is a call that only some ranks make, such as a "
                            "forward under `if rank == 0:` while the others wait in a barrier. "
                            "Every rank must make the same collective calls.",
      site.why_collective, " It keeps waiting until the deadline.\n");
}

}  // namespace shardine::detail
