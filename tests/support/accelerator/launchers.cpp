// Runs the code of the CUDA kernels, thread by thread.

#include "optim/grid/launchers.h"

#include "device/checksum.h"
#include "device/plugin.h"
#include "optim/grid/coded.h"
#include "timeline.h"

#include <shardine/optim/rules.h>

#include <span>

namespace simulated {
namespace {

namespace checksums = shardine::detail::checksums;
namespace codec = shardine::detail::codec;
namespace grid = shardine::detail::grid;

/// `width` is in elements.
void touch_table(const grid::Table& table, int width) {
  const auto timeline = Timeline::get();
  ++timeline->counts.kernels;
  timeline->touch_here(table.rows, table.row_count * sizeof(grid::Row), /*is_write=*/false);
  for (const grid::Row& row : std::span(table.rows, table.row_count)) {
    const int64_t blocks = row.size / codec::kBlock;
    const int64_t elements =
        row.coding.is_on ? blocks / row.coding.blocks_per_row() * row.coding.row_size : row.size;
    for (const grid::Codes& each : row.codes) {
      timeline->touch_here(each.codes, elements, /*is_write=*/true);
      timeline->touch_here(each.scales, blocks * sizeof(float), /*is_write=*/true);
    }
    const auto touch = [&](const grid::Array& array, bool is_write) {
      const size_t size = grid::size_of(array.element);
      timeline->touch_here(array.data, elements * size, is_write);
      if (reinterpret_cast<uintptr_t>(array.data) % (width * size) != 0 || row.size % width != 0) {
        timeline->races += "a vector is not aligned, or not whole\n";
      }
    };
    touch(row.grad, false);
    timeline->touch_here(row.clip_on_device, sizeof(double), /*is_write=*/false);
    for (const grid::Array& array :
         {row.param, row.master, row.state[0], row.state[1], row.state[2]}) {
      touch(array, true);
    }
  }
}

template <typename Rule, typename Format>
void run_threads(const grid::Table& table) {
  touch_table(table, Format::kWidth);
  for (int64_t block = 0; block < table.blocks; ++block) {
    for (int thread = 0; thread < grid::kThreads; ++thread) {
      grid::update_share<Rule, Format>(table, block, thread);
    }
  }
}

/// One thread does the work of all.
class Warp {
 public:
  static void each(int count, const auto& action) {
    for (int at = 0; at < count; ++at) {
      action(at);
    }
  }
  static uint32_t largest(int count, const auto& value) {
    uint32_t most = 0;
    each(count, [&](int at) { most = std::max(most, value(at)); });
    return most;
  }
  float& stash(size_t slot, int at) { return stash_.at(slot).at(at); }

 private:
  std::array<std::array<float, codec::kBlock>, shardine::optim::rules::kMostState> stash_{};
};

template <typename Rule>
void run_warps(const grid::Table& table) {
  touch_table(table, 1);
  Warp warp;
  for (int64_t block = 0; block < table.blocks; ++block) {
    for (int index = 0; index < grid::kWarps; ++index) {
      grid::update_coded_share<Rule>(table, block, index, warp);
    }
  }
}

template <typename Rule, size_t... kFormat>
constexpr auto kernels_of(std::index_sequence<kFormat...> /*formats*/) {
  return std::array{run_threads<Rule, grid::OperandsOf<kFormat>>..., run_warps<Rule>};
}

void update(size_t rule, grid::Format format, const grid::Table& table) {
#define SHARDINE_KERNELS(Name) \
  kernels_of<shardine::optim::rules::Name<double>>(std::make_index_sequence<grid::kFormats - 1>()),
  constexpr std::array kKernels{SHARDINE_RULES(SHARDINE_KERNELS)};
  kKernels.at(rule).at(static_cast<size_t>(format))(table);
}

void squares(const grid::Table& table, double* sums) {
  touch_table(table, 1);
  Timeline::get()->touch_here(sums, table.blocks * sizeof(double), /*is_write=*/true);
  for (int64_t block = 0; block < table.blocks; ++block) {
    sums[block] = 0;
    for (int thread = 0; thread < grid::kThreads; ++thread) {
      sums[block] += grid::squares_of_share(table, block, thread);
    }
  }
}

void add_checksums(const checksums::Regions& regions, uint64_t* sums) {
  const auto timeline = Timeline::get();
  timeline->touch_here(sums, regions.count * sizeof(uint64_t), /*is_write=*/true);
  for (const checksums::Region& region : std::span(regions.each).first(regions.count)) {
    for (int64_t run = 0; run * region.run < region.size; ++run) {
      timeline->touch_here(region.data + (run * region.pitch),
                           std::min(region.run, region.size - (run * region.run)),
                           /*is_write=*/false);
    }
    (Current::is_default_stream() ? timeline->counts.bytes_checked_on_default_stream
                                  : timeline->counts.bytes_checked_elsewhere) += region.size;
    for (int64_t tile = 0; tile < checksums::tiles_of(region); ++tile) {
      for (int thread = 0; thread < checksums::kThreads; ++thread) {
        *sums += checksums::sum_of_share(region, tile, thread);
      }
    }
    ++sums;
  }
}

}  // namespace
}  // namespace simulated

void simulated_offer_kernels(bool on) {
  using namespace shardine::detail;  // NOLINT(*-using-namespace)
  register_launchers(c10::kPrivateUse1, grid::Launchers{simulated::update, simulated::squares});
  register_checksum_kernel(c10::kPrivateUse1, simulated::add_checksums);
  const KernelProbe finds_no_problem = [](c10::Device /*device*/) { return std::string(); };
  register_kernel_probe(c10::kPrivateUse1, on ? finds_no_problem : nullptr);
}

void simulated_refuse_kernels(const char* reason) {
  static std::string kept;
  kept = reason;
  shardine::detail::register_kernel_probe(c10::kPrivateUse1,
                                          [](c10::Device /*device*/) { return kept; });
}
