#include "text.h"

#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace {

constexpr size_t kMostBytes = size_t{1} << 30U;

void append_utf8(std::string& text, char32_t code) {
  const unsigned more = static_cast<unsigned>(code >= 0x80) + static_cast<unsigned>(code >= 0x800) +
                        static_cast<unsigned>(code >= 0x10000);
  text.push_back(static_cast<char>((more == 0 ? 0 : 0xFF80U >> more) | (code >> (6 * more))));
  for (unsigned i = more; i-- > 0;) {
    text.push_back(static_cast<char>(0x80U | ((code >> (6 * i)) & 0x3FU)));
  }
}

/// `bytes` starts with a byte order mark.
std::string from_utf16(std::string_view bytes) {
  const size_t high = bytes[0] == '\xFE' ? 0 : 1;
  const auto unit = [&](size_t at) -> char32_t {
    return (static_cast<unsigned char>(bytes[at + high]) * 256U) +
           static_cast<unsigned char>(bytes[at + 1 - high]);
  };
  std::string text;
  for (size_t at = 2; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >= 0xD800 && code < 0xDC00 && at + 3 < bytes.size()) {
      at += 2;
      code = 0x10000 + ((code & 0x3FFU) << 10U) + (unit(at) & 0x3FFU);
    }
    append_utf8(text, code);
  }
  return text;
}

void normalize(std::string& text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text = from_utf16(text);
  } else if (text.starts_with("\xEF\xBB\xBF")) {
    text.erase(0, 3);
  }
  size_t kept = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') {
      text[kept++] = text[at] == '\r' ? '\n' : text[at];
    }
  }
  text.resize(kept);
}

}  // namespace

std::string read_text(const std::string& path, size_t least_bytes) {
  const auto refuse = [&](const std::string& why) {
    throw std::invalid_argument("'" + path + "' " + why);
  };
  std::error_code error;
  const auto status = std::filesystem::status(path, error);
  if (error) {
    refuse("cannot be read: " + error.message() + ".");
  }
  if (!std::filesystem::is_regular_file(status)) {
    refuse("is not a regular file. Every rank opens it, so a folder or a pipe will not do.");
  }
  const size_t size = std::filesystem::file_size(path);
  if (size > kMostBytes) {
    refuse("is larger than 1 GiB, the most that this demo reads. Pass a part of it.");
  }
  std::string text(size, '\0');
  if (std::ifstream file(path, std::ios::binary);
      !file.read(text.data(), static_cast<std::streamsize>(size))) {
    refuse("cannot be read. Check its permissions.");
  }
  normalize(text);
  if (text.empty()) {
    refuse("is empty.");
  }
  if (text.size() < least_bytes) {
    refuse("is too short: it has " + std::to_string(text.size()) +
           " bytes of text, and training needs at least " + std::to_string(least_bytes) + ".");
  }
  return text;
}

std::string printable(std::string_view bytes) {
  const auto is_continuation = [](char byte) {
    return std::countl_one(static_cast<unsigned char>(byte)) == 1;
  };
  std::string text;
  while (!bytes.empty()) {
    const auto first = static_cast<unsigned char>(bytes[0]);
    const size_t size = std::max(std::countl_one(first), 1);
    const std::string_view character = bytes.substr(0, size);
    const bool is_plain = first == '\n' || first == '\t' || (first >= ' ' && first < 0x7F);
    // U+0080 to U+009F are control codes too.
    const bool is_wide = character >= "\xC2\xA0" && first < 0xF5 && character.size() == size &&
                         std::ranges::all_of(character.substr(1), is_continuation);
    text += is_plain || is_wide ? character : "?";
    bytes.remove_prefix(is_wide ? size : 1);
  }
  return text;
}
