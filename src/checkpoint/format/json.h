#pragma once

#include <c10/util/StringUtil.h>
#include <nlohmann/json.hpp>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shardine::detail {

using Json = nlohmann::json;

/// What is wrong with a file, or with what was asked of it. Whoever knows the file and the
/// operation adds those.
class Fault : public std::runtime_error {
 public:
  template <typename... Parts>
  explicit Fault(const Parts&... parts) : std::runtime_error(c10::str(parts...)) {}
};

inline constexpr int kMostNesting = 256;
inline constexpr int64_t kMostJsonValues = 50'000'000;

struct JsonSize {
  int64_t values = 0;
  int64_t members = 0;       ///< the values that have a key
  size_t widest_object = 0;  ///< in members
};

/// Builds nothing. Throws a `Fault` for a text that is past a limit.
JsonSize measure_json(std::string_view text);
/// Throws a `Fault` for bad JSON, and before any is built for more than the limits or the memory
/// allow.
Json parse_json(std::string_view text);
/// Compact. Throws a `Fault` if a string is not UTF-8.
std::string json_text(const Json& json);
/// The text without a BOM, and without white space outside its strings.
std::string without_spaces(std::string_view text);

// These throw a `Fault` that names the key if it is missing or has another type.
const Json& object_at(const Json& parent, const char* key);
const Json& array_at(const Json& parent, const char* key);
const std::string& string_at(const Json& parent, const char* key);
int64_t count_at(const Json& parent, const char* key);
/// An integer from 0 to the largest `int64_t`.
int64_t count_of(const Json& value, const char* what);
std::vector<int64_t> counts_at(const Json& parent, const char* key);

/// Text from a file, in quotes and fit for an error: short, and without control characters.
std::string in_quotes(std::string_view text);

}  // namespace shardine::detail
