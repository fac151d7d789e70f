#include "optim/grid/executor.h"

#include "device/memory.h"
#include "device/plugin.h"
#include "optim/grid/launchers.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstring>
#include <map>

namespace shardine::detail {
namespace grid {
namespace {

Launchers& slot_of(c10::DeviceType type) {
  static std::array<Launchers, c10::COMPILE_TIME_MAX_DEVICE_TYPES> slots{};
  return slots.at(static_cast<size_t>(type));
}

Element element_of(at::ScalarType dtype) {
  switch (c10::toRealValueType(dtype)) {
    case at::kDouble:
      return Element::kDouble;
    case at::kBFloat16:
      return Element::kBFloat16;
    case at::kHalf:
      return Element::kHalf;
    default:
      return Element::kFloat;
  }
}

Row row_for(const at::Tensor& tensor) {
  return {.size = tensor.numel() * (tensor.is_complex() ? 2 : 1), .is_aligned = true};
}

Array array_in(Row& row, const at::Tensor& tensor, const void* data) {
  const size_t pack =
      std::min<size_t>(kWidth * c10::elementSize(c10::toRealValueType(tensor.scalar_type())), 16);
  row.is_aligned = row.is_aligned && reinterpret_cast<uintptr_t>(data) % pack == 0;
  return {.data = const_cast<void*>(data),
          .element = element_of(tensor.scalar_type())};  // NOLINT(*-const-cast)
}

Row row_for(const Update& update, const at::Tensor& clip) {
  const Entry& entry = *update.entry;
  Row row = row_for(*entry.param);
  const auto to_write = [&](const Borrowed& tensor) {
    return tensor->defined() ? array_in(row, *tensor, tensor->mutable_data_ptr()) : Array();
  };
  row.param = to_write(entry.param);
  row.master = to_write(entry.master);
  std::ranges::transform(entry.state, row.state.begin(), to_write);
  row.grad = array_in(row, *entry.grad, entry.grad->const_data_ptr());
  row.unscale = update.unscale;
  row.clip = update.clip;
  row.clip_on_device = update.clip_on_device != nullptr ? clip.const_data_ptr<double>() : nullptr;
  row.coefficients = update.coefficients;
  return row;
}

/// Numbers the blocks, and copies the rows to the device without waiting for it.
void with_table(std::span<Row> rows, at::Device device, const auto& launch) {
  int64_t blocks = 0;
  for (Row& row : rows) {
    row.first_block = std::exchange(blocks, blocks + blocks_for(row.size));
  }
  const auto bytes = static_cast<int64_t>(rows.size_bytes());
  const at::Tensor on_host =
      tensor_on(storage_on(pinned_memory(bytes, device), bytes), {bytes}, {1}, at::kByte);
  std::memcpy(on_host.mutable_data_ptr(), rows.data(), bytes);
  const at::Tensor memory = on_host.to(device, /*non_blocking=*/true);
  launch(Table{.rows = static_cast<const Row*>(memory.const_data_ptr()),
               .row_count = std::ssize(rows),
               .blocks = blocks});
}

bool share_memory(std::span<const Row> rows) {
  std::vector<std::pair<const char*, const char*>> spans;
  for (const Row& row : rows) {
    const auto* begin = static_cast<const char*>(row.param.data);
    with_element<float>(row.param.element, [&](auto type) {
      spans.emplace_back(
          begin, begin + (row.size *
                          (row.param.element == Element::kDouble ? sizeof(double) : sizeof(type))));
    });
  }
  return any_overlap(spans);
}

}  // namespace

void register_launchers(c10::DeviceType type, const Launchers& launchers) {
  slot_of(type) = launchers;
}

const Launchers* launchers_for(c10::Device device) {
  load_plugin(device.type());
  const Launchers& launchers = slot_of(device.type());
  return launchers.update != nullptr ? &launchers : nullptr;
}

}  // namespace grid

bool has_grid_kernel(const at::Tensor& tensor) {
  return !tensor.is_cpu() && is_plain(tensor) && tensor.is_non_overlapping_and_dense() &&
         grid::launchers_for(tensor.device()) != nullptr;
}

bool have_same_layout(const at::Tensor& a, const at::Tensor& b) {
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) {
      return false;
    }
  }
  return true;
}

void run_on_grid(const RuleRow& rule, std::span<const Update> updates) {
  struct Launch {
    at::Device device;
    bool on_doubles;
    std::vector<grid::Row> rows = {};
    at::Tensor clip = {};
  };
  const PlainTensorScope plain;
  std::vector<Launch> launches;
  for (const Update& update : updates) {
    const at::Tensor& param = *update.entry->param;
    bump_version(param);
    if (param.numel() == 0) {
      continue;
    }
    const bool on_doubles = c10::toRealValueType(param.scalar_type()) == at::kDouble;
    const auto found = std::ranges::find_if(launches, [&](const Launch& launch) {
      return launch.device == param.device() && launch.on_doubles == on_doubles;
    });
    Launch& launch = found != launches.end()
                         ? *found
                         : launches.emplace_back(Launch{param.device(), on_doubles});
    if (update.clip_on_device != nullptr && !launch.clip.defined()) {
      launch.clip = update.clip_on_device->to(launch.device);
    }
    launch.rows.push_back(grid::row_for(update, launch.clip));
  }
  for (Launch& launch : launches) {
    const c10::DeviceGuard guard(launch.device);
    // Parameters in one memory must be updated one after the other.
    const size_t at_once = grid::share_memory(launch.rows) ? 1 : launch.rows.size();
    for (size_t first = 0; first < launch.rows.size(); first += at_once) {
      grid::with_table(
          std::span(launch.rows).subspan(first, at_once), launch.device,
          [&](const grid::Table& table) {
            grid::launchers_for(launch.device)->update(rule.index, launch.on_doubles, table);
          });
    }
  }
}

at::Tensor squares_on_grid(std::span<const at::Tensor* const> tensors) {
  const PlainTensorScope plain;
  const at::Device device = tensors.front()->device();
  const c10::DeviceGuard guard(device);
  std::vector<grid::Row> rows;
  for (const at::Tensor* tensor : tensors) {
    grid::Row& row = rows.emplace_back(grid::row_for(*tensor));
    row.grad = grid::array_in(row, *tensor, tensor->const_data_ptr());
  }
  at::Tensor sums;
  grid::with_table(rows, device, [&](const grid::Table& table) {
    sums = elements_of(new_bytes(table.blocks * sizeof(double), device), at::kDouble);
    grid::launchers_for(device)->squares(table, sums.mutable_data_ptr<double>());
  });
  return sums.sum();
}

}  // namespace shardine::detail
