#include "checkpoint/values.h"

#include <cmath>
#include <limits>

namespace shardine::detail {

const Json* tensor_in(const Json& value) {
  return value.is_object() && value.size() == 1 && value.begin().key() == kTensorTag
             ? &value.front()
             : nullptr;
}

void each_tensor_in(const Json& value, c10::function_ref<void(const Json&)> visit) {
  if (const Json* tensor = tensor_in(value)) {
    visit(*tensor);
  } else if (value.is_structured()) {
    for (const Json& member : value) {
      each_tensor_in(member, visit);
    }
  }
}

void each_tensor_in(Json& value, const std::string& root,
                    c10::function_ref<void(Json&, const std::string&)> visit) {
  if (tensor_in(value) != nullptr) {
    visit(value.front(), root);
  } else if (value.is_structured()) {
    for (const auto& item : value.items()) {
      if (item.value().is_structured()) {
        const bool is_tag = value.size() == 1 && item.key().starts_with('$');
        each_tensor_in(item.value(), is_tag ? root : root + "." + item.key(), visit);
      }
    }
  }
}

Json number_value(double number) {
  if (std::isfinite(number)) {
    return number;
  }
  const char* infinity = number > 0 ? "inf" : "-inf";
  return {{"$float", std::isnan(number) ? "nan" : infinity}};
}

double number_in(const Json& value) {
  const Json& plain = untagged(value);
  if (plain.is_number()) {
    return plain.get<double>();
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (const double number : {kInfinity, -kInfinity, std::numeric_limits<double>::quiet_NaN()}) {
    if (plain == number_value(number)) {
      return number;
    }
  }
  throw Fault("it is of type ", plain.type_name(), ", not a number");
}

const Json& untagged(const Json& value) {
  if (value.is_object() && value.size() == 1) {
    if (value.begin().key() == "$tuple") {
      return value.front();
    }
    if (value.begin().key() == "$numpy" && value.front().is_array() && value.front().size() == 2) {
      return value.front()[1];
    }
  }
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

}  // namespace shardine::detail
