#pragma once

// Note [Load transaction]
// A load changes the program's state on all ranks or on none. Each rank first prepares: it checks
// what it has read, and registers how to commit it. A change that can fail, such as a call of a
// user's `load_state_dict`, is made while preparing, and registers how to undo it. The commits run
// once every rank has prepared. If anything throws, the undos run instead, the latest first.

#include "checkpoint/stages.h"

#include <functional>

namespace shardine::detail {

class LoadTransaction {
 public:
  /// Collective: runs `prepare`, and then commits or undoes. `path` is for errors.
  static void run(const Stages& stages, const Path& path,
                  c10::function_ref<void(LoadTransaction&)> prepare);

  /// A change that cannot fail. Commits run in the order in which they were added.
  void on_commit(std::function<void()> commit) { commits_.push_back(std::move(commit)); }
  /// Call it before making the change that it takes back.
  void on_undo(std::function<void()> undo) { undos_.push_back(std::move(undo)); }

 private:
  std::vector<std::function<void()>> commits_;
  std::vector<std::function<void()>> undos_;
};

}  // namespace shardine::detail
