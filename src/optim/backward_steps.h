#pragma once

// Note [Stepping in backward]
// With `step_in_backward`, a hook on each parameter steps it as soon as it has its gradient, and
// drops that. The engine hands reduced gradients to such a hook early (engine/pass/early_steps.h).
// The loop's own `step()` then only closes the step. This class keeps a step whole: it sees a
// second backward before that call, and a backward that ends half-way.

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

namespace shardine::detail {

/// What one optimizer has stepped in backward since its last `step()`.
class BackwardSteps : public std::enable_shared_from_this<BackwardSteps> {
 public:
  BackwardSteps();
  BackwardSteps(const BackwardSteps&) = delete;
  BackwardSteps& operator=(const BackwardSteps&) = delete;
  ~BackwardSteps();

  /// Whether any optimizer has one.
  static bool exist();
  /// Makes a backward from this loss refuse to step.
  static void note_scaled(const at::Tensor& loss);

  struct Place {
    size_t position;  ///< among the optimizer's parameters
    size_t group;
    std::vector<double> options;  ///< of that group
    bool optimizer_clips;         ///< in any group
  };
  /// Runs the step of one parameter, or throws before it.
  void run(const Place& place, c10::function_ref<void()> step);
  /// For `step()`, with each group's options. Throws unless the step was whole.
  void close(const std::vector<std::vector<double>>& options);
  [[nodiscard]] bool has_stepped(size_t position) const;
  /// Throws if a backward has stepped only some parameters.
  void refuse_half_step() const;
  /// After a load.
  void reset();

 private:
  mutable std::recursive_mutex mutex_;
  std::set<size_t> stepped_;
  std::map<size_t, std::vector<double>> options_;  ///< by group
  bool is_watching_ = false;                       ///< for the end of a backward
  bool has_failed_ = false;
};

/// For clipping, of parameters that have such a hook.
[[noreturn]] void refuse_clipping_in_backward();

}  // namespace shardine::detail
