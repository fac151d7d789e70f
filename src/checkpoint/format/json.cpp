#include "checkpoint/format/json.h"

#include <sys/mman.h>

#include <algorithm>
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

std::string shortened(std::string_view text, size_t longest) {
  std::string result;
  for (const char character : text.substr(0, longest)) {
    result += static_cast<unsigned char>(character) < ' ' || character == '\x7f' ? '?' : character;
  }
  return text.size() > longest ? result + "..." : result;
}

/// Freeing a `Json` allocates, so running out of memory while one is built would abort the process.
void check_memory_for(std::string_view text, const JsonSize& size) {
  // A list or an object, and its place in a vector that doubles; a map's node, and its key.
  constexpr size_t kValueBytes = 112;
  constexpr size_t kMemberBytes = 128;
  // The parser has two growing buffers for a string, which it then copies.
  constexpr size_t kCopiesOfText = 3;
  const size_t bytes = (kValueBytes * (size.values + 1)) + (kMemberBytes * size.members) +
                       (kCopiesOfText * text.size());
  void* trial = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (trial == MAP_FAILED) {
    throw Fault("its JSON has ", size.values, " values, which take up to ", (bytes >> 20) + 1,
                " MiB, and this process cannot get that much memory. Raise its limit");
  }
  ::munmap(trial, bytes);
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

JsonSize measure_json(std::string_view text) {
  JsonSize size;
  std::vector<size_t> members{0};  // of each list or object that is open
  scan_json(text, [&](char character, bool is_in_string) {
    if (is_in_string) {
      return;
    }
    const bool opens = character == '[' || character == '{';
    if ((opens || character == ',') && ++size.values > kMostJsonValues) {
      throw Fault("its JSON has more values than the limit of ", kMostJsonValues);
    }
    if (opens) {
      if (members.size() > kMostNesting) {
        throw Fault("its JSON nests deeper than the limit of ", kMostNesting);
      }
      members.push_back(0);
    } else if ((character == ']' || character == '}') && members.size() > 1) {
      members.pop_back();
    } else if (character == ':') {
      ++size.members;
      size.widest_object = std::max(size.widest_object, ++members.back());
    } else if (character == '\0') {  // which the parser takes for the end
      throw Fault("it is not valid JSON: it holds a zero byte");
    }
  });
  return size;
}

Json parse_json(std::string_view text) {
  check_memory_for(text, measure_json(text));
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    throw Fault("it is not valid JSON: ", shortened(what.substr(what.find(' ') + 1), 160));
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

std::string in_quotes(std::string_view text) { return c10::str("'", shortened(text, 200), "'"); }

}  // namespace shardine::detail
