#include "checkpoint/store/paths.h"

#include "base/environment.h"

#include <pwd.h>

#include <array>
#include <charconv>

namespace shardine::detail {
namespace {

/// "s3:". A `pathlib.Path` keeps only one of the two slashes after it.
bool is_scheme(std::string_view name) {
  return name.size() > 2 && name.ends_with(':') && std::isalpha(name[0] & 0xff) != 0 &&
         std::ranges::all_of(name, [](unsigned char each) {
           return std::isalnum(each) != 0 || std::string_view("+-.:").find(each) < 4;
         });
}

std::string percent_decoded(std::string_view text) {
  std::string bytes;
  for (size_t at = 0; at < text.size(); ++at) {
    uint8_t byte = 0;
    const char* digits = text.data() + at + 1;
    const bool is_escape = text[at] == '%' && at + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    bytes += is_escape ? static_cast<char>(byte) : text[at];
    at += is_escape ? 2 : 0;
  }
  return bytes;
}

std::string without_file_scheme(const std::string& text) {
  for (const std::string_view start : {"file:///", "file://localhost/"}) {
    if (text.starts_with(start)) {
      return percent_decoded(text.substr(start.size() - 1));
    }
  }
  if (text.starts_with("file://~")) {
    return percent_decoded(text.substr(text.find('~')));
  }
  if (text.starts_with("file://")) {
    throw Fault(in_quotes(text), " names another host. A local path has three slashes, as in ",
                "file:///data/run");
  }
  return text.starts_with("file:/") ? percent_decoded(text.substr(text.find('/'))) : text;
}

std::optional<std::string> home_of(const std::string& user) {
  if (auto home = environment("HOME"); home && user.empty()) {
    return home;
  }
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> buffer{};
  if (user.empty()) {
    ::getpwuid_r(::getuid(), &entry, buffer.data(), buffer.size(), &found);
  } else {
    ::getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  }
  return found != nullptr ? std::optional<std::string>(entry.pw_dir) : std::nullopt;
}

/// As a shell does it, which leaves alone a name that is no user's.
std::string without_tilde(const std::string& text) {
  if (!text.starts_with('~')) {
    return text;
  }
  const size_t end = std::min(text.find('/'), text.size());
  const std::optional<std::string> home = home_of(text.substr(1, end - 1));
  if (!home && end == 1) {
    throw Fault(in_quotes(text), " starts at a home folder, and HOME is not set");
  }
  return home ? *home + text.substr(end) : text;
}

/// A library may have made a URL absolute, as if it were a relative path.
void refuse_url_within(const Path& path) {
  Path start;
  for (const Path& name : path) {
    start /= name;
    std::error_code ignored;
    if (is_scheme(name.native()) && start != path && !std::filesystem::exists(start, ignored)) {
      throw Fault(in_quotes(path.native()), " has a URL in its middle. Pass the URL itself, as a ",
                  "string");
    }
  }
}

Path normal_url(const std::string& text) {
  const size_t slash = text.find('/');
  const Path rest = Path(text.substr(slash + (text[slash + 1] == '/' ? 2 : 1))).lexically_normal();
  const Path location = rest.has_filename() ? rest : rest.parent_path();
  if (location.empty() || location == "." || *location.begin() == "..") {
    throw Fault("the URL ", in_quotes(text), " names no bucket or folder");
  }
  return text.substr(0, slash) + "//" + location.native();
}

/// Unlike `weakly_canonical`, it follows a link to a folder that a save has yet to make.
Path following_links(const Path& path, int& links_left) {
  Path full;
  for (const Path& name : path) {
    std::error_code is_no_link;
    if (name == "..") {
      full = full.parent_path();
    } else if (name.empty() || name == ".") {
      continue;
    } else if (const Path target = std::filesystem::read_symlink(full / name, is_no_link);
               is_no_link) {
      full /= name;
    } else if (--links_left < 0) {
      throw Fault("could not follow the path ", path.string(), ": its links go in a circle");
    } else {
      full = following_links(full / target, links_left);
    }
  }
  return full;
}

}  // namespace

bool is_url(const Path& path) {
  const std::string_view text = path.native();
  const size_t slash = text.find('/');
  return slash != std::string_view::npos && is_scheme(text.substr(0, slash));
}

Path expanded(const Path& path) {
  Path local = without_tilde(without_file_scheme(path.native()));
  if (local.empty() || local.native().find('\0') != std::string::npos) {
    throw Fault("the path is empty, or holds a zero byte");
  }
  if (is_url(local)) {
    return normal_url(local.native());
  }
  refuse_url_within(local);
  return local.has_filename() ? local : local.parent_path();
}

Path absolute_path(const Path& path) {
  std::error_code error;
  const Path local = expanded(path);
  Path full =
      local.is_absolute() || is_url(local) ? local : std::filesystem::current_path(error) / local;
  if (error) {
    throw Fault(in_quotes(path.native()), " is relative to a working directory that cannot be ",
                "found: ", error.message());
  }
  return full;
}

Path resolved(const Path& path) {
  int links_left = 40;
  const Path full = absolute_path(path);
  return is_url(full) ? full : following_links(full, links_left);
}

}  // namespace shardine::detail
