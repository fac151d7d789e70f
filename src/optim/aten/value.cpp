#include "optim/aten/value.h"

#include "compat/foreach.h"

#include <ATen/ops/scalar_tensor.h>

#include <cmath>

namespace shardine::detail {

template <typename One, typename Many>
Value Value::with(const Value& other, const One& one, const Many& many) const {
  if (tensors_.size() > 1) {
    return Value(other.is_constant() ? many(tensors_, at::Scalar(other.number_))
                                     : many(tensors_, at::TensorList(other.tensors_)));
  }
  return Value(std::vector<at::Tensor>{other.is_constant()
                                           ? one(tensors_[0], at::Scalar(other.number_))
                                           : one(tensors_[0], other.tensors_[0])});
}

#define SHARDINE_WITH(a, operation, b)                                      \
  (a).with(                                                                 \
      b, [](const at::Tensor& x, const auto& y) { return x.operation(y); }, \
      [](at::TensorList x, const auto& y) { return foreach_##operation(x, y); })

at::Tensor Value::tensor(size_t index, const at::Tensor& like) const {
  return is_constant() ? at::scalar_tensor(number_, like.options()) : tensors_[index];
}

double value_of(const Value& a) {
  return a.is_constant() ? a.number_ : a.tensors_[0].item<double>();
}

Value operator+(const Value& a, const Value& b) {
  if (a.is_constant()) {
    return b.is_constant() ? Value(a.number_ + b.number_) : SHARDINE_WITH(b, add, a);
  }
  return SHARDINE_WITH(a, add, b);
}

Value operator*(const Value& a, const Value& b) {
  if (a.is_constant()) {
    return b.is_constant() ? Value(a.number_ * b.number_) : SHARDINE_WITH(b, mul, a);
  }
  return SHARDINE_WITH(a, mul, b);
}

Value operator-(const Value& a, const Value& b) {
  return a.is_constant() ? a + (b * -1) : SHARDINE_WITH(a, sub, b);
}

Value operator/(const Value& a, const Value& b) {
  if (a.is_constant()) {
    return b.is_constant() ? Value(a.number_ / b.number_) : a * pow(b, -1);
  }
  return SHARDINE_WITH(a, div, b);
}

Value maximum(const Value& a, const Value& b) { return SHARDINE_WITH(a, clamp_min, b); }

Value minimum(const Value& a, const Value& b) { return SHARDINE_WITH(a, clamp_max, b); }

#undef SHARDINE_WITH

Value pow(const Value& base, const Value& exponent) {
  if (base.is_constant() && exponent.is_constant()) {
    return std::pow(base.number_, exponent.number_);
  }
  const at::Tensor& like = (base.is_constant() ? exponent : base).tensors_[0];
  return Value(std::vector<at::Tensor>{base.tensor(0, like).pow(exponent.tensor(0, like))});
}

Value sqrt(const Value& a) {
  if (a.is_constant()) {
    return std::sqrt(a.number_);
  }
  return a.tensors_.size() > 1 ? Value(foreach_sqrt(a.tensors_))
                               : Value(std::vector<at::Tensor>{a.tensors_[0].sqrt()});
}

Value abs(const Value& a) {
  return a.tensors_.size() > 1 ? Value(foreach_abs(a.tensors_))
                               : Value(std::vector<at::Tensor>{a.tensors_[0].abs()});
}

Value by_sign(const Value& a, const Value& negative, const Value& zero, const Value& positive) {
  std::vector<at::Tensor> results;
  results.reserve(a.tensors_.size());
  for (size_t i = 0; i < a.tensors_.size(); ++i) {
    const at::Tensor& x = a.tensors_[i];
    results.push_back(positive.tensor(i, x).where(
        x.gt(0), negative.tensor(i, x).where(x.lt(0), zero.tensor(i, x))));
  }
  return Value(std::move(results));
}

}  // namespace shardine::detail
