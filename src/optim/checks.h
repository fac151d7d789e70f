#pragma once

#include "optim/cpu/fused.h"
#include "optim/step.h"

#include <span>
#include <vector>

namespace shardine::detail {

/// A step count, or another number that a parameter carries.
class Counter {
 public:
  Counter() = default;
  explicit Counter(const at::Tensor& scalar)
      : data_(scalar.defined() ? scalar.mutable_data_ptr() : nullptr),
        is_float_(scalar.dtype() == at::kFloat) {}

  [[nodiscard]] double get() const {
    if (data_ == nullptr) {
      return 0;
    }
    return is_float_ ? *static_cast<float*>(data_) : *static_cast<double*>(data_);
  }
  void set(double value) const {
    if (data_ != nullptr && is_float_) {
      *static_cast<float*>(data_) = static_cast<float>(value);
    } else if (data_ != nullptr) {
      *static_cast<double*>(data_) = value;
    }
  }
  void prefetch() const { __builtin_prefetch(data_); }

 private:
  void* data_ = nullptr;
  bool is_float_ = false;
};

/// An entry that has passed its checks.
struct Checked {
  bool is_set = false;
  bool is_fused = false;
  bool is_empty = false;
  bool has_new_state = false;
  Counter step = {};
  std::array<Counter, kMostScalars> scalars = {};
};

/// The first half of a step, which changes nothing that the user can see. Checks every entry that
/// has a gradient, completes its state, and fills its row if it takes the fused path.
void check_entries(const StepRequest& step, std::span<const Plan> plans,
                   std::vector<Checked>& checked, FusedTable& fused);

}  // namespace shardine::detail
