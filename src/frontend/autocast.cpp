#include <shardine/autocast.h>

#include "base/text.h"

#include <ATen/autocast_mode.h>

namespace shardine {

Autocast::Autocast(c10::DeviceType device, c10::ScalarType dtype, bool enabled)
    : device_(device),
      outer_dtype_(at::autocast::get_autocast_dtype(device)),
      was_enabled_(at::autocast::is_autocast_enabled(device)) {
  if (enabled && dtype != at::kBFloat16 && dtype != at::kHalf) {
    throw std::invalid_argument(
        detail::error_text("autocast", "expected bf16 or fp16, got ", dtype, "."));
  }
  at::autocast::set_autocast_enabled(device, enabled);
  at::autocast::set_autocast_dtype(device, enabled ? dtype : outer_dtype_);
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  if (at::autocast::decrement_nesting() == 0) {
    at::autocast::clear_cache();  // of cast weights, which the next step would make stale
  }
  at::autocast::set_autocast_enabled(device_, was_enabled_);
  at::autocast::set_autocast_dtype(device_, outer_dtype_);
}

}  // namespace shardine
