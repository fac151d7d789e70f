#include "engine/gradient_stand_in.h"

#include "device/memory.h"

namespace shardine::detail {
namespace {

bool is_all_zero(const at::Tensor& gradient) {
  const PlainTensorScope plain;
  return !gradient.to_dense().ne(0).any().item<bool>();
}

}  // namespace

GradientStandIn::GradientStandIn(Binding& binding, const at::Tensor& unsharded,
                                 const at::Tensor& unreduced)
    : binding_(binding),
      unsharded_(unsharded),
      unreduced_(unreduced),
      version_(unreduced._version()),
      is_gradient_of_unsharded_(unreduced.is_same(unsharded.grad())),
      stand_in_(binding.stand_in_for(unreduced)),
      reduced_(std::exchange(binding.handle().mutable_grad(), stand_in_)) {}

GradientStandIn::Fate GradientStandIn::fate() const {
  const at::Tensor& shown = binding_.handle().grad();
  if (!shown.defined() || (is_gradient_of_unsharded_ && !unsharded_.grad().defined())) {
    return Fate::kCleared;
  }
  if (!shown.is_same(stand_in_)) {
    const at::Tensor local = binding_.local_of(shown);
    return is_all_zero(local.defined() ? local : shown) ? Fate::kCleared : Fate::kChanged;
  }
  if (!reduced_.defined() || unreduced_._version() == version_) {
    return Fate::kKept;
  }
  if (is_all_zero(unreduced_)) {
    return Fate::kCleared;
  }
  return is_all_zero(binding_.local_of(reduced_)) ? Fate::kKept : Fate::kChanged;
}

GradientStandIn::Fate GradientStandIn::remove(bool has_grown) const {
  at::Tensor& shown = binding_.handle().mutable_grad();
  const Fate if_grown = shown.is_same(stand_in_) ? Fate::kKept : Fate::kChanged;
  const Fate result = has_grown ? if_grown : fate();
  if (shown.is_same(stand_in_)) {
    shown = result == Fate::kKept ? reduced_ : at::Tensor();
  }
  return result;
}

}  // namespace shardine::detail
