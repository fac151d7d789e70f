#include "frontend/exported/input_check.h"

#include "base/text.h"
#include "frontend/exported/schema.h"

namespace shardine::detail {
namespace {

/// As torch names an input after its place among the arguments.
std::string input_name(std::span<const std::string> path) {
  std::string name;
  for (const std::string& part : path) {
    name += (name.empty() ? "" : "_") + part;
  }
  for (char& letter : name) {
    const auto code = static_cast<uint8_t>(letter);
    letter = std::isalnum(code) != 0 ? static_cast<char>(std::tolower(code)) : '_';
  }
  return name;
}

}  // namespace

InputCheck::InputCheck(const Json& program, const std::vector<std::string>& names) {
  const Json& metas = program.at("graph_module").at("graph").at("tensor_values");
  for (const std::string& name : names) {
    Input& input = inputs_.emplace_back(Input{name, dtype_in(metas.at(name).at("dtype"))});
    for (const Json& each : array_at(metas.at(name), "sizes")) {
      const Choice size(each);
      input.sizes.emplace_back(size.kind == "as_int" ? c10::str(size.value.get<int64_t>())
                                                     : string_at(size.value, "expr_str"));
    }
  }
  for (const auto& range : object_at(program, "range_constraints").items()) {
    const Json& least = range.value().at("min_val");
    const Json& most = range.value().at("max_val");
    // torch traces a dynamic size as 2 or more, and lets it be 0 or 1 too.
    ranges_[range.key()] = {least.is_null() || least <= 2 ? 0 : least.get<int64_t>(),
                            most.is_null() ? INT64_MAX : most.get<int64_t>()};
  }
  for (const Json& text : program.value("guards_code", Json::array())) {
    Guard& guard = guards_.emplace_back(Guard{Expression(text.get<std::string>())});
    for (const Expression::Variable& variable : guard.condition.variables()) {
      guard.inputs.push_back(input_of(guard.condition, variable));
    }
  }
}

size_t InputCheck::input_of(const Expression& guard, const Expression::Variable& variable) const {
  // The name leaves out a leading "kwargs", and has a number if another value had it first.
  for (const std::string_view ending : {"", "_1"}) {
    for (std::span<const std::string> path = variable.path; !path.empty(); path = path.subspan(1)) {
      const auto found =
          std::ranges::find(inputs_, c10::str(input_name(path), ending), &Input::name);
      if (found != inputs_.end() && !variable.fact.empty() && variable.dimension >= 0 &&
          variable.dimension < std::ssize(found->sizes)) {
        return found - inputs_.begin();
      }
    }
  }
  throw Fault("the condition ", in_quotes(guard.text()), " is on none of its inputs. Pass the ",
              "model tensors as plain arguments");
}

void InputCheck::check_size(const Input& input, const at::Tensor& tensor, size_t dimension,
                            Symbols& symbols) const {
  const Expression& formula = input.sizes[dimension];
  const int64_t size = tensor.sizes()[dimension];
  const auto expected = [&] {
    return formula.evaluate([&](size_t i) { return symbols[formula.variables()[i].path[0]]; })
        .toLong();
  };
  const auto refuse = [&](const auto&... wanted) {
    throw Fault("dimension ", dimension, " of its input ", in_quotes(input.name), " is ", size,
                ", and it was exported for ", wanted...,
                ". Export it with dynamic_shapes that cover this input");
  };
  // The size is a * symbol + b, where this is the symbol's first use.
  if (const auto& variables = formula.variables();
      variables.size() == 1 && !symbols.contains(variables[0].path[0])) {
    int64_t& symbol = symbols[variables[0].path[0]];
    const auto offset = static_cast<double>(expected());
    symbol = 1;
    const double factor = std::max(static_cast<double>(expected()) - offset, 1.0);
    symbol = static_cast<int64_t>(
        std::clamp((static_cast<double>(size) - offset) / factor, -1e18, 1e18));
    if (const auto range = ranges_.find(variables[0].path[0]); range != ranges_.end()) {
      const auto [least, most] = range->second;
      if (symbol < least || symbol > most) {
        const char* side = symbol < least ? "at least " : "at most ";
        symbol = symbol < least ? least : most;
        refuse(side, expected());
      }
    }
  }
  if (expected() != size) {
    refuse(expected(), formula.variables().empty() ? "" : ", given the other sizes");
  }
}

void InputCheck::check(const std::vector<at::Tensor>& inputs) const {
  if (inputs.size() != inputs_.size()) {
    std::string names;
    for (const Input& input : inputs_) {
      names += (names.empty() ? "" : ", ") + in_quotes(input.name);
    }
    throw Fault("it takes ", inputs_.size(), " tensors (", names, "), and got ", inputs.size());
  }
  Symbols symbols;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = inputs_[i];
    const at::Tensor& tensor = inputs[i];
    if (!tensor.defined() || tensor.dim() != std::ssize(input.sizes) ||
        (c10::isFloatingType(input.dtype) ? !tensor.is_floating_point()
                                          : tensor.scalar_type() != input.dtype)) {
      throw Fault("its input ", in_quotes(input.name), " must be ", input.dtype, " with ",
                  input.sizes.size(), " dimensions, and is ",
                  tensor.defined() ? c10::str(tensor.scalar_type(), tensor.sizes()) : "undefined");
    }
    for (size_t dimension = 0; dimension < input.sizes.size(); ++dimension) {
      check_size(input, tensor, dimension, symbols);
    }
  }
  for (const Guard& guard : guards_) {
    const auto value_of = [&](size_t i) {
      const Expression::Variable& variable = guard.condition.variables()[i];
      const at::Tensor& tensor = inputs[guard.inputs[i]];
      return variable.fact == "size" ? tensor.size(variable.dimension)
                                     : tensor.stride(variable.dimension);
    };
    if (!guard.condition.evaluate(value_of).toBool()) {
      throw Fault("it was exported for inputs with ", guard.condition.text().substr(0, 300),
                  ". Export it with an example like this input");
    }
  }
}

void InputCheck::operator()(const std::vector<at::Tensor>& inputs) const {
  try {
    check(inputs);
  } catch (const Fault& fault) {
    throw std::invalid_argument(
        error_text("forward", "the exported model cannot take this: ", fault.what(), "."));
  }
}

}  // namespace shardine::detail
