#include "engine/buffer_snapshot.h"

#include "device/memory.h"
#include "engine/buffers.h"

namespace shardine::detail {

BufferSnapshot::BufferSnapshot(const std::vector<std::pair<std::string, at::Tensor>>& buffers) {
  const PlainTensorScope plain;
  for (const auto& [name, buffer] : buffers) {
    if (can_take_values(buffer)) {
      entries_.push_back(
          {buffer, buffer.clone(), is_running_statistic(name) ? -1 : version_of(buffer)});
    }
  }
}

void BufferSnapshot::drop_unchanged() {
  std::erase_if(entries_,
                [](const Entry& entry) { return version_of(entry.buffer) == entry.version; });
}

BufferSnapshot BufferSnapshot::restore() const {
  const PlainTensorScope plain;
  BufferSnapshot replaced = *this;
  for (Entry& entry : replaced.entries_) {
    entry.values = entry.buffer.clone();
  }
  for (const Entry& entry : entries_) {
    entry.buffer.variable_data().copy_(entry.values);
  }
  return replaced;
}

}  // namespace shardine::detail
