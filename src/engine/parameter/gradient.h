#pragma once

#include "engine/parameter/gradient_stand_in.h"
#include "engine/parameter/storage.h"

#include "comm/sum.h"

#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace shardine::detail {

/// A parameter's gradient on its way from autograd to the user. It is *unreduced* while it is this
/// rank's own full gradient. A reduce-scatter turns that into the *reduced* shard, which the end of
/// the backward delivers to the handle's `.grad`. A shard that still lacks its all-reduce among
/// replicas is *partial*, and counts as unreduced for the user.
class GradientState {
 public:
  GradientState(const at::Tensor& unsharded, const ParameterStorage& storage, Binding& binding,
                const std::string& title)
      : unsharded_(unsharded), storage_(storage), binding_(binding), title_(title) {}

  [[nodiscard]] bool has_unreduced() const {
    return unsharded_.grad().defined() || set_aside_.defined();
  }
  /// Autograd has just added to it, on the current stream.
  void note_arrival();
  /// Makes the current stream wait for it, and lets that use it.
  void take_over() {
    if (stream_) {
      detail::take_over(stream_, {unsharded_.grad(), set_aside_});
    }
  }
  /// For a gradient that stays on this rank: moves it into the dtype that it will be reduced in.
  void set_aside();
  [[nodiscard]] bool has_set_aside() const { return set_aside_.defined(); }
  /// The unreduced gradient in the layout of the reduction, or undefined if there is none.
  at::Tensor take_unreduced();
  /// The same, but one that the reduction can widen exactly as it reads may keep its own dtype.
  at::Tensor take_unreduced_as_it_is();
  /// What either has returned, in packed form. Its dim 0 is as long as the sharded dimension.
  [[nodiscard]] at::Tensor packed(at::Tensor gradient) const;
  void move_unreduced_to_host();

  /// Adds the partial shard to this rank's rows of the unreduced gradient. The next reduction then
  /// counts it once, on any route.
  void restore_partial();
  /// Where a reduce-scatter without an all-reduce puts its sum, which is not scaled.
  SumTarget partial_target();
  void discard_partial() { partial_.reset(); }

  /// Where the reduce-scatter puts its sum.
  SumTarget reduced_target();
  /// Throws now what that would throw in the middle of a transfer, where it breaks the group.
  void check_shard() const;
  /// Whether that would be new memory on an accelerator. The sum's own will then do.
  [[nodiscard]] bool takes_any_memory() const;
  /// In the place of `reduced_target`: the sum is stored at the start of this tensor.
  void keep_as_reduced(const at::Tensor& memory);
  [[nodiscard]] bool has_reduced() const { return reduced_.defined(); }
  /// Hands the reduced gradient to the handle, and runs the user's hooks.
  void deliver();
  void discard_reduced() { reduced_.reset(); }
  /// Drops all that has not been delivered.
  void discard();

  /// Between these the handle shows an unreduced gradient. See `GradientStandIn`.
  void show_stand_in();
  /// Drops that gradient unless the user has kept it. `has_grown` says that autograd has just
  /// added to it. Returns nothing if none was shown.
  std::optional<GradientStandIn::Fate> hide_stand_in(bool has_grown = false);
  /// `action` must hide the stand-in. It runs when a backward reaches the handle itself, as that of
  /// a penalty on the shard does.
  void before_gradient_of_handle(std::function<void()> action) {
    before_handle_gradient_ = std::move(action);
  }

 private:
  void check_unmoved() const;

  const at::Tensor& unsharded_;
  const ParameterStorage& storage_;
  Binding& binding_;
  const std::string& title_;
  at::Tensor set_aside_;
  ProgramStream stream_;  ///< that has last used the unreduced gradient
  at::Tensor partial_;
  at::Tensor reduced_;
  std::optional<GradientStandIn> stand_in_;
  std::function<void()> before_handle_gradient_;
  std::shared_ptr<void> handle_hook_;
};

}  // namespace shardine::detail
