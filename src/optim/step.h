#pragma once

#include "optim/cpu/fused.h"
#include "optim/gradients.h"
#include "optim/rule_table.h"
#include "optim/update.h"

#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardine::detail {

/// What a loss scaler has found out, so that the step need not read the gradients for it again.
struct Unscaling {
  double factor = 1;
  std::optional<double> sum_of_squares = std::nullopt;  ///< of the scaled gradients
  /// Set by a step that has stored them unscaled, which saves the scaler a pass over them.
  std::shared_ptr<bool> is_done = nullptr;
};

struct StepRequest {
  const RuleRow& rule;
  std::span<const Settings> groups;
  /// Those that have no gradient are passed over.
  std::span<Entry> entries;
  /// Asked for only to clip.
  c10::function_ref<const Gradients&()> gradients;
  /// Asked for only for an error: "parameter 3", by index in `entries`.
  c10::function_ref<std::string(size_t)> name_of;
  Unscaling unscaling = {};
};

/// Checks everything, then updates. If any group clips, returns the norm of the gradients, where
/// they are stored. It waits for no device.
at::Tensor run_step(const StepRequest& step);

Implementation implementation_for(const Plan& plan, const at::Tensor& param);
inline bool is_fused_on_host(const Plan& plan, const Entry& entry) {
  return implementation_for(plan, *entry.param) == Implementation::kFused &&
         has_kernel(*entry.grad);
}
std::string_view name_of(Implementation implementation);

}  // namespace shardine::detail
