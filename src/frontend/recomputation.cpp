// Note [Recomputation]
// The graph of the forward stays as it is, and only the tensors that its nodes save are dropped. So
// autograd adds up the same gradients in the same order, whatever is frozen or tied. The first node
// that asks for a tensor runs the forward again, until that has saved as many, and the nth takes
// the place of the nth. The backward has acquired the unit by then, so nothing more is
// all-gathered.

#include <shardine/detail/recomputation.h>

#include "compat/saved_tensors.h"
#include "device/memory.h"
#include "device/random_state.h"
#include "engine/buffer_snapshot.h"
#include "engine/unit.h"

#include <shardine/autocast.h>
#include <shardine/detail/unit_module.h>

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <deque>

namespace shardine::detail {
namespace {

/// Ends a recomputation that has made all that is needed. No `catch` of the user's expects it.
struct EnoughRecomputed {};

/// Sees whether a tensor has been written since, and does not keep it alive.
class WriteWatch {
 public:
  WriteWatch() = default;
  explicit WriteWatch(const at::Tensor& tensor)
      : counter_(version_counter_of(tensor)), version_(version_of(tensor)) {}
  [[nodiscard]] bool was_written() {
    return counter_.enabled() && std::cmp_not_equal(counter_.current_version(), version_);
  }

 private:
  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  int64_t version_ = 0;
};

/// The place of one saved tensor, for as long as its node needs it.
struct SavedSlot {
  c10::DimVector shape;
  at::ScalarType dtype = at::kFloat;
  at::Tensor value;  ///< once it is recomputed
  WriteWatch watch;
};

c10::DimVector shape_of(const at::Tensor& tensor) {
  return tensor.is_nested() ? c10::DimVector() : c10::DimVector(tensor.sizes());
}

std::vector<std::pair<std::string, at::Tensor>> buffers_of(const UnitModule& module) {
  return module.named_buffers().pairs();
}

at::Device device_of(const std::shared_ptr<Unit>& unit, const std::vector<at::Tensor*>& inputs) {
  if (!unit->parameters.empty()) {
    return unit->parameters[0]->device();
  }
  const auto found = std::ranges::find_if_not(inputs, &at::Tensor::is_cpu);
  return found != inputs.end() ? (*found)->device() : at::kCPU;
}

/// One forward, which can be run again.
class RecomputedForward {
 public:
  RecomputedForward(const UnitModule& module, const std::vector<at::Tensor*>& inputs,
                    std::function<void()> forward)
      : unit_(module.unit),
        forward_(std::move(forward)),
        device_(device_of(unit_, inputs)),
        random_(device_),
        buffers_(buffers_of(module)) {
    for (const c10::DeviceType type : {at::kCPU, device_.type()}) {
      if (at::autocast::is_autocast_available(type)) {
        autocasts_.push_back({type, at::autocast::get_autocast_dtype(type),
                              at::autocast::is_autocast_enabled(type)});
      }
    }
    for (const at::Tensor* input : inputs) {
      inputs_.emplace_back(*input);
    }
  }

  std::shared_ptr<SavedSlot> new_slot() {
    auto slot = std::make_shared<SavedSlot>();
    slots_.push_back(slot);
    return slot;
  }

  void note_end() {
    buffers_.drop_unchanged();
    for (const auto& parameter : unit_->parameters) {
      if (!parameter->options().is_renormed) {
        weights_.emplace_back(parameter->unsharded().tensor());
      }
    }
  }

  at::Tensor take(SavedSlot& slot) {
    if (!slot.value.defined()) {
      run_again();
    }
    if (slot.watch.was_written()) {
      refuse("has written in place to a tensor that its backward needs. Write to a clone");
    }
    return backward_keeps_graph() ? std::exchange(slot.value, {}) : slot.value;
  }

  /// For the recomputation's next saved tensor.
  void fill_next(const at::Tensor& tensor) {
    if (filled_ == slots_.size()) {
      throw EnoughRecomputed();  // NOLINT(*-exception-baseclass): the forward has caught the first
    }
    if (const auto slot = slots_[filled_++].lock()) {
      if (slot->shape != shape_of(tensor) || slot->dtype != tensor.scalar_type()) {
        refuse_difference(c10::str(slot->dtype, at::IntArrayRef(slot->shape)),
                          c10::str(tensor.scalar_type(), at::IntArrayRef(shape_of(tensor))));
      }
      slot->value = tensor;
      slot->watch = WriteWatch(tensor);
    }
    if (filled_ == slots_.size()) {
      throw EnoughRecomputed();  // NOLINT(*-exception-baseclass)
    }
  }

