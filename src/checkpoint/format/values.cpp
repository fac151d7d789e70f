#include "checkpoint/format/values.h"

#include <cmath>
#include <limits>

namespace shardine::detail {
namespace {

/// Its tag, or nothing.
std::string_view tag_of(const Json& value) {
  const bool is_tag = value.is_object() && value.size() == 1 && value.begin().key()[0] == '$';
  return is_tag ? value.begin().key() : std::string_view();
}

bool is_pair(const Json& value) { return value.is_array() && value.size() == 2; }

struct PathWalk {
  std::string path;
  bool is_exact;
  PathVisitor visit;

  void walk(Json& value) {
    const std::string_view tag = tag_of(value);
    if (tensor_in(value) != nullptr) {
      visit(value.front(), path);
    } else if (tag == "$as" && is_pair(value.front())) {
      walk(value.front()[1]);
    } else if ((tag == "$dict" || tag == "$counter") && value.front().is_array()) {
      walk_pairs(value.front());
    } else if (tag == "$tuple" || tag == "$array" || (!tag.empty() && !is_exact)) {
      walk(value.front());
    } else if (value.is_object()) {
      for (const auto& member : value.items()) {
        walk_member(member.key(), member.value());
      }
    } else if (value.is_array()) {
      for (size_t index = 0; index < value.size(); ++index) {
        walk_member(index, value[index]);
      }
    }
  }

  void walk_pairs(Json& pairs) {
    for (size_t index = 0; index < pairs.size(); ++index) {
      Json& pair = pairs[index];
      bool is_by_key = is_pair(pair);
      if (is_by_key) {
        // A tensor is a key by its identity, of which no file knows.
        each_tensor_in(pair[0], [&](const Json&) { is_by_key = false; });
      }
      if (is_by_key) {
        walk_member(pair[0], pair[1]);
      } else {
        walk_member(index, pair);
      }
    }
  }

  void walk_member(const auto& key, Json& member) {
    if (member.is_structured()) {
      const size_t size = path.size();
      path += step_to(key);
      walk(member);
      path.resize(size);
    }
  }

  [[nodiscard]] std::string step_to(const Json& key) const {
    if (key.is_string()) {
      const auto& name = key.get_ref<const std::string&>();
      if (!is_exact || name.find_first_of(".[#") == std::string::npos) {
        return "." + name;
      }
    }
    const std::string text = untagged(key).dump(-1, ' ', false, Json::error_handler_t::replace);
    return is_exact ? "[" + text + "]" : "." + text;
  }
};

}  // namespace

const Json* tensor_in(const Json& value) {
  // An object there is a model's only tensor, which has the tag for its name.
  return tag_of(value) == kTensorTag && !value.front().is_object() ? &value.front() : nullptr;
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

void each_tensor_in(Json& value, const std::string& root, PathVisitor visit) {
  PathWalk{.path = root, .is_exact = true, .visit = visit}.walk(value);
}

void each_named_tensor_in(Json& value, const std::string& root, PathVisitor visit) {
  PathWalk{.path = root, .is_exact = false, .visit = visit}.walk(value);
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
  const std::string_view tag = tag_of(value);
  if (tag == "$tuple") {
    return value.front();
  }
  if ((tag == "$numpy" || tag == "$as") && is_pair(value.front())) {
    return untagged(value.front()[1]);
  }
  return value;  // NOLINT(bugprone-return-const-ref-from-parameter)
}

}  // namespace shardine::detail
