#include "engine/route/fork_guard.h"

#include "base/text.h"
#include "compat/storage.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace shardine::detail {
namespace {

struct GuardedStorages {
  std::mutex mutex;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
};

GuardedStorages& guarded_storages() {
  static auto* const kGuarded = new GuardedStorages;  // a process may fork while it exits
  return *kGuarded;
}

/// A NumPy array has a raw pointer, which no lock sees.
void forbid_writes(const c10::Storage& storage) {
  if (auto* data = static_cast<char*>(unchecked_data(storage))) {
    const size_t before = reinterpret_cast<uintptr_t>(data) % ::sysconf(_SC_PAGESIZE);
    ::mprotect(data - before, before + storage.nbytes(), PROT_READ);
  }
}

void lock_guarded_storages() {
  const std::string text =
      error_text("shard", "a forked child used a weight that its parent shares with other ranks. ",
                 "Give DataLoader workers and other children a copy made before the fork.");
  for (const auto& entry : std::exchange(guarded_storages().storages, {})) {
    if (const c10::Storage storage(entry.lock()); storage) {
      forbid_writes(storage);
      lock_storage(storage, text);
    }
  }
  guarded_storages().mutex.unlock();
}

}  // namespace

void lock_in_forked_children(const c10::Storage& storage) {
  static const int kRegistered =
      ::pthread_atfork([] { guarded_storages().mutex.lock(); },
                       [] { guarded_storages().mutex.unlock(); }, lock_guarded_storages);
  TORCH_CHECK(kRegistered == 0, "cannot register a handler for fork");
  auto& [mutex, storages] = guarded_storages();
  const std::scoped_lock lock(mutex);
  if (storages.size() == storages.capacity()) {
    std::erase_if(storages, [](const auto& entry) { return entry.expired(); });
  }
  storages.push_back(storage.getWeakStorageImpl());
}

}  // namespace shardine::detail
