#pragma once

// What monitors find out about other ranks, and how a user is told. See Note [Monitors].

#include "comm/site.h"
#include "comm/transport.h"

#include <optional>
#include <string>
#include <tuple>

namespace shardine::detail {

/// A rank that has left its group.
struct Departure {
  int rank = 0;
  /// How far it had come, if it said goodbye.
  std::optional<uint64_t> progress = std::nullopt;

  static auto fields(auto& self) { return std::tie(self.rank, self.progress); }
};

/// The rank that the others are waiting for.
struct Straggler {
  int rank = Unreachable::kUnknown;
  int others = 0;          ///< that are just as far behind
  bool is_silent = false;  ///< its monitor did not answer
  std::string whereabouts = {};

  static auto fields(auto& self) {
    return std::tie(self.rank, self.others, self.is_silent, self.whereabouts);
  }
};

/// Why a group cannot go on.
struct Loss {
  Straggler culprit = {};
  Unreachable::Reason reason = Unreachable::Reason::kEnded;
  /// If a rank has given up by itself: its error, which takes the place of the above.
  std::string error = {};

  static auto fields(auto& self) { return std::tie(self.culprit, self.reason, self.error); }
};

/// The error for `rank`, which is at `site`. `hint` is more sentences, each after a space.
std::string loss_text(const Loss& loss, const Site& site, int rank, std::string_view hint = {});

/// How long a rank waits in silence.
std::chrono::milliseconds patience_for(std::chrono::milliseconds timeout);
/// Says on standard error that `rank` has waited so long.
void warn_of_wait(const Straggler& straggler, const Site& site, int rank,
                  std::chrono::milliseconds waited);

}  // namespace shardine::detail
