#pragma once

// Note [Edits]
// A forward may write to a weight, as a clamp or a pruning mask does. That write lands in the
// unsharded parameter, and would be lost with its memory. If every rank has made the same edit, it
// goes into the shards when the pass closes, and the model ends as it would unsharded. Otherwise
// all ranks throw, unless it is an embedding that has renormed the rows that it looked up.
//
// In shared memory the kernel's page map shows which weights were written. An all-gathered copy has
// its checksum taken before and after the code that might edit it. On an accelerator the host waits
// for those only in a weight's first forward, or if there is a sign of an edit. See `LateEdits`.

#include "comm/communicator.h"
#include "engine/edits/late_edits.h"
#include "engine/parameter/registry.h"
#include "engine/route/weight_store.h"

#include <map>
#include <string>
#include <vector>

namespace shardine::detail {

/// Who might edit an unsharded parameter.
enum class Editor : uint8_t { kForward, kRecomputation, kUser };

/// The values that a rank has left in an unsharded parameter, for ranks to compare.
struct Edit {
  std::string title;
  int64_t checksum = 0;

  bool operator==(const Edit&) const = default;
  static auto fields(auto& self) { return std::tie(self.title, self.checksum); }
};
using Edits = std::vector<Edit>;

/// Sees the edits that a pass makes to unsharded parameters, and keeps or refuses them.
class EditGuard {
 public:
  EditGuard(Communicator& communicator, const Registry& registry, WeightStore& weights,
            Streams& streams)
      : communicator_(communicator), registry_(registry), weights_(weights), late_(streams) {}

  /// Around code that might edit these acquired parameters.
  void watch(const ParameterList& parameters);
  void inspect(const ParameterList& parameters, Editor editor);
  /// When the user's `unshard` returns. The user may then write the shards too, as a step does, and
  /// an edit of the unsharded parameter would undo that.
  static void watch_shards(const ParameterList& parameters);

  /// At the end of a forward that has shown these parameters. An edit of one whose shard is the
  /// full tensor needs no copying, but would make the replicas diverge for good. So this returns
  /// those edits, for `refuse_differences`.
  Edits inspect_replicas(const ParameterList& parameters);
  /// Throws, naming the weight, unless all ranks have brought the same edits.
  void refuse_differences(const Site& site, const std::vector<Edits>& by_rank) const;

  /// Before the closing agreement of a pass: whether this rank has edits to settle.
  bool has_edits();
  [[nodiscard]] LateEdits& late() { return late_; }
  /// Collective, if any rank has edits. `merges_renorms` is false where no embedding has run.
  void settle(const Site& site, bool merges_renorms);
  /// Drops the edits that were not settled.
  void end_pass();

  /// When a backward opens: a recomputation must see what was written to a shard since the forward,
  /// as it would unsharded.
  void follow_written_shard(const std::shared_ptr<Parameter>& parameter);

 private:
  /// It stays acquired for as long as it has an edit, so that the store does not free it.
  void set_edited(const std::shared_ptr<Parameter>& parameter, bool is_edited);

  void refuse_written_shards(const Site& site, const ParameterList& edited);

  Communicator& communicator_;
  const Registry& registry_;
  WeightStore& weights_;
  LateEdits late_;
  std::map<uint64_t, std::shared_ptr<Parameter>> edited_copies_;  ///< by id
  /// By id, for those that this pass reshards: the checksums of `watch_shards`.
  std::map<uint64_t, Checksum> shards_at_unshard_;
  /// Edited in shared memory, or renormed replicas. Their memory stays anyway.
  ParameterList edited_in_place_;
};

}  // namespace shardine::detail
