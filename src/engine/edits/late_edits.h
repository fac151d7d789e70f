#pragma once

#include "comm/communicator.h"
#include "engine/parameter/registry.h"

#include <deque>
#include <memory>
#include <set>
#include <string>

namespace shardine::detail {

/// Edits on an accelerator that only a checksum can show: those made through `.data`.
///
/// Both checksums are taken beside the program's stream: the first by the all-gather, and the
/// second here, while the next unit computes. The host compares them once it finds that they have
/// arrived. By then the unsharded parameter is gone, and the edit can only be refused.
class LateEdits {
 public:
  explicit LateEdits(Streams& streams) : streams_(streams), reads_(streams) {}
  LateEdits(const LateEdits&) = delete;
  LateEdits& operator=(const LateEdits&) = delete;
  /// Prints what nobody has been told of.
  ~LateEdits();

  /// After a forward that has had these acquired. It keeps their memory while it reads them.
  void add(const ParameterList& parameters);
  /// Before the next unit is all-gathered. Memory beside that unit's raises no peak if a backward
  /// will need as much for new gradients. Otherwise the program's stream waits, and it is freed.
  void make_room();
  /// Makes the program's stream wait until their copies have been read, and lets go of those.
  void await_reads();
  /// The same, if one of these is still being read. They may then be written.
  void await_reads_of(const ParameterList& parameters);
  /// The same, unless that would free no memory.
  void await_reads_unless_kept();

  /// Whether this rank knows of an edit that the ranks have not settled. It waits for nothing.
  bool has_found_any();
  /// Collective, if any has: from now on all keep the edits of those weights. Throws on all,
  /// unless `refuse_alone` has told the program already.
  void settle(Communicator& communicator, const Site& site, Registry& registry);
  /// Waits for all checksums, and throws for an edit that the program has not been told of.
  void refuse_alone();

 private:
  struct Pending {
    uint64_t id;
    std::string title;
    Checksum before;
    Checksum after;
  };

  struct Findings {
    std::vector<uint64_t> ids = {};
    std::string untold = {};  ///< the title of one of them

    static auto fields(auto& self) { return std::tie(self.ids, self.untold); }
  };

  /// Unless it `waits`, it compares only the checksums that have arrived.
  void compare(bool waits);

  Streams& streams_;
  InFlight reads_;
  std::set<std::weak_ptr<Parameter>, std::owner_less<>> being_read_;
  bool has_room_ = false;
  std::deque<Pending> pending_;
  Findings found_;
};

}  // namespace shardine::detail
