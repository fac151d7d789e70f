#pragma once

#include "checkpoint/format/json.h"
#include "frontend/exported/expression.h"

#include <ATen/core/Tensor.h>

#include <map>

namespace shardine::detail {

/// What a graph assumes of its inputs. It has one branch of each `if` on a size, so on other shapes
/// it could run, and be wrong.
class InputCheck {
 public:
  InputCheck() = default;
  /// `names` are those of the program's inputs that are tensors. Throws a `Fault`.
  InputCheck(const Json& program, const std::vector<std::string>& names);

  /// Throws `std::invalid_argument`.
  void operator()(const std::vector<at::Tensor>& inputs) const;

 private:
  struct Input {
    std::string name;
    c10::ScalarType dtype;
    std::vector<Expression> sizes = {};
  };
  struct Guard {
    Expression condition;
    std::vector<size_t> inputs = {};  ///< of each variable
  };
  using Symbols = std::map<std::string, int64_t>;

  [[nodiscard]] size_t input_of(const Expression& guard,
                                const Expression::Variable& variable) const;
  void check_size(const Input& input, const at::Tensor& tensor, size_t dimension,
                  Symbols& symbols) const;
  void check(const std::vector<at::Tensor>& inputs) const;

  std::vector<Input> inputs_;
  std::map<std::string, std::pair<int64_t, int64_t>> ranges_;
  std::vector<Guard> guards_;
};

}  // namespace shardine::detail
