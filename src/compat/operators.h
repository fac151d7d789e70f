#pragma once

// Values for a boxed call of an operator.

#include <ATen/ScalarOps.h>
#include <ATen/core/ivalue.h>

namespace shardine::detail {

/// An empty list whose type is known only at run time.
inline c10::List<c10::IValue> list_of(const c10::TypePtr& element) {
  return c10::impl::GenericList(element);
}

/// A Python number where an operator takes a tensor. It does not change the dtype of the result.
inline at::Tensor wrapped_number(const c10::Scalar& number) {
  return at::native::wrapped_scalar_tensor(number);
}

}  // namespace shardine::detail
