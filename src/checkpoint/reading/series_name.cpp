#include "checkpoint/reading/series_name.h"

#include "base/text.h"

#include <algorithm>
#include <array>

namespace shardine::detail {
namespace {

constexpr const char* kDigits = "0123456789";
constexpr auto kStepWords =
    std::to_array<std::string_view>({"step", "globalstep", "it", "iter", "iteration", "update"});
constexpr auto kProgressWords = std::to_array<std::string_view>(
    {"ep", "epoch", "batch", "token", "sample", "round", "checkpoint", "ckpt"});
constexpr auto kRunWords =
    std::to_array<std::string_view>({"run", "exp", "fold", "seed", "trial", "split", "rank", "job",
                                     "worker", "lr", "bs", "wd", "v", "version"});

struct NumberInName {
  enum class Meaning : uint8_t {
    kStep,      ///< step-100
    kProgress,  ///< epoch-2; but batch-32 may be a size
    kRun,       ///< fold-0, lr1e-4
    kName,      ///< gpt2, 7b
    kBare,      ///< with no word before it
    kUnknown,   ///< model-100
  };

  size_t begin;
  size_t end;
  Meaning meaning;
};
using Meaning = NumberInName::Meaning;

bool is_letter(char character) { return std::isalpha(character & 0xff) != 0; }

Meaning meaning_of(std::string_view before, std::string_view after) {
  const bool is_apart = before.empty() || !is_letter(before.back());
  before.remove_suffix(is_apart && !before.empty() ? 1 : 0);
  std::string word;
  for (; !before.empty() && is_letter(before.back()); before.remove_suffix(1)) {
    word.insert(word.begin(), static_cast<char>(std::tolower(before.back())));
  }
  const auto is_word = [&](std::string_view each) {
    return word == each || word == c10::str(each, "s");
  };
  if (std::ranges::any_of(kRunWords, is_word)) {
    return Meaning::kRun;
  }
  if (std::ranges::any_of(kStepWords, is_word)) {
    return Meaning::kStep;
  }
  if (std::ranges::any_of(kProgressWords, is_word)) {
    return Meaning::kProgress;
  }
  if ((word.size() >= 3 && !is_apart) || (!after.empty() && is_letter(after[0]))) {
    return Meaning::kName;
  }
  return word.empty() ? Meaning::kBare : Meaning::kUnknown;
}

/// With their fractions and exponents.
std::vector<NumberInName> numbers_in(std::string_view name) {
  const auto end_of_digits = [&](size_t at) {
    return std::min(name.find_first_not_of(kDigits, at), name.size());
  };
  std::vector<NumberInName> numbers;
  for (size_t begin = name.find_first_of(kDigits); begin < name.size();) {
    size_t end = end_of_digits(begin);
    for (const std::string_view joint : {".", "e-"}) {
      const size_t next = end + joint.size();
      if (name.substr(end).starts_with(joint) && end_of_digits(next) > next) {
        end = end_of_digits(next);
      }
    }
    numbers.push_back({begin, end, meaning_of(name.substr(0, begin), name.substr(end))});
    begin = name.find_first_of(kDigits, end);
  }
  return numbers;
}

std::optional<NumberInName> counting_number(std::vector<NumberInName> numbers) {
  const bool names_a_run = std::erase_if(numbers, [](const NumberInName& each) {
                             return each.meaning == Meaning::kRun;
                           }) > 0;
  if (numbers.empty()) {
    return std::nullopt;
  }
  const NumberInName last = numbers.back();
  numbers.pop_back();
  const auto others = [&](Meaning meaning) {
    return std::ranges::count(numbers, meaning, &NumberInName::meaning);
  };
  const bool is_only_one = others(Meaning::kName) == std::ssize(numbers);
  const bool is_clear = (last.meaning == Meaning::kStep && others(Meaning::kStep) == 0) ||
                        (last.meaning == Meaning::kProgress &&
                         others(Meaning::kStep) + others(Meaning::kProgress) == 0) ||
                        (last.meaning == Meaning::kBare && is_only_one) ||
                        (last.meaning == Meaning::kUnknown && is_only_one && !names_a_run);
  return is_clear ? std::optional(last) : std::nullopt;
}

}  // namespace

std::optional<SeriesName> SeriesName::of(const std::string& name) {
  const std::optional<NumberInName> count = counting_number(numbers_in(name));
  if (!count || name.find_first_not_of(kDigits, count->begin) < count->end) {
    return std::nullopt;
  }
  return SeriesName{name.substr(0, count->begin), name.substr(count->end)};
}

std::optional<long double> SeriesName::number_of(const std::string& name) const {
  if (name.size() <= before.size() + after.size() || !name.starts_with(before) ||
      !name.ends_with(after)) {
    return std::nullopt;
  }
  const std::string digits = name.substr(before.size(), name.size() - before.size() - after.size());
  return digits.find_first_not_of(kDigits) == std::string::npos ? std::optional(std::stold(digits))
                                                                : std::nullopt;
}

void check_keep(const Path& path, int64_t keep) {
  require("save", keep >= 1, "keep must be at least 1", static_cast<double>(keep));
  if (!SeriesName::of(path.filename())) {
    throw std::invalid_argument(
        error_text("save", "keep removes this run's older checkpoints, and the name ",
                   in_quotes(path.filename().native()),
                   " does not show which those are. End it in 'step-' and ",
                   "the step, and use that word once: 'llama-7b-fold-0-step-100'."));
  }
}

}  // namespace shardine::detail
