#include "optim/cpu/fused.h"

#include "optim/cpu/chunks.h"
#include "optim/cpu/kernels.h"

#include <numeric>
#include <ranges>

namespace shardine::detail {
namespace {

using FusedRow = FusedTable::Row;

void point_at(FusedRow& row, const Entry& entry, bool in_index_order) {
  const at::Tensor& param = *entry.param;
  const auto has_layout_of_param = [&](const Borrowed& tensor) {
    return !tensor->defined() || tensor->strides() == param.strides();
  };
  const bool in_memory_order =
      !in_index_order && !param.is_contiguous() && param.is_non_overlapping_and_dense() &&
      has_layout_of_param(entry.grad) && has_layout_of_param(entry.master) &&
      std::ranges::all_of(entry.state, has_layout_of_param);
  const auto order = in_memory_order ? Operand::Order::kMemory : Operand::Order::kIndex;
  row.param = Operand::to_write(param, order);
  row.grad = Operand::to_read(*entry.grad, order);
  row.master = Operand::to_write(*entry.master, order);
  for (size_t i = 0; i < kMostState; ++i) {
    row.state[i] = Operand::to_write(*entry.state[i], order);
    row.codes[i] = CodedOperand(*entry.codes[i], *entry.scales[i]);
  }
}

/// Where a weight is no longer what its master rounds to, somebody else has written it.
void follow_outside_writes(const Operand& param, const float* weights, float* master,
                           int64_t count) {
  Block<float> rounded;
  param.round(master, count, rounded);
  for (int64_t i = 0; i < count; ++i) {
    const float kept = master[i];
    const float written = weights[i];
    master[i] = rounded[i] == written ? kept : written;
  }
}

template <typename T>
using Blocks = std::array<Block<T>, kMostState + 3>;

template <typename T>
Run<T> load_run(const FusedRow& row, int64_t at, int64_t count, Blocks<T>& blocks) {
  Run<T> run{.param = row.param.load(at, count, blocks[kMostState]),
             .grad = row.grad.load(at, count, blocks[kMostState + 1]),
             .state = {},
             .size = count,
             .unscale = row.update.unscale,
             .clip = row.update.clip,
             .stores_unscaled = row.stores_unscaled};
  for (size_t i = 0; i < kMostState; ++i) {
    run.state[i] = row.state[i].load(at, count, blocks[i]);
  }
  if constexpr (std::is_same_v<T, float>) {
    if (row.master) {
      float* master = row.master.load(at, count, blocks[kMostState + 2]);
      follow_outside_writes(row.param, std::exchange(run.param, master), master, count);
    }
  }
  return run;
}

template <typename T>
void store_run(const FusedRow& row, int64_t at, const Run<T>& run) {
  row.master.store(at, run.size, run.param);
  row.param.store(at, run.size, run.param);
  for (size_t i = 0; i < kMostState; ++i) {
    row.state[i].store(at, run.size, run.state[i]);
  }
}

template <typename T>
void run_chunk(void (*kernel)(const void*, const Run<T>&), const FusedRow& row, int64_t begin,
               int64_t size) {
  const auto is_direct = [](const Operand& operand) { return operand.is_direct<T>(); };
  const int64_t stride =
      is_direct(row.param) && is_direct(row.grad) && std::ranges::all_of(row.state, is_direct)
          ? size
          : kBlock;
  alignas(64) Blocks<T> blocks;
  for (int64_t at = begin; at < begin + size; at += stride) {
    const Run<T> run = load_run(row, at, std::min(stride, begin + size - at), blocks);
    kernel(row.update.coefficients.data(), run);
    store_run(row, at, run);
  }
}

/// See Note [Small state]. A block of codes belongs to the chunk that has its first element.
void run_coded_chunk(void (*kernel)(const void*, const Run<float>&), const FusedRow& row,
                     int64_t begin, int64_t size) {
  static_assert(kBlock % codec::kBlock == 0);
  const codec::Coding& coding = row.update.coding;
  const auto next_block = [&](int64_t at) {
    const int64_t column = at % coding.row_size;
    const int64_t later = (column + codec::kBlock - 1) / codec::kBlock * codec::kBlock;
    return at - column + std::min(later, coding.row_size);
  };
  const auto round = best_kernels().round_to_bfloat16;
  alignas(64) Blocks<float> blocks;
  for (int64_t at = next_block(begin), end = next_block(begin + size); at < end;) {
    const auto [line, column] = std::div(at, coding.row_size);
    const int64_t count = std::min({kBlock, coding.row_size - column, end - at});
    const int64_t block = (line * coding.blocks_per_row()) + (column / codec::kBlock);
    const uint32_t index = coding.index_of(line, column);
    Run<float> run = load_run(row, at, count, blocks);
    for (size_t i = 0; i < kMostState; ++i) {
      run.state[i] = row.codes[i] ? row.codes[i].load(at, block, count, blocks[i]) : run.state[i];
    }
    kernel(row.update.coefficients.data(), run);
    if (coding.rounds_weights) {
      round(run.param, count, codec::key_of(coding, kMostState), index);
    }
    for (size_t i = 0; i < kMostState; ++i) {
      if (row.codes[i]) {
        row.codes[i].store(at, block, count, run.state[i], codec::key_of(coding, i), index);
      } else if (coding.rounds_state && row.state[i]) {
        round(run.state[i], count, codec::key_of(coding, i), index);
      }
    }
    store_run(row, at, run);
    at += count;
  }
}

std::pair<const char*, const char*> span_of(const at::Tensor& tensor) {
  int64_t extent = tensor.numel();
  if (!tensor.is_contiguous()) {
    extent = 1;
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      extent += (tensor.size(dim) - 1) * tensor.stride(dim);
    }
  }
  const auto* data = static_cast<const char*>(tensor.const_data_ptr());
  return {data, data + (extent * tensor.element_size())};
}

template <typename T>
double squares_of_chunk(double (*kernel)(const T*, int64_t), const Operand& operand, int64_t begin,
                        int64_t size) {
  const int64_t stride = operand.is_direct<T>() ? size : kBlock;
  Block<T> block;
  double sum = 0;
  for (int64_t at = begin; at < begin + size; at += stride) {
    const int64_t count = std::min(stride, begin + size - at);
    sum += kernel(operand.load(at, count, block), count);
  }
  return sum;
}

}  // namespace

