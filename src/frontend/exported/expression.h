#pragma once

#include "frontend/exported/numbers.h"

#include <c10/util/FunctionRef.h>

#include <string>
#include <vector>

namespace shardine::detail {

/// Arithmetic on the sizes of a graph's inputs. An export has it as text: a size in SymPy's form,
/// `Mul(Integer(2), Symbol('s0'))`, and a guard in Python's, `L['x'].size()[0] % 2 == 0`.
class Expression {
 public:
  /// A symbol of a size, or a fact of an input, such as dimension 0 of the "size" of {"x"}.
  struct Variable {
    std::vector<std::string> path;
    std::string fact = {};
    int64_t dimension = 0;
  };

  /// Throws a `Fault` for anything but arithmetic.
  explicit Expression(std::string text);

  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] const std::vector<Variable>& variables() const { return variables_; }
  /// `value_of` gets the index of a variable.
  [[nodiscard]] Number evaluate(c10::function_ref<Number(size_t)> value_of) const;

 private:
  class Parser;
  /// In postfix order: a function, a variable, or else a number.
  struct Term {
    const NumberFunction* function = nullptr;
    std::optional<size_t> variable = {};
    Number number = {};
  };

  std::string text_;
  std::vector<Term> terms_;
  std::vector<Variable> variables_;
};

}  // namespace shardine::detail
