#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace shardine::detail {

/// A number or a list of tensors, with the arithmetic that rules use. Several tensors go through
/// ATen's foreach operations, and one through the plain ones, which autograd records.
class Value {
 public:
  Value(double number = 0) : number_(number) {}  // NOLINT(*-explicit-constructor)
  explicit Value(std::vector<at::Tensor> tensors) : tensors_(std::move(tensors)) {}

  [[nodiscard]] bool is_constant() const { return tensors_.empty(); }
  [[nodiscard]] const std::vector<at::Tensor>& tensors() const { return tensors_; }

  friend double value_of(const Value& a);
  friend Value operator+(const Value& a, const Value& b);
  friend Value operator-(const Value& a, const Value& b);
  friend Value operator*(const Value& a, const Value& b);
  friend Value operator/(const Value& a, const Value& b);
  friend Value pow(const Value& base, const Value& exponent);
  friend Value sqrt(const Value& a);
  friend Value abs(const Value& a);
  friend Value maximum(const Value& a, const Value& b);
  friend Value minimum(const Value& a, const Value& b);
  friend Value by_sign(const Value& a, const Value& negative, const Value& zero,
                       const Value& positive);

 private:
  /// Applies an operation to a list of tensors and a number or another list.
  template <typename One, typename Many>
  [[nodiscard]] Value with(const Value& other, const One& one, const Many& many) const;
  /// Tensor number `index`, or the number as a tensor like `like`.
  [[nodiscard]] at::Tensor tensor(size_t index, const at::Tensor& like) const;

  double number_ = 0;
  std::vector<at::Tensor> tensors_;
};

}  // namespace shardine::detail
