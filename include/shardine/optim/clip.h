#pragma once

#include <shardine/optim/optimizer.h>

namespace shardine {

struct ClipOptions {
  /// Any p, and infinity.
  double norm_type = 2;
  /// Throw, on every rank, rather than scale by a norm that is NaN or infinite.
  bool error_if_nonfinite = false;
};

/// Scales the gradients so that their joint norm is at most `max_norm`, and returns the norm that
/// they had. Collective on shards. An optimizer's `max_grad_norm` does the same in one pass less.
double clip_grad_norm_(const Parameters& parameters, double max_norm,
                       const ClipOptions& options = {});

/// Clamps each element of the gradients to [-clip_value, clip_value].
void clip_grad_value_(const Parameters& parameters, double clip_value);

}  // namespace shardine
