#pragma once

#include <map>
#include <string>
#include <vector>

namespace shardine::detail {

/// Finite values by step, by name.
using Curves = std::map<std::string, std::vector<std::pair<double, double>>>;

/// An SVG picture of them. There must be a point.
std::string chart_of(const Curves& curves);

}  // namespace shardine::detail
