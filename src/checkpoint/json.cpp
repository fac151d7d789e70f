#include "checkpoint/json.h"

#include <limits>

namespace shardine::detail {
namespace {

/// Calls `visit(character, is_in_string)` for each. The quotes belong to their string.
void scan_json(std::string_view text, const auto& visit) {
  bool is_in_string = false;
  bool is_escaped = false;
  for (const char character : text) {
    const bool is_quote = character == '"' && !is_escaped;
    is_escaped = is_in_string && character == '\\' && !is_escaped;
    visit(character, is_in_string || is_quote);
    is_in_string = is_in_string != is_quote;
  }
}

std::string printable(std::string_view text, size_t longest) {
  std::string result;
  for (const char character : text.substr(0, longest)) {
    result += static_cast<unsigned char>(character) < ' ' || character == '\x7f' ? '?' : character;
  }
  return text.size() > longest ? result + "..." : result;
}

const Json& member_at(const Json& parent, const char* key) {
  const auto found = parent.find(key);
  if (found == parent.end()) {
    throw Fault("'", key, "' is missing");
  }
  return *found;
}

const Json& member_at(const Json& parent, const char* key, Json::value_t type) {
  const Json& member = member_at(parent, key);
  if (member.type() != type) {
    throw Fault("'", key, "' is of type ", member.type_name(), ", not ", Json(type).type_name());
  }
  return member;
}

}  // namespace

Json parse_json(std::string_view text) {
  int64_t depth = 0;
  int64_t values = 0;
  scan_json(text, [&](char character, bool is_in_string) {
    if (is_in_string) {
      return;
    }
    const bool opens = character == '[' || character == '{';
    if (opens && ++depth > kMostNesting) {
      throw Fault("its JSON nests deeper than the limit of ", kMostNesting);
    }
    if ((opens || character == ',') && ++values > kMostJsonValues) {
      throw Fault("its JSON has more values than the limit of ", kMostJsonValues);
    }
    if (character == '\0') {  // which the parser takes for the end
      throw Fault("it is not valid JSON: it holds a zero byte");
    }
    depth -= character == ']' || character == '}' ? 1 : 0;
  });
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    throw Fault("it is not valid JSON: ", printable(what.substr(what.find(' ') + 1), 160));
  }
}

std::string json_text(const Json& json) {
  try {
    return json.dump();
  } catch (const Json::type_error&) {
    throw Fault("a name or a string is not valid UTF-8");
  }
}

std::string without_spaces(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  scan_json(text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0), [&](char character,
                                                                       bool is_in_string) {
    if (is_in_string ||
        (character != ' ' && character != '\n' && character != '\r' && character != '\t')) {
      result += character;
    }
  });
  return result;
}

const Json& object_at(const Json& parent, const char* key) {
  return member_at(parent, key, Json::value_t::object);
}

const Json& array_at(const Json& parent, const char* key) {
  return member_at(parent, key, Json::value_t::array);
}

const std::string& string_at(const Json& parent, const char* key) {
  return member_at(parent, key, Json::value_t::string).get_ref<const std::string&>();
}

int64_t count_of(const Json& value, const char* what) {
  // A negative number converts to one past the limit.
  if (!value.is_number_integer() ||
      value.get<uint64_t>() > uint64_t{std::numeric_limits<int64_t>::max()}) {
    throw Fault("'", what, "' holds something other than a count");
  }
  return value.get<int64_t>();
}

int64_t count_at(const Json& parent, const char* key) {
  return count_of(member_at(parent, key), key);
}

std::vector<int64_t> counts_at(const Json& parent, const char* key) {
  std::vector<int64_t> counts;
  for (const Json& value : array_at(parent, key)) {
    counts.push_back(count_of(value, key));
  }
  return counts;
}

std::string in_quotes(std::string_view text) { return c10::str("'", printable(text, 200), "'"); }

}  // namespace shardine::detail
