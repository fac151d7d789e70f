#pragma once

#include "comm/connect.h"
#include "comm/site.h"
#include "comm/transport.h"

#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

namespace shardine::detail {

/// Where ranks rendezvous before they are connected: the program's store. Each rank talks only to
/// rank 0, so it makes a few requests whatever their number. It polls, so that it can say who is
/// missing.
class Lobby {
 public:
  /// Collective: waits for all ranks, and agrees on a prefix that no earlier group or run has used.
  Lobby(c10::intrusive_ptr<c10d::Store> store, const Membership& membership,
        HasEnded has_ended = {});

  /// The store under that prefix.
  [[nodiscard]] c10::intrusive_ptr<c10d::Store> fresh_store() const;

  /// Collective: every rank makes a report, and all get what rank 0 decides from these. If either
  /// function throws, all ranks do.
  std::string confer(c10::function_ref<std::string()> report,
                     c10::function_ref<std::string(const std::vector<std::string>&)> decide);

 private:
  void ask_for_prefix();
  void hand_out_prefix();
  void wait_for(int rank, c10::function_ref<bool()> has_come);
  std::string get(int rank, const std::string& key);
  /// Runs requests to the store, whose host may have ended.
  void asking(c10::function_ref<void()> requests);
  [[nodiscard]] int missing_rank(int awaited) const;
  void look_for_ended_ranks();

  c10::intrusive_ptr<c10d::Store> store_;
  Membership membership_;
  HasEnded has_ended_;
  std::string prefix_;
  int rounds_ = 0;
  int last_probed_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_look_ = start_;
  bool has_warned_ = false;
};

inline Site connecting_site() { return {"connect", "the set-up of the group"}; }

/// Long enough that nobody can guess it.
std::string random_name();

}  // namespace shardine::detail
