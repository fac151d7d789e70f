#include "optim/backward_steps.h"

#include "base/text.h"
#include "compat/autograd.h"

#include <shardine/error.h>

#include <algorithm>
#include <atomic>
#include <bit>

namespace shardine::detail {
namespace {

std::atomic<int>& living_steps() {
  static std::atomic<int> count = 0;
  return count;
}

std::atomic<int>& scaled_backwards() {
  static std::atomic<int> count = 0;
  return count;
}

[[noreturn]] void refuse_with_backward_steps(const auto&... why) {
  throw Error(error_text("optim", "step_in_backward ", why...));
}

}  // namespace

BackwardSteps::BackwardSteps() { ++living_steps(); }
BackwardSteps::~BackwardSteps() { --living_steps(); }

bool BackwardSteps::exist() { return living_steps() > 0; }

void BackwardSteps::note_scaled(const at::Tensor& loss) {
  if (exist() && loss.requires_grad()) {
    loss.register_hook([](const at::Tensor& /*gradient*/) {
      ++scaled_backwards();
      const auto end = [] { --scaled_backwards(); };
      // Queued twice, so that it comes after the engine's own end, which delivers gradients.
      at_end_of_backward([end] { at_end_of_backward(end, end); }, end);
    });
  }
}

void BackwardSteps::run(const Place& place, c10::function_ref<void()> step) {
  std::unique_lock lock(mutex_);
  refuse_half_step();
  if (place.optimizer_clips) {
    refuse_clipping_in_backward();
  }
  if (scaled_backwards() > 0) {
    refuse_with_backward_steps("cannot go with a GradScaler, which must see all gradients before ",
                               "the first update. Train in bf16, which needs none.");
  }
  if (stepped_.contains(place.position)) {
    refuse_with_backward_steps(
        "has stepped parameter ", place.position, " already, and it has a second gradient before ",
        "step(). Call step() after each backward. To accumulate, turn gradient sync off for all ",
        "backwards but the last. Compute a penalty on the weights after the forward.");
  }
  if (in_backward() && !std::exchange(is_watching_, true)) {
    const auto end = [weak = weak_from_this()](bool has_failed) {
      if (const auto self = weak.lock()) {
        const std::scoped_lock later(self->mutex_);
        self->is_watching_ = false;
        self->has_failed_ = self->has_failed_ || (has_failed && !self->stepped_.empty());
      }
    };
    at_end_of_backward([end] { end(false); }, [end] { end(true); });
  }
  lock.unlock();  // Python's step lets go of the GIL, and must not wait for it with this held
  step();
  lock.lock();
  stepped_.insert(place.position);
  options_[place.group] = place.options;
}

void BackwardSteps::close(const std::vector<std::vector<double>>& options) {
  const std::scoped_lock lock(mutex_);
  refuse_half_step();
  stepped_.clear();
  const auto bits = [](double value) { return std::bit_cast<uint64_t>(value); };  // NaN is None
  for (const auto& [group, used] : std::exchange(options_, {})) {
    if (group < options.size() && !std::ranges::equal(options[group], used, {}, bits, bits)) {
      refuse_with_backward_steps("has stepped group ", group,
                                 " in the backward, and its learning rate or ",
                                 "another option has changed since. Set it before the backward.");
    }
  }
}

bool BackwardSteps::has_stepped(size_t position) const {
  const std::scoped_lock lock(mutex_);
  return stepped_.contains(position);
}

void BackwardSteps::refuse_half_step() const {
  const std::scoped_lock lock(mutex_);
  if (has_failed_) {
    refuse_with_backward_steps("has stepped only some parameters, in a backward that failed. Load ",
                               "a checkpoint of the model and the optimizer.");
  }
}

void BackwardSteps::reset() {
  const std::scoped_lock lock(mutex_);
  stepped_.clear();
  options_.clear();
  has_failed_ = false;
}

void refuse_clipping_in_backward() {
  refuse_with_backward_steps("cannot go with clipping, which needs the gradients after the ",
                             "backward. Turn one of the two off.");
}

}  // namespace shardine::detail
