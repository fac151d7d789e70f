#pragma once

// Python's arithmetic, with which an exported graph computes sizes. torch's dispatcher has none.

#include <c10/core/Scalar.h>

#include <span>
#include <string_view>

namespace shardine::detail {

using Number = c10::Scalar;

struct NumberFunction {
  size_t arity;
  /// Throws a `Fault` for an overflow or a division by zero.
  Number (*call)(std::span<const Number> arguments);
};

/// By its name in Python's `operator`, `math` or torch's `sym_` functions, or null.
const NumberFunction* number_function(std::string_view name);

}  // namespace shardine::detail
