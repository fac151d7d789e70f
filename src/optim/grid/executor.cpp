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
  return {.size = tensor.numel() * (tensor.is_complex() ? 2 : 1)};
}

Array array_of(const at::Tensor& tensor, const void* data) {
  return {.data = const_cast<void*>(data),  // NOLINT(*-const-cast)
          .element = element_of(tensor.scalar_type())};
}

Row row_for(const Update& update, const at::Tensor& clip) {
  const Entry& entry = *update.entry;
  Row row = row_for(*entry.param);
  const auto to_write = [](const Borrowed& tensor) {
    return tensor->defined() ? array_of(*tensor, tensor->mutable_data_ptr()) : Array();
  };
  row.param = to_write(entry.param);
  row.master = to_write(entry.master);
  std::ranges::transform(entry.state, row.state.begin(), to_write);
  row.grad = array_of(*entry.grad, entry.grad->const_data_ptr());
  for (size_t i = 0; i < kMostState; ++i) {
    if (entry.codes[i]->defined()) {
      row.codes[i] = {entry.codes[i]->mutable_data_ptr(),
                      entry.scales[i]->mutable_data_ptr<float>()};
    }
  }
  row.coding = update.coding;
  row.unscale = update.unscale;
  row.clip = update.clip;
  row.clip_on_device = update.clip_on_device != nullptr ? clip.const_data_ptr<double>() : nullptr;
  row.coefficients = update.coefficients;
  return row;
}

std::array<Array*, 3 + kMostState> arrays_of(Row& row) {
  return {&row.param, &row.grad, &row.master, row.state.data(), &row.state[1], &row.state[2]};
}

/// The format of a row's whole vectors, and their width.
std::pair<Format, int> format_of(Row& row) {
  const Element weights = row.param.element;
  if (weights == Element::kDouble) {
    return {Format::kLooseDouble, 1};
  }
  const bool has_master = row.master.data != nullptr;
  const Element state = has_master ? Element::kFloat : weights;
  const int width = kVectorBytes / size_of(state);
  const bool fits = std::ranges::all_of(arrays_of(row), [&](const Array* array) {
    const Element expected = array == &row.param || array == &row.grad ? weights : state;
    return array->data == nullptr ||
           (array->element == expected &&
            reinterpret_cast<uintptr_t>(array->data) % (size_t{1} * width * size_of(expected)) ==
                0);
  });
  if (fits && weights == Element::kBFloat16) {
    return {has_master ? Format::kBFloat16WithMaster : Format::kBFloat16, width};
  }
  if (fits && weights == Element::kHalf) {
    return {has_master ? Format::kHalfWithMaster : Format::kHalf, width};
  }
  return fits && !has_master ? std::pair(Format::kFloat, width) : std::pair(Format::kLoose, 1);
}

/// The elements after a row's last whole vector become a loose row.
std::array<std::vector<Row>, kFormats> by_format(std::span<const Row> rows) {
  std::array<std::vector<Row>, kFormats> sorted;
  for (Row row : rows) {
    if (row.coding.is_on) {
      row.size = row.size / row.coding.row_size * row.coding.blocks_per_row() * codec::kBlock;
      sorted.at(static_cast<size_t>(Format::kCoded)).push_back(row);
      continue;
    }
    const auto [format, width] = format_of(row);
    const int64_t left_over = row.size % width;
    row.size -= left_over;
    if (row.size > 0) {
      sorted.at(static_cast<size_t>(format)).push_back(row);
    }
    if (left_over > 0) {
      for (Array* array : arrays_of(row)) {
        if (array->data != nullptr) {
          array->data = static_cast<std::byte*>(array->data) + (row.size * size_of(array->element));
        }
      }
      row.size = left_over;
      sorted.at(static_cast<size_t>(Format::kLoose)).push_back(row);
    }
  }
  return sorted;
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
    spans.emplace_back(begin, begin + (row.size * size_of(row.param.element)));
  }
  return any_overlap(spans);
}

void launch(const RuleRow& rule, at::Device device, std::span<const Row> rows) {
  std::array<std::vector<Row>, kFormats> sorted = by_format(rows);
  for (size_t format = 0; format < kFormats; ++format) {
    if (!sorted.at(format).empty()) {
      with_table(sorted.at(format), device, [&](const Table& table) {
        launchers_for(device)->update(rule.index, static_cast<Format>(format), table);
      });
    }
  }
}

}  // namespace

void register_launchers(c10::DeviceType type, const Launchers& launchers) {
  slot_of(type) = launchers;
}

const Launchers* launchers_for(c10::Device device) {
  const Launchers& launchers = slot_of(device.type());
  return can_run_kernels(device) && launchers.update != nullptr ? &launchers : nullptr;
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
    std::vector<grid::Row> rows = {};
    std::map<const at::Tensor*, at::Tensor> clips = {};  ///< each group's factor, on this device
  };
  const PlainTensorScope plain;
  std::vector<Launch> launches;
  for (const Update& update : updates) {
    const at::Tensor& param = *update.entry->param;
    bump_version(param);
    if (param.numel() == 0) {
      continue;
    }
    const auto found = std::ranges::find(launches, param.device(), &Launch::device);
    Launch& launch =
        found != launches.end() ? *found : launches.emplace_back(Launch{param.device()});
    at::Tensor& clip = launch.clips[update.clip_on_device];
    if (update.clip_on_device != nullptr && !clip.defined()) {
      clip = update.clip_on_device->to(launch.device);
    }
    launch.rows.push_back(grid::row_for(update, clip));
  }
  for (Launch& launch : launches) {
    const c10::DeviceGuard guard(launch.device);
    // Parameters in one memory must be updated one after the other.
    const size_t at_once = grid::share_memory(launch.rows) ? 1 : launch.rows.size();
    for (size_t first = 0; first < launch.rows.size(); first += at_once) {
      grid::launch(rule, launch.device, std::span(launch.rows).subspan(first, at_once));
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
    row.grad = grid::array_of(*tensor, tensor->const_data_ptr());
  }
  at::Tensor sums;
  grid::with_table(rows, device, [&](const grid::Table& table) {
    sums = elements_of(new_bytes(table.blocks * sizeof(double), device), at::kDouble);
    grid::launchers_for(device)->squares(table, sums.mutable_data_ptr<double>());
  });
  return sums.sum();
}

}  // namespace shardine::detail
