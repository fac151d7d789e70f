#include "checkpoint/load_transaction.h"

#include "device/uploads.h"

#include <ranges>

namespace shardine::detail {

void LoadTransaction::run(const Stages& stages, const Path& path,
                          c10::function_ref<void(LoadTransaction&)> prepare) {
  await_uploads();
  LoadTransaction transaction;
  std::exception_ptr interrupt;
  try {
    stages.run([&] { about(path, [&] { prepare(transaction); }); });
    // Ctrl-C may land in any commit that is Python's. The other ranks commit, so this one does too.
    for (const auto& commit : transaction.commits_) {
      try {
        commit();
      } catch (...) {
        interrupt = std::current_exception();
        commit();
      }
    }
  } catch (...) {
    for (const auto& undo : transaction.undos_ | std::views::reverse) {
      undo();
    }
    throw;
  }
  if (interrupt) {
    std::rethrow_exception(interrupt);
  }
}

}  // namespace shardine::detail
