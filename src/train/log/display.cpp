#include "train/log/display.h"

#include "base/text.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <bit>
#include <iomanip>
#include <iostream>
#include <sstream>

namespace shardine::detail {
namespace {

constexpr const char* kClearLine = "\r\033[K";

/// Its start, cut between characters. One of three bytes or more may be two columns wide.
std::string fitted(const std::string& line, size_t columns) {
  size_t used = 0;
  for (size_t i = 0; i < line.size(); ++i) {
    const int ones = std::countl_one(static_cast<unsigned char>(line[i]));
    used += static_cast<size_t>(ones != 1) + static_cast<size_t>(ones >= 3);
    if (used > columns) {
      return line.substr(0, i);
    }
  }
  return line;
}

std::string step_text(int64_t step, int64_t steps) {
  if (steps == kUnknownSteps) {
    return c10::str("step ", step);
  }
  return c10::str("step ", std::setw(static_cast<int>(std::to_string(steps).size())), step, "/",
                  steps);
}

std::string metrics_text(const Metrics& metrics) {
  std::ostringstream text;
  for (const auto& [name, value] : metrics) {
    text << "  " << as_utf8(name) << ' ' << std::showpoint << std::setprecision(4) << value;
  }
  return text.str();
}

std::string duration_text(double seconds) {
  const int64_t rounded = std::llround(std::min(seconds, 1e9));
  std::ostringstream text;
  text << rounded / 3600 << ':' << std::setfill('0') << std::setw(2) << rounded / 60 % 60 << ':'
       << std::setw(2) << rounded % 60;
  return text.str();
}

size_t terminal_width() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Display::Display(bool is_shown) : is_shown_(is_shown), is_terminal_(::isatty(STDOUT_FILENO) == 1) {}

Display::~Display() {
  if (has_bar_) {
    std::cout << '\n' << std::flush;
  }
}

void Display::advance(int64_t step, int64_t steps) {
  const Time now = std::chrono::steady_clock::now();
  first_ = first_.value_or(std::pair(now, step));
  if (now - drawn_at_ >= std::chrono::milliseconds(100) || step == steps) {
    draw(step, steps);
  }
}

void Display::draw(int64_t step, int64_t steps) {
  if (!is_shown_ || !is_terminal_) {
    return;
  }
  constexpr size_t kBarWidth = 12;
  drawn_at_ = std::chrono::steady_clock::now();
  const double share = std::min(static_cast<double>(step) / static_cast<double>(steps), 1.0);
  std::string bar(static_cast<size_t>(share * kBarWidth), '#');
  bar.resize(kBarWidth, '-');
  std::string line = c10::str("[", bar, "] ", step_text(step, steps), latest_);
  if (first_ && step > first_->second && step < steps && steps != kUnknownSteps) {
    const std::chrono::duration<double> each =
        (drawn_at_ - first_->first) / (step - first_->second);
    line += "  " + duration_text(each.count() * static_cast<double>(steps - step)) + " left";
  }
  std::cout << kClearLine << fitted(printable(line), terminal_width() - 1) << std::flush;
  has_bar_ = true;
}

void Display::report(int64_t step, int64_t steps, const Metrics& metrics, const std::string& more) {
  latest_ = metrics_text(metrics) + "  " + more;
  if (is_terminal_) {
    draw(step, steps);
  } else {
    say(step_text(step, steps) + latest_);
  }
}

void Display::announce(int64_t step, int64_t steps, const Metrics& metrics) {
  say(step_text(step, steps) + metrics_text(metrics));
}

void Display::say(const std::string& line) {
  if (is_shown_) {
    std::cout << (std::exchange(has_bar_, false) ? kClearLine : "") << printable(line) << '\n'
              << std::flush;
  }
}

}  // namespace shardine::detail
