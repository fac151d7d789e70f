#include "engine/parameter/gradient_stand_in.h"

#include "device/memory.h"

namespace shardine::detail {
namespace {

bool is_all_zero(const at::Tensor& gradient) {
  const PlainTensorScope plain;
  return !gradient.to_dense().ne(0).any().item<bool>();
}

/// The first values that are not zero, and where they are. A write through `.data` changes no
/// version, but one that clears or scales changes these. The host does not wait for a device.
std::string sample_of(const at::Tensor& gradient) {
  if (!gradient.is_cpu() || gradient.layout() != at::kStrided || is_zero_tensor(gradient) ||
      !gradient.is_non_overlapping_and_dense()) {
    return {};
  }
  const std::string_view bytes(static_cast<const char*>(gradient.const_data_ptr()),
                               gradient.nbytes());
  const size_t first = std::min(bytes.find_first_not_of('\0'), bytes.size());
  return c10::str(first, ":", bytes.substr(first, 16));
}

}  // namespace

GradientStandIn::GradientStandIn(Binding& binding, const at::Tensor& unsharded,
                                 const at::Tensor& unreduced)
    : binding_(binding),
      unsharded_(unsharded),
      unreduced_(unreduced),
      version_(version_of(unreduced)),
      is_gradient_of_unsharded_(unreduced.is_same(unsharded.grad())),
      stand_in_(binding.stand_in_for(unreduced)),
      reduced_(std::exchange(binding.handle().mutable_grad(), stand_in_)),
      sample_(reduced_.defined() ? sample_of(unreduced) : "") {}

GradientStandIn::Fate GradientStandIn::fate() const {
  const at::Tensor& shown = binding_.handle().grad();
  if (!shown.defined() || (is_gradient_of_unsharded_ && !unsharded_.grad().defined())) {
    return Fate::kCleared;
  }
  if (!shown.is_same(stand_in_)) {
    const at::Tensor local = binding_.local_of(shown);
    return is_all_zero(local.defined() ? local : shown) ? Fate::kCleared : Fate::kChanged;
  }
  if (!reduced_.defined() ||
      (version_of(unreduced_) == version_ && sample_of(unreduced_) == sample_)) {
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
