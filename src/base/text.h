#pragma once

#include <c10/util/StringUtil.h>

#include <cstdint>
#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace shardine::detail {

/// UTF-8 that cannot steer a terminal, and is valid in XML. Control characters that are not `kept`,
/// and bytes that are not UTF-8, become escapes such as `\x1b`.
std::string printable(std::string_view text, std::string_view kept = "");

/// The text itself if it is UTF-8, and else what it says in Latin-1.
std::string as_utf8(std::string_view text);

/// The text of an error: "[shardine.<where>] " and then the parts, made `printable`.
template <typename... Parts>
std::string error_text(std::string_view where, const Parts&... parts) {
  return printable(c10::str("[shardine.", where, "] ", parts...), "\n\t");
}

/// Throws `std::invalid_argument` unless a number keeps a rule.
inline void require(std::string_view where, bool holds, const char* rule, double value) {
  if (!holds) {
    throw std::invalid_argument(error_text(where, rule, ", got ", value, "."));
  }
}

/// An exception's `printable` text, without the C++ stack trace that torch appends.
std::string summary_of(const std::exception& error);
/// The same for the exception that is being handled, whatever its type.
std::string summary_of_current_exception();

/// "1.5 MB"
std::string readable_bytes(int64_t bytes);

/// FNV-1a: the same on every rank, which `std::hash` does not promise.
inline uint64_t hash_of(std::string_view bytes, uint64_t hash = 0xcbf29ce484222325) {
  for (const char byte : bytes) {
    hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  }
  return hash;
}

/// Where the lines of some rank's text first differ from those of rank 0.
struct Difference {
  int rank = 0;        ///< 0 if all ranks agree
  std::string first;   ///< rank 0's line, or empty if its text ended
  std::string theirs;  ///< likewise
};
Difference first_difference(const std::vector<std::string>& texts);

}  // namespace shardine::detail
