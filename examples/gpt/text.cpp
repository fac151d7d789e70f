#include "text.h"

#include <iconv.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>
#include <stdexcept>

namespace {

constexpr size_t kMostBytes = size_t{1} << 30U;

/// To UTF-8, in the order that the byte order mark gives. Returns whether all of it was valid.
bool convert_from_utf16(std::string& bytes) {
  std::string text(bytes.size() / 2 * 3, '\0');  // two bytes become at most three
  char* input = bytes.data();
  char* output = text.data();
  size_t unread = bytes.size();
  size_t unused = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &input, &unread, &output, &unused);
  iconv_close(converter);
  text.resize(text.size() - unused);
  bytes = std::move(text);
  return unread == 0;
}

void normalize_line_ends(std::string& text) {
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
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    if (!convert_from_utf16(text)) {
      refuse("starts as UTF-16, but has a broken character or is cut short. Save it as UTF-8.");
    }
  } else if (text.starts_with("\xEF\xBB\xBF")) {
    text.erase(0, 3);
  }
  normalize_line_ends(text);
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
