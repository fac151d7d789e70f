#pragma once

// The kernel for Note [Small state]. A warp takes a block of codes at a time, since its scale
// depends on all of it. `Warp` is how its threads work together:
//
//   each(count, action)    calls `action(i)` for each i below `count`, on the thread that owns i
//   largest(count, value)  the maximum of `value(i)`, on all threads
//   stash(slot, i)         a float that the owner of i keeps between two such calls

#include "optim/grid/grid.h"

namespace shardine::detail::grid {

inline constexpr int kWarp = 32;
inline constexpr int kWarps = kThreads / kWarp;

/// Where one block of codes is.
struct CodeBlock {
  int64_t number;
  int64_t begin;
  uint32_t index;  ///< of its first element in the full tensor
  int size;

  C10_HOST_DEVICE CodeBlock(const codec::Coding& coding, int64_t of_number) : number(of_number) {
    const int64_t line = number / coding.blocks_per_row();
    const int64_t column = (number - (line * coding.blocks_per_row())) * codec::kBlock;
    begin = (line * coding.row_size) + column;
    index = coding.index_of(line, column);
    size = static_cast<int>(coding.row_size - column < codec::kBlock ? coding.row_size - column
                                                                     : codec::kBlock);
  }
};

/// Calls `action(slot, codec)` for each slot of the rule's state.
template <typename Rule, size_t kSlot = 0, typename Action>
C10_HOST_DEVICE void for_each_slot(const Action& action) {
  if constexpr (kSlot < optim::rules::kStateCount<Rule>) {
    constexpr bool kAreSquares = Rule::kTraits.contents[kSlot] == optim::rules::Content::kSquares;
    action(kSlot, std::conditional_t<kAreSquares, codec::Squares, codec::Means>());
    for_each_slot<Rule, kSlot + 1>(action);
  }
}

/// Updates one element, and stores all of it but what becomes codes.
template <typename Rule, typename Warp>
C10_HOST_DEVICE void update_coded(const Rule& rule, const Row& row, const CodeBlock& block, int at,
                                  Lane<float> clip, Warp& warp) {
  const auto store = [&](const Array& array, float value, bool rounds, size_t operand) {
    const uint32_t noise = codec::noise(codec::key_of(row.coding, operand), block.index + at);
    Scalars(array, block.begin)
        .store(at, {rounds ? codec::round_to_bfloat16(value, noise) : value});
  };
  const Scalars param(row.param, block.begin);
  const Scalars master(row.master, block.begin);
  Scalars::Values weight = param.load(at);
  if (master.is_kept() && param.rounded(master.load(at)[0]) == weight[0]) {
    weight = master.load(at);
  }
  std::array<Scalars::Values, optim::rules::kMostState> kept{};
  for_each_slot<Rule>([&](size_t s, auto kind) {
    using Codec = decltype(kind);
    if (const auto* codes = static_cast<const typename Codec::Code*>(row.codes[s].codes)) {
      kept[s][0] = Codec::decode(codes[block.begin + at], row.codes[s].scales[block.number]);
    } else if (row.state[s].data != nullptr) {
      kept[s] = Scalars(row.state[s], block.begin).load(at);
    }
  });
  update_vector(rule, weight, Scalars(row.grad, block.begin).load(at), kept,
                Lane<float>(row.unscale), clip);
  store(row.param, weight[0], row.coding.rounds_weights, optim::rules::kMostState);
  if (master.is_kept()) {
    master.store(at, weight);
  }
  for_each_slot<Rule>([&](size_t s, auto /*kind*/) {
    warp.stash(s, at) = kept[s][0];
    if (row.state[s].data != nullptr) {
      store(row.state[s], kept[s][0], row.coding.rounds_state, s);
    }
  });
}

/// One warp's part of a step. `Rule` is a `Rule<double>`.
template <typename Rule, typename Warp>
C10_HOST_DEVICE void update_coded_share(const Table& table, int64_t grid_block, int index,
                                        Warp& warp) {
  const Chunk chunk = chunk_of(table, grid_block);
  const Row& row = chunk.row;
  const Rule& rule = *reinterpret_cast<const Rule*>(row.coefficients.data());
  const Lane<float> clip =
      row.clip_on_device != nullptr ? row.clip * *row.clip_on_device : row.clip;
  for (int first = index * codec::kBlock; first < chunk.size; first += kWarps * codec::kBlock) {
    const CodeBlock block(row.coding, (chunk.begin + first) / codec::kBlock);
    warp.each(block.size, [&](int at) { update_coded(rule, row, block, at, clip, warp); });
    for_each_slot<Rule>([&](size_t s, auto kind) {
      using Codec = decltype(kind);
      auto* codes = static_cast<typename Codec::Code*>(row.codes[s].codes);
      if (codes == nullptr) {
        return;
      }
      const float scale = Codec::scale_of(c10::bit_cast<float>(warp.largest(
          block.size, [&](int at) { return codec::magnitude_bits(warp.stash(s, at)); })));
      const uint32_t key = codec::key_of(row.coding, s);
      warp.each(block.size, [&](int at) {
        const float fraction = codec::fraction_of(codec::noise(key, block.index + at));
        codes[block.begin + at] = Codec::encode(warp.stash(s, at), scale, fraction);
        if (at == 0) {
          row.codes[s].scales[block.number] = scale;
        }
      });
    });
  }
}

}  // namespace shardine::detail::grid
