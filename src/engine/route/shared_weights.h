#pragma once

// Note [Shared weights]
// Each weight exists once among the CPU ranks of a host that hold a replica. A rank's shard is its
// own rows in a shared view, so every shared byte has one writer. Wholes lie in a second, private
// view of the same memory: it follows the owners' writes, and a forward that edits a weight changes
// only its own copy of the page. Owners write outside passes and wholes are read inside them, so
// the agreements are all the ordering that is needed.
//
// Under mixed precision the shared copy is the cast one. Shards are then private, and owners cast
// their rows into it before each opening agreement.

#include "comm/communicator.h"
#include "engine/parameter/parameter.h"

#include <memory>
#include <vector>

namespace shardine::detail {

class Arena;

class SharedWeights {
 public:
  explicit SharedWeights(Communicator& communicator) : communicator_(communicator) {}

  /// Collective. All are sharded over the same mesh.
  void place(const Site& site, const ParameterList& parameters);

  // These pass over parameters that are not shared.
  static void publish(const Parameter& parameter);
  void note_use(const ParameterList& parameters);

  /// Of those that were used in this pass.
  ParameterList edited();
  void end_pass();

 private:
  Descriptor share_file(const Site& site, const Subgroup& ranks, int64_t size);

  Communicator& communicator_;
  std::vector<std::shared_ptr<Arena>> used_;  ///< in this pass
};

}  // namespace shardine::detail
