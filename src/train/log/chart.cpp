#include "train/log/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <sstream>
#include <utility>

namespace shardine::detail {
namespace {

constexpr std::array kColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"};

/// Round numbers from at most `low` to at least `high`, spread between two positions in the
/// picture.
class Axis {
 public:
  Axis(double low, double high, double from, double to) : from_(from), to_(to) {
    const double span = std::max(high - low, (std::abs(high) * 1e-3) + 1e-30);
    const double power = std::pow(10, std::floor(std::log10(span / 6)));
    for (const double multiple : {10, 5, 2, 1}) {
      gap_ = multiple * power >= span / 6 ? multiple * power : gap_;
    }
    first_ = std::floor(low / gap_);
    gaps_ = std::clamp(std::ceil(high / gap_) - first_, 1.0, 10.0);
  }

  [[nodiscard]] double position(double value) const {
    return from_ + (((value / gap_) - first_) / gaps_ * (to_ - from_));
  }
  void each_tick(const auto& visit) const {
    for (int tick = 0; tick <= gaps_; ++tick) {
      visit(((first_ + tick) * gap_) + 0.0, position((first_ + tick) * gap_));
    }
  }

 private:
  double from_;
  double to_;
  double gap_ = 1;
  double first_;
  double gaps_;
};

std::string xml_text(const std::string& text) {
  std::string escaped;
  for (const char character : text) {
    escaped += character == '<' || character == '>' || character == '&'
                   ? "&#" + std::to_string(character) + ";"
                   : std::string(1, character);
  }
  return escaped;
}

using NamedPoints = std::vector<std::pair<std::string, std::vector<Curve::Point>>>;

NamedPoints shown_curves(const Curves& curves) {
  constexpr size_t kMostCurves = 18;
  std::vector<std::string> names;
  for (const auto& [name, curve] : curves) {
    names.push_back(name);
  }
  std::ranges::stable_sort(names, {}, [](const std::string& name) { return name.size(); });
  names.resize(std::min(names.size(), kMostCurves));
  NamedPoints shown;
  for (const std::string& name : names) {
    shown.emplace_back(name, curves.at(name).points());
  }
  return shown;
}

}  // namespace

void Curve::add(int64_t step, double value) {
  constexpr int64_t kMostSpans = 1024;
  while (step >> shift_ >= kMostSpans) {
    ++shift_;
    for (const auto& [span, extremes] : std::exchange(extremes_, {})) {
      keep_if_extreme(extremes.first);
      keep_if_extreme(extremes.second);
    }
  }
  const Point point{step, std::clamp(value, -1e300, 1e300)};  // so that an axis has a finite length
  keep_if_extreme(point);
  last_ = std::max(last_, point);
}

void Curve::keep_if_extreme(const Point& point) {
  const auto by_value = [](const Point& each) { return std::pair(each.second, each.first); };
  auto& [lowest, highest] =
      extremes_.try_emplace(point.first >> shift_, point, point).first->second;
  lowest = std::ranges::min(lowest, point, {}, by_value);
  highest = std::ranges::max(highest, point, {}, by_value);
}

std::vector<Curve::Point> Curve::points() const {
  std::set<Point> points{last_};
  for (const auto& [span, extremes] : extremes_) {
    points.insert({extremes.first, extremes.second});
  }
  return {points.begin(), points.end()};
}

std::string chart_of(const Curves& curves) {
  const NamedPoints shown = shown_curves(curves);
  double last_step = 1;
  double low = INFINITY;
  double high = -low;
  for (const auto& [name, points] : shown) {
    for (const auto& [step, value] : points) {
      last_step = std::max(last_step, static_cast<double>(step));
      low = std::min(low, value);
      high = std::max(high, value);
    }
  }
  const Axis x(0, last_step, 70, 690);
  const Axis y(low, high, 350, 20);
  std::ostringstream svg;
  svg.imbue(std::locale::classic());
  svg << "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='400' "
         "font-family='sans-serif' "
         "font-size='13'>\n<rect width='720' height='400' fill='white'/>\n"
         "<text x='380' y='392' text-anchor='middle'>step</text>\n";
  x.each_tick([&](double value, double position) {
    svg << "<text x='" << position << "' y='370' text-anchor='middle'>" << value << "</text>\n";
  });
  y.each_tick([&](double value, double position) {
    svg << "<path d='M70 " << position << "H690' stroke='#ddd'/><text x='62' y='" << position + 4
        << "' text-anchor='end'>" << value << "</text>\n";
  });
  size_t index = 0;
  for (const auto& [name, points] : shown) {
    const char* colour = kColours[index++ % kColours.size()];
    svg << "<polyline fill='none' stroke-width='2' stroke='" << colour << "' points='";
    for (const auto& [step, value] : points) {
      svg << x.position(static_cast<double>(step)) << ',' << y.position(value) << ' ';
    }
    svg << "'/>\n<circle r='3.5' fill='" << colour << "' cx='"
        << x.position(static_cast<double>(points.back().first)) << "' cy='"
        << y.position(points.back().second) << "'/>\n<text x='685' y='" << 20 + (18 * index)
        << "' text-anchor='end' fill='" << colour << "'>" << xml_text(name) << "</text>\n";
  }
  svg << "</svg>\n";
  return svg.str();
}

}  // namespace shardine::detail
