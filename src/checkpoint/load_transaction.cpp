#include "checkpoint/load_transaction.h"

#include <ranges>

namespace shardine::detail {

void LoadTransaction::run(const Stages& stages, const Path& path,
                          c10::function_ref<void(LoadTransaction&)> prepare) {
  LoadTransaction transaction;
  try {
    stages.run([&] { about(path, [&] { prepare(transaction); }); });
    // Ctrl-C while this rank waited for the others is raised by the first commit that is Python's.
    for (const auto& commit : transaction.commits_) {
      commit();
    }
  } catch (...) {
    for (const auto& undo : transaction.undos_ | std::views::reverse) {
      undo();
    }
    throw;
  }
}

}  // namespace shardine::detail
