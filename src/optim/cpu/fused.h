#pragma once

#include "optim/cpu/operand.h"
#include "optim/rule_table.h"
#include "optim/update.h"

#include <span>
#include <utility>
#include <vector>

namespace shardine::detail {

/// Whether the one-pass kernels can read this tensor's memory.
bool has_kernel(const at::Tensor& tensor);

/// The updates of a step, which then run in one pass over memory. It borrows their tensors, and
/// keeps its own memory from step to step.
class FusedTable {
 public:
  /// One parameter.
  struct Row {
    Update update;
    Operand param;
    Operand grad;
    Operand master;
    std::array<Operand, kMostState> state;
    std::array<CodedOperand, kMostState> codes;
    bool stores_unscaled = false;

    [[nodiscard]] int64_t size() const { return param.size(); }
  };

  /// Makes that many rows, all unused.
  void reset(size_t rows);
  /// Points a row at an entry's tensors. Threads may do so for different rows at once. Small
  /// state needs its elements `in_index_order`.
  void fill(size_t row, const Entry& entry, bool in_index_order);
  /// Gives a filled row its coefficients.
  void set_update(size_t row, const Update& update) { rows_[row].update = update; }
  /// Has `run` store every row's gradient unscaled, if it can for all. Returns whether it will.
  bool store_unscaled();
  void run(const RuleRow& rule);

 private:
  std::vector<Row> rows_;
  std::vector<std::pair<const char*, const char*>> spans_;
};

/// The sum of the squares of all elements, in double.
double fused_sum_of_squares(std::span<const at::Tensor* const> tensors);

}  // namespace shardine::detail
