#include "optim/saved_options.h"

#include "base/text.h"

#include <c10/util/ArrayRef.h>

#include <stdexcept>

namespace shardine::detail {

bool keeps_present_option(std::string_view name, OptionValue present, OptionValue saved) {
  // How a step runs and stores its state is the program's choice, and not part of a checkpoint.
  if (name == "foreach" || name == "fused" || name == "capturable" || name == "differentiable" ||
      name == "state_dtype" || name == "stochastic_rounding" || name == "step_in_backward") {
    return true;
  }
  // A load does not turn Shardine's own options off, and does not add them to torch's optimizers.
  if (name == "max_grad_norm" || name == "master_weights") {
    return saved != OptionValue::kSet || present == OptionValue::kMissing;
  }
  // torch's oldest state dicts lack these.
  return saved == OptionValue::kMissing &&
         (name == "momentum" || name == "initial_accumulator_value" || name == "eps");
}

void check_group_sizes(const std::vector<size_t>& present, const std::vector<size_t>& saved) {
  if (saved != present) {
    throw std::invalid_argument(
        error_text("optim", "the saved parameter groups have sizes ", c10::ArrayRef<size_t>(saved),
                   ", which do not match this optimizer's ", c10::ArrayRef<size_t>(present),
                   ". Nothing was loaded."));
  }
}

}  // namespace shardine::detail
