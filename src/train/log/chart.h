#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardine::detail {

/// Finite values by step, in bounded memory. Of steps within about a pixel it keeps the
/// lowest and the highest value, so a spike stays. The order in which they come does not matter.
class Curve {
 public:
  using Point = std::pair<int64_t, double>;

  void add(int64_t step, double value);
  /// By step. The last that was logged is among them.
  [[nodiscard]] std::vector<Point> points() const;

 private:
  void keep_if_extreme(const Point& point);

  int shift_ = 0;                                        ///< a span has 2^shift steps
  std::map<int64_t, std::pair<Point, Point>> extremes_;  ///< by span
  Point last_{-1, 0};
};

/// By name, which must be `printable`.
using Curves = std::map<std::string, Curve>;

/// An SVG picture of as many as its legend has room for, shortest names first. There must be one.
std::string chart_of(const Curves& curves);

}  // namespace shardine::detail
