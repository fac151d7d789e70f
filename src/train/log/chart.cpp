#include "train/log/chart.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <sstream>

namespace shardine::detail {
namespace {

constexpr std::array kColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"};

/// Round numbers from at most `low` to at least `high`, laid between two places in the picture.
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

  [[nodiscard]] double place(double value) const {
    return from_ + (((value / gap_) - first_) / gaps_ * (to_ - from_));
  }
  void each_tick(const auto& visit) const {
    for (int tick = 0; tick <= gaps_; ++tick) {
      visit(((first_ + tick) * gap_) + 0.0, place((first_ + tick) * gap_));
    }
  }

 private:
  double from_;
  double to_;
  double gap_ = 1;
  double first_;
  double gaps_;
};

/// In ASCII, which is valid XML whatever bytes a name has.
std::string xml_text(const std::string& text) {
  std::string escaped;
  for (const unsigned char character : text) {
    const bool is_plain = character >= ' ' && character < 0x7f;
    escaped += character == '<' || character == '>' || character == '&'
                   ? "&#" + std::to_string(character) + ";"
                   : std::string(1, is_plain ? static_cast<char>(character) : '?');
  }
  return escaped;
}

}  // namespace

std::string chart_of(const Curves& curves) {
  double last_step = 1;
  double low = INFINITY;
  double high = -low;
  for (const auto& [name, points] : curves) {
    for (const auto& [step, value] : points) {
      last_step = std::max(last_step, step);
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
  x.each_tick([&](double value, double place) {
    svg << "<text x='" << place << "' y='370' text-anchor='middle'>" << value << "</text>\n";
  });
  y.each_tick([&](double value, double place) {
    svg << "<path d='M70 " << place << "H690' stroke='#ddd'/><text x='62' y='" << place + 4
        << "' text-anchor='end'>" << value << "</text>\n";
  });
  size_t index = 0;
  for (const auto& [name, points] : curves) {
    const char* colour = kColours[index++ % kColours.size()];
    svg << "<polyline fill='none' stroke-width='2' stroke='" << colour << "' points='";
    for (const auto& [step, value] : points) {
      svg << x.place(step) << ',' << y.place(value) << ' ';
    }
    svg << "'/>\n<circle r='3.5' fill='" << colour << "' cx='" << x.place(points.back().first)
        << "' cy='" << y.place(points.back().second) << "'/>\n<text x='685' y='"
        << 20 + (18 * index) << "' text-anchor='end' fill='" << colour << "'>" << xml_text(name)
        << "</text>\n";
  }
  svg << "</svg>\n";
  return svg.str();
}

}  // namespace shardine::detail
