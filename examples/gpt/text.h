#pragma once

#include <cstddef>
#include <string>
#include <string_view>

/// A file of up to 1 GiB as bytes, without a byte order mark and with "\n" to end its lines. UTF-16
/// becomes UTF-8. Throws `std::invalid_argument` with a sentence for the user.
std::string read_text(const std::string& path, size_t least_bytes);

/// Sampled bytes made safe for a terminal: '?' stands for control codes and broken characters.
std::string printable(std::string_view bytes);
