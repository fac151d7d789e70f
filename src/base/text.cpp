#include "base/text.h"

#include <c10/util/Exception.h>

#include <array>
#include <bit>
#include <iomanip>
#include <sstream>

namespace shardine::detail {
namespace {

struct Character {
  char32_t code;
  size_t size;  ///< 0 if the bytes are not UTF-8
};

Character first_character(std::string_view text) {
  constexpr std::array<char32_t, 5> kLeastOfSize{0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text[0]);
  const size_t size = std::countl_one(lead);
  if (size < 2 || size > 4 || size > text.size()) {
    return {lead, size == 0 ? 1U : 0U};
  }
  char32_t code = lead & (0x7fU >> size);
  for (const unsigned char byte : text.substr(1, size - 1)) {
    if (std::countl_one(byte) != 1) {
      return {lead, 0};
    }
    code = (code << 6) | (byte & 0x3fU);
  }
  const bool is_surrogate = code >= 0xd800 && code < 0xe000;
  return code < kLeastOfSize[size] || code > 0x10ffff || is_surrogate ? Character{lead, 0}
                                                                      : Character{code, size};
}

/// C0 and C1, those that break a line or reverse it, and the two that XML forbids.
bool is_control(char32_t code) {
  return code < ' ' || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069) || code == 0xfffe || code == 0xffff;
}

}  // namespace

std::string printable(std::string_view text, std::string_view kept) {
  std::string result;
  while (!text.empty()) {
    const auto [code, size] = first_character(text);
    if (size > 0 && (!is_control(code) || kept.find(text[0]) != std::string_view::npos)) {
      result += text.substr(0, size);
    } else {
      result += code > 0xff ? "\\u" : "\\x";
      for (int shift = code > 0xff ? 12 : 4; shift >= 0; shift -= 4) {
        result += "0123456789abcdef"[(code >> shift) & 0xfU];
      }
    }
    text.remove_prefix(std::max<size_t>(size, 1));
  }
  return result;
}

std::string as_utf8(std::string_view text) {
  std::string_view rest = text;
  while (!rest.empty() && first_character(rest).size > 0) {
    rest.remove_prefix(first_character(rest).size);
  }
  if (rest.empty()) {
    return std::string(text);
  }
  std::string result;
  for (const unsigned char byte : text) {
    if (byte >= 0x80) {
      result += static_cast<char>(0xc0 | (byte >> 6));
    }
    result += static_cast<char>(byte >= 0x80 ? byte & 0xbf : byte);
  }
  return result;
}

std::string summary_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return printable(from_torch != nullptr ? from_torch->what_without_backtrace() : error.what(),
                   "\n\t");
}

std::string summary_of_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return summary_of(error);
  } catch (...) {
    return "an exception of unknown type";
  }
}

std::string readable_bytes(int64_t bytes) {
  constexpr std::array kUnits{" B", " kB", " MB", " GB", " TB"};
  size_t unit = 0;
  auto value = static_cast<double>(bytes);
  for (; value >= 1000 && unit + 1 < kUnits.size(); ++unit) {
    value /= 1000;
  }
  return c10::str(std::fixed, std::setprecision(unit == 0 ? 0 : 1), value, kUnits[unit]);
}

Difference first_difference(const std::vector<std::string>& texts) {
  for (size_t rank = 1; rank < texts.size(); ++rank) {
    if (texts[rank] == texts[0]) {
      continue;
    }
    std::istringstream first(texts[0]);
    std::istringstream theirs(texts[rank]);
    Difference difference;
    while (difference.first == difference.theirs && (first || theirs)) {
      difference = {.rank = static_cast<int>(rank), .first = "", .theirs = ""};
      std::getline(first, difference.first);
      std::getline(theirs, difference.theirs);
    }
    return difference;
  }
  return {};
}

}  // namespace shardine::detail
