#include "engine/pass/replica_buffers.h"

#include <algorithm>

namespace shardine::detail {

void ReplicaBuffers::note_training(const std::shared_ptr<Unit>& root, uint64_t id) {
  roots_[id] = root;
}

void ReplicaBuffers::note_evaluation(const Unit& root) {
  std::erase_if(roots_, [&](const auto& entry) { return entry.second.lock().get() == &root; });
}

bool ReplicaBuffers::may_differ(const Unit& root) const {
  return std::ranges::any_of(roots_,
                             [&](const auto& entry) { return entry.second.lock().get() == &root; });
}

Buffers ReplicaBuffers::take_due() {
  Buffers due;
  for (const auto& [id, entry] : std::exchange(roots_, {})) {
    const auto root = entry.lock();
    for (Buffer& buffer :
         root ? root->buffer_schedule.due_after_backward(root->list_buffers()) : Buffers()) {
      buffer.name.insert(0, std::to_string(id) + ".");
      due.push_back(std::move(buffer));
    }
  }
  return due;
}

}  // namespace shardine::detail