bool has_kernel(const at::Tensor& tensor) { return tensor.is_cpu() && is_plain(tensor); }

void FusedTable::reset(size_t rows) {
  rows_.resize(rows);
  for (Row& row : rows_) {
    row.param = {};
    row.stores_unscaled = false;
  }
  spans_.assign(rows, {});
}

void FusedTable::fill(size_t row, const Entry& entry, bool in_index_order) {
  point_at(rows_[row], entry, in_index_order);
  spans_[row] = span_of(*entry.param);
}

bool FusedTable::store_unscaled() {
  auto used = rows_ | std::views::filter([](const Row& row) { return row.size() > 0; });
  std::vector<std::pair<const char*, const char*>> spans;
  for (const Row& row : used) {
    const at::Tensor& grad = *row.update.entry->grad;
    spans.push_back(span_of(grad));
    const bool is_direct = row.param.dtype() == at::kDouble ? row.grad.is_direct<double>()
                                                            : row.grad.is_direct<float>();
    // A copy-on-write tensor moves when it is first written.
    if (!is_direct || grad.is_inference() || grad.mutable_data_ptr() != spans.back().first) {
      return false;
    }
  }
  if (any_overlap(spans)) {
    return false;
  }
  for (Row& row : used) {
    row.stores_unscaled = true;
    bump_version(*row.update.entry->grad);
  }
  return true;
}

void FusedTable::run(const RuleRow& rule) {
  const std::span<const Row> rows(rows_);
  const RuleKernels& kernels = best_kernels().rules[rule.index];
  const int threads = threads_for(total_size(rows));
  // Parameters in one memory must be updated one after the other.
  for_each_chunk(rows, threads > 1 && any_overlap(spans_) ? 1 : threads,
                 [&](int /*thread*/, const Row& row, int64_t begin, int64_t size) {
                   if (begin == 0) {
                     bump_version(*row.update.entry->param);
                   }
                   if (row.param.dtype() == at::kDouble) {
                     run_chunk(kernels.on_doubles, row, begin, size);
                   } else if (row.update.coding.is_on) {
                     run_coded_chunk(kernels.on_floats, row, begin, size);
                   } else {
                     run_chunk(kernels.on_floats, row, begin, size);
                   }
                 });
}

double fused_sum_of_squares(std::span<const at::Tensor* const> tensors) {
  thread_local std::vector<Operand> table;
  table.clear();
  for (const at::Tensor* tensor : tensors) {
    table.push_back(Operand::to_read(*tensor, tensor->is_non_overlapping_and_dense()
                                                  ? Operand::Order::kMemory
                                                  : Operand::Order::kIndex));
  }
  const std::span<const Operand> operands(table);
  const Kernels& kernels = best_kernels();
  const int threads = threads_for(total_size(operands));
  std::vector<double> sums(threads);
  for_each_chunk(
      operands, threads, [&](int thread, const Operand& operand, int64_t begin, int64_t size) {
        sums[thread] += operand.dtype() == at::kDouble
                            ? squares_of_chunk(kernels.squares_of_doubles, operand, begin, size)
                            : squares_of_chunk(kernels.squares_of_floats, operand, begin, size);
      });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace shardine::detail
