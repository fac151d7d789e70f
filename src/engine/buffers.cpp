#include "engine/buffers.h"

#include "comm/backends.h"
#include "comm/exchanges.h"
#include "device/checksum.h"
#include "device/memory.h"
#include "engine/parameter/unfilled.h"

#include <algorithm>
#include <map>
#include <unordered_map>

namespace shardine::detail {
namespace {

uint64_t key_of(const Buffer& buffer) {
  const at::Tensor& tensor = buffer.tensor;
  std::vector<int64_t> facts{static_cast<int64_t>(tensor.scalar_type()),
                             static_cast<int64_t>(tensor.device().type())};
  facts.insert(facts.end(), tensor.sizes().begin(), tensor.sizes().end());
  facts.insert(facts.end(), tensor.strides().begin(), tensor.strides().end());
  return hash_of(buffer.name, hash_of(serialize(facts)));
}

Buffers statistics_and(bool others, Buffers buffers) {
  std::erase_if(buffers, [&](const Buffer& buffer) {
    return !(others || is_running_statistic(buffer.name)) || !can_take_values(buffer.tensor);
  });
  return buffers;
}

}  // namespace

bool is_running_statistic(std::string_view name) {
  const std::string_view key = name.substr(name.rfind('.') + 1);
  return key == "running_mean" || key == "running_var" || key == "num_batches_tracked";
}

bool can_take_values(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_meta() &&
         !tensor.is_nested() && tensor.numel() > 0 && tensor.is_non_overlapping_and_dense() &&
         !is_python_subclass(tensor) && tensor.has_storage();
}

Buffers checked(Buffers buffers) {
  if (const auto found = std::ranges::find_if(buffers, &Buffer::is_unfilled);
      found != buffers.end()) {
    refuse_unfilled("the buffer '" + found->name + "'");
  }
  return buffers;
}

Buffers BufferSchedule::due_at_unshard(Buffers buffers) const {
  const bool is_after_training =
      has_trained_ && std::ranges::none_of(buffers, &Buffer::is_training);
  return statistics_and(is_after_training, std::move(buffers));
}

Buffers BufferSchedule::due_after_backward(Buffers buffers) const {
  return statistics_and(follows_ddp && was_synced_step_, std::move(buffers));
}

Buffers BufferSchedule::due(Buffers buffers, bool syncs_gradients) {
  const bool is_training = std::ranges::any_of(buffers, &Buffer::is_training);
  const bool is_after_training = std::exchange(has_trained_, is_training) && !is_training;
  const bool is_after_step =
      std::exchange(was_synced_step_, c10::GradMode::is_enabled() && syncs_gradients);
  std::erase_if(buffers, [&](const Buffer& buffer) {
    const bool is_due = is_running_statistic(buffer.name)
                            ? !buffer.is_training
                            : is_after_training || (follows_ddp && is_after_step);
    return !is_due || !can_take_values(buffer.tensor);
  });
  return buffers;
}

BufferReports report_on(const Buffers& due) {
  BufferReports reports;
  reports.reserve(due.size());
  for (const Buffer& buffer : due) {
    reports.push_back(
        {.key = key_of(buffer),
         .checksum = buffer.tensor.is_cpu() ? checksum_of(bytes_of(buffer.tensor)) : 0});
  }
  return reports;
}

void take_rank_0s_buffers(Communicator& communicator, const Site& site, const Buffers& due,
                          const std::vector<BufferReports>& reports) {
  std::unordered_map<uint64_t, std::vector<int64_t>> checksums;
  for (const BufferReports& report : reports) {
    for (const auto& [key, checksum] : report) {
      checksums[key].push_back(checksum);
    }
  }
  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, std::vector<at::Tensor>> different;
  Buffers sorted = due;  // ranks may have registered them in different orders
  std::ranges::sort(sorted, {}, &Buffer::name);
  for (const Buffer& buffer : sorted) {
    const std::vector<int64_t>& all = checksums.at(key_of(buffer));
    if (all.size() == reports.size() &&
        (!buffer.tensor.is_cpu() || std::ranges::count(all, all[0]) != std::ssize(all))) {
      const at::Device device = buffer.tensor.device();
      different[{device.type(), device.index()}].push_back(buffer.tensor);
    }
  }
  for (const auto& [device, tensors] : different) {
    broadcast_together(*communicator.backends().of_all(site, tensors[0].device()), site, tensors);
  }
}

}  // namespace shardine::detail
