#pragma once

// Which options an optimizer takes from saved parameter groups. C++ and Python optimizers hold
// their options in different forms, and both ask here.

#include <cstdint>
#include <string_view>
#include <vector>

namespace shardine::detail {

/// What a parameter group has for one option. `kOff` is `None` or `false`.
enum class OptionValue : uint8_t { kMissing, kOff, kSet };

/// Whether a load leaves an option as it is, even if that is missing, and ignores the saved value.
bool keeps_present_option(std::string_view name, OptionValue present, OptionValue saved);

/// Throws `std::invalid_argument` unless each saved group has as many parameters as the present
/// one.
void check_group_sizes(const std::vector<size_t>& present, const std::vector<size_t>& saved);

}  // namespace shardine::detail