 private:
  struct AutocastMode {
    c10::DeviceType device;
    at::ScalarType dtype;
    bool is_enabled;
  };

  [[noreturn]] void refuse(const std::string& why) const {
    throw Error(error_text("backward", "unit '", unit_->name, "' cannot be recomputed: it ", why,
                           ", or turn recompute off."));
  }
  [[noreturn]] void refuse_difference(const std::string& first, const std::string& second) const {
    refuse(c10::str("has saved ", first, " for its backward, and ", second,
                    " the second time. Keep its mode and members until the backward"));
  }

  void run_again();

  std::shared_ptr<Unit> unit_;
  std::function<void()> forward_;
  at::Device device_;
  RandomState random_;
  BufferSnapshot buffers_;
  std::vector<AutocastMode> autocasts_;
  std::vector<WriteWatch> inputs_;
  std::vector<WriteWatch> weights_;
  std::vector<std::weak_ptr<SavedSlot>> slots_;
  size_t filled_ = 0;
};

class DroppedTensor final : public SavedTensor {
 public:
  explicit DroppedTensor(std::shared_ptr<RecomputedForward> forward)
      : forward_(std::move(forward)) {}
  void call_pack_hook(const at::Tensor& tensor) override {
    slot_ = forward_->new_slot();  // not earlier: autograd drops the hooks of a wrapped number
    slot_->shape = shape_of(tensor);
    slot_->dtype = tensor.scalar_type();
  }
  at::Tensor call_unpack_hook() override { return forward_->take(*slot_); }

 private:
  std::shared_ptr<RecomputedForward> forward_;
  std::shared_ptr<SavedSlot> slot_;
};

/// It keeps its tensor too, for a forward that runs a backward of its own.
class RecomputedTensor final : public SavedTensor {
 public:
  explicit RecomputedTensor(RecomputedForward& forward) : forward_(forward) {}
  void call_pack_hook(const at::Tensor& tensor) override {
    forward_.fill_next(value_ = tensor.detach());
  }
  at::Tensor call_unpack_hook() override { return value_; }

 private:
  RecomputedForward& forward_;
  at::Tensor value_;
};

void RecomputedForward::run_again() {
  if (std::ranges::any_of(inputs_, &WriteWatch::was_written)) {
    refuse("has an argument that was written in place. Pass it a clone");
  }
  if (std::ranges::any_of(weights_, &WriteWatch::was_written)) {
    refuse("has a weight that was written after its forward. Step after the backward");
  }
  const RandomStateGuard keep_random(device_);
  random_.restore();
  const auto keep_buffers = c10::make_scope_exit([now = buffers_.restore()] { now.restore(); });
  std::deque<Autocast> autocasts;
  const auto end_autocasts = c10::make_scope_exit([&] {
    while (!autocasts.empty()) {
      autocasts.pop_back();
    }
  });
  for (const AutocastMode& mode : autocasts_) {
    autocasts.emplace_back(mode.device, mode.dtype, mode.is_enabled);
  }
  const c10::AutoGradMode grad_mode(true);
  const SavedTensorScope scope([this] { return std::make_unique<RecomputedTensor>(*this); });
  filled_ = 0;
  try {
    forward_();
  } catch (const EnoughRecomputed&) {  // NOLINT(bugprone-empty-catch)
  }
  if (filled_ < slots_.size()) {
    refuse_difference(c10::str(slots_.size(), " tensors"), c10::str(filled_));
  }
}

}  // namespace

struct Recomputation::State {
  explicit State(const std::shared_ptr<RecomputedForward>& forward)
      : note_end([forward] { forward->note_end(); }),
        scope([forward] { return std::make_unique<DroppedTensor>(forward); }) {}

  std::function<void()> note_end;
  SavedTensorScope scope;
};

Recomputation::Recomputation(const UnitModule& unit, const std::vector<at::Tensor*>& inputs,
                             std::function<void()> forward)
    : state_(std::make_unique<State>(
          std::make_shared<RecomputedForward>(unit, inputs, std::move(forward)))) {}

Recomputation::~Recomputation() { state_->note_end(); }

bool Recomputation::is_wanted_by(const UnitModule& unit) {
  return unit.unit && unit.unit->recomputes && c10::GradMode::is_enabled();
}

void Recomputation::refuse_argument(const UnitModule& unit) {
  throw Error(error_text("forward", "unit '", unit.unit->name, "' cannot be recomputed: it has an ",
                         "argument that cannot be copied, or a raw pointer. Pass a value or a ",
                         "shared_ptr, or turn recompute off."));
}

}  // namespace shardine::detail
