// Runs the code of the CUDA kernels, thread by thread.

#include "optim/grid/launchers.h"

#include "timeline.h"

#include <shardine/optim/rules.h>

#include <span>

namespace simulated {
namespace {

namespace grid = shardine::detail::grid;

void touch_table(const grid::Table& table) {
  const auto timeline = Timeline::get();
  ++timeline->counts.kernels;
  timeline->touch(table.rows, table.row_count * sizeof(grid::Row), /*is_write=*/false);
  for (const grid::Row& row : std::span(table.rows, table.row_count)) {
    const auto touch = [&](const grid::Array& array, bool is_write) {
      constexpr std::array<size_t, 4> kWidths{4, 8, 2, 2};
      const size_t width = kWidths.at(static_cast<size_t>(array.element));
      timeline->touch(array.data, row.size * width, is_write);
      if (row.is_aligned &&
          reinterpret_cast<uintptr_t>(array.data) % std::min<size_t>(grid::kWidth * width, 16) !=
              0) {
        timeline->races += "a vector load is not aligned\n";
      }
    };
    touch(row.grad, false);
    timeline->touch(row.clip_on_device, sizeof(double), /*is_write=*/false);
    for (const grid::Array& array :
         {row.param, row.master, row.state[0], row.state[1], row.state[2]}) {
      touch(array, true);
    }
  }
}

void update(size_t rule, bool on_doubles, const grid::Table& table) {
#define SHARDINE_SHARES(Name)                                                 \
  std::array{grid::update_share<shardine::optim::rules::Name<double>, float>, \
             grid::update_share<shardine::optim::rules::Name<double>, double>},
  constexpr std::array kShares{SHARDINE_RULES(SHARDINE_SHARES)};
  touch_table(table);
  for (int64_t block = 0; block < table.blocks; ++block) {
    for (int thread = 0; thread < grid::kThreads; ++thread) {
      kShares.at(rule).at(on_doubles ? 1 : 0)(table, block, thread);
    }
  }
}

void squares(const grid::Table& table, double* sums) {
  touch_table(table);
  Timeline::get()->touch(sums, table.blocks * sizeof(double), /*is_write=*/true);
  for (int64_t block = 0; block < table.blocks; ++block) {
    sums[block] = 0;
    for (int thread = 0; thread < grid::kThreads; ++thread) {
      sums[block] += grid::squares_of_share(table, block, thread);
    }
  }
}

}  // namespace
}  // namespace simulated

void simulated_offer_kernels(bool on) {
  using shardine::detail::grid::Launchers;
  register_launchers(c10::kPrivateUse1,
                     on ? Launchers{simulated::update, simulated::squares} : Launchers{});
}
