#include "frontend/exported/expression.h"

#include "checkpoint/format/json.h"

#include <charconv>
#include <map>

namespace shardine::detail {

class Expression::Parser {
 public:
  explicit Parser(Expression& result) : result_(result), rest_(result.text_) {}

  void parse() {
    conditional();
    skip_spaces();
    if (!rest_.empty()) {
      refuse();
    }
  }

 private:
  struct Infix {
    std::string_view sign;
    int binds;
    const char* function;
  };
  static constexpr int kNot = 3;
  static constexpr int kSign = 9;
  // A sign comes before those that it starts with.
  static constexpr std::array kInfixes{
      Infix{"or ", 1, "or_"},     Infix{"and ", 2, "and_"}, Infix{"<<", 6, "lshift"},
      Infix{">>", 6, "rshift"},   Infix{"==", 4, "eq"},     Infix{"!=", 4, "ne"},
      Infix{"<=", 4, "le"},       Infix{">=", 4, "ge"},     Infix{"<", 4, "lt"},
      Infix{">", 4, "gt"},        Infix{"|", 5, "or_"},     Infix{"&", 5, "and_"},
      Infix{"+", 7, "add"},       Infix{"-", 7, "sub"},     Infix{"**", 10, "pow"},
      Infix{"//", 8, "floordiv"}, Infix{"*", 8, "mul"},     Infix{"/", 8, "truediv"},
      Infix{"%", 8, "mod"}};

  [[noreturn]] void refuse() const {
    throw Fault("the condition ", in_quotes(result_.text_), " on its inputs cannot be checked, ",
                "from ", in_quotes(rest_.substr(0, 40)), " on. Export those sizes as static");
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }
  bool skip(std::string_view sign) {
    skip_spaces();
    const bool is_there = rest_.starts_with(sign);
    rest_.remove_prefix(is_there ? sign.size() : 0);
    return is_there;
  }
  void expect(std::string_view sign) {
    if (!skip(sign)) {
      refuse();
    }
  }
  /// A name or a number, with any dots in it.
  std::string_view word() {
    skip_spaces();
    size_t length = 0;
    while (length < rest_.size() && (std::isalnum(static_cast<uint8_t>(rest_[length])) != 0 ||
                                     rest_[length] == '_' || rest_[length] == '.')) {
      ++length;
    }
    return std::exchange(rest_, rest_.substr(length)).substr(0, length);
  }
  std::string until(char end) {
    const std::string text(rest_.substr(0, rest_.find(end)));
    rest_.remove_prefix(text.size());
    expect({&end, 1});
    return text;
  }

  void emit(std::string_view function) { result_.terms_.push_back({number_function(function)}); }
  void emit(Variable variable) {
    result_.terms_.push_back({.variable = result_.variables_.size()});
    result_.variables_.push_back(std::move(variable));
  }

  void conditional() {
    std::vector<Term>& terms = result_.terms_;
    const auto first = std::ssize(terms);
    operation(0);
    if (const auto second = std::ssize(terms); skip("if ")) {
      operation(0);
      std::rotate(terms.begin() + first, terms.begin() + second, terms.end());
      expect("else ");
      operation(0);
      emit("ite");
    }
  }

  /// An operand, and the operations after it that bind more than `outer`.
  void operation(int outer) {
    if (++depth_ > kMostNesting) {
      refuse();
    }
    operand();
    for (bool has_compared = false;;) {
      skip_spaces();
      const auto* infix = std::ranges::find_if(
          kInfixes, [&](const Infix& each) { return rest_.starts_with(each.sign); });
      if (infix == kInfixes.end() || infix->binds <= outer) {
        break;
      }
      if (infix->binds == kNot + 1 && std::exchange(has_compared, true)) {
        refuse();  // a chain of comparisons
      }
      skip(infix->sign);
      operation(infix->sign == "**" ? kSign : infix->binds);
      emit(infix->function);
    }
    --depth_;
  }

  void operand() {
    if (skip("(")) {
      conditional();
      expect(")");
    } else if (skip("-")) {
      operation(kSign);
      emit("neg");
    } else if (skip("not ")) {
      operation(kNot);
      emit("not");
    } else if (rest_.starts_with("L[")) {
      input();
    } else if (skip("Symbol('")) {
      emit({.path = {until('\'')}});
      until(')');
    } else if (const std::string_view name = word(); skip("(")) {
      call(name);
    } else {
      result_.terms_.push_back({.number = number(name)});
    }
  }

  Number number(std::string_view text) const {
    const auto is_read_into = [&](auto& value) {
      const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
      return error == std::errc() && end == text.data() + text.size();
    };
    if (int64_t whole = 0; is_read_into(whole)) {
      return whole;
    }
    if (double real = 0; is_read_into(real)) {
      return real;
    }
    return text == "True" || (text != "False" && (refuse(), false));
  }

  /// Such as `L['batch'][0].size()[1]`.
  void input() {
    Variable variable;
    expect("L");
    while (variable.fact.empty()) {
      if (skip("['")) {
        variable.path.push_back(until('\''));
        expect("]");
      } else if (skip("[")) {
        variable.path.push_back(until(']'));
      } else if (skip(".size()[")) {
        variable.fact = "size";
      } else if (skip(".stride()[")) {
        variable.fact = "stride";
      } else {
        expect(".");
        const std::string_view name = rest_.substr(0, rest_.find_first_of(".[ "));
        variable.path.emplace_back(name);
        rest_.remove_prefix(name.size());
      }
    }
    variable.dimension = number(until(']')).toLong();
    emit(std::move(variable));
  }

  void call(std::string_view name) {
    static const std::map<std::string_view, std::string_view> kOfSympy{
        {"Integer", "pos"},       {"Add", "add"}, {"Mul", "mul"},
        {"Pow", "pow"},           {"Max", "max"}, {"Min", "min"},
        {"FloorDiv", "floordiv"}, {"Mod", "mod"}, {"PythonMod", "mod"}};
    const auto renamed = kOfSympy.find(name);
    const NumberFunction* function =
        number_function(renamed != kOfSympy.end() ? renamed->second : name);
    size_t count = 0;
    do {
      conditional();
      ++count;
    } while (skip(","));
    expect(")");
    if (function == nullptr || (function->arity == 2 ? count < 2 : count != function->arity)) {
      refuse();
    }
    result_.terms_.insert(result_.terms_.end(), function->arity == 2 ? count - 1 : 1, {function});
  }

  Expression& result_;
  std::string_view rest_;
  int depth_ = 0;
};

Expression::Expression(std::string text) : text_(std::move(text)) { Parser(*this).parse(); }

Number Expression::evaluate(c10::function_ref<Number(size_t)> value_of) const {
  std::vector<Number> stack;
  for (const Term& term : terms_) {
    if (term.function == nullptr) {
      stack.push_back(term.variable ? value_of(*term.variable) : term.number);
    } else {
      const Number result = term.function->call(std::span(stack).last(term.function->arity));
      stack.resize(stack.size() - term.function->arity);
      stack.push_back(result);
    }
  }
  return stack.back();
}

}  // namespace shardine::detail
