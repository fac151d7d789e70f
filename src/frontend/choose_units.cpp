#include "frontend/choose_units.h"

#include <algorithm>
#include <map>

namespace shardine::detail {
namespace {

// A smaller unit costs more in messages than it saves in memory.
constexpr int64_t kSmallestUnit = 1 << 20;
constexpr int64_t kUnitsToAimFor = 16;

class UnitChooser {
 public:
  explicit UnitChooser(const std::vector<ModuleFacts>& modules)
      : modules_(modules), bytes_(modules.size()), holds_named_block_(modules.size()) {
    measure(0);
  }

  std::vector<size_t> choose() {
    if (!take_blocks(0)) {
      take_by_size(0, std::max(kSmallestUnit, bytes_[0] / kUnitsToAimFor));
    }
    return chosen_;
  }

 private:
  void measure(size_t index) {
    bytes_[index] = modules_[index].own_bytes;
    for (const size_t child : modules_[index].children) {
      measure(child);
      bytes_[index] += bytes_[child];
      holds_named_block_[index] = holds_named_block_[index] || holds_named_block_[child] ||
                                  modules_[child].is_named_as_block;
    }
  }

  [[nodiscard]] bool can_be_unit(size_t index) const {
    const ModuleFacts& module = modules_[index];
    return index != 0 && bytes_[index] > 0 && module.has_forward && !module.is_read_by_others &&
           !module.is_unit;
  }

  /// Returns whether there are blocks below this module.
  bool take_blocks(size_t parent) {
    std::map<std::string, int> siblings;
    for (const size_t child : modules_[parent].children) {
      ++siblings[modules_[child].type];
    }
    bool found = false;
    for (const size_t child : modules_[parent].children) {
      const ModuleFacts& module = modules_[child];
      const bool is_repeated =
          siblings[module.type] > 1 && !module.children.empty() && !holds_named_block_[child];
      const bool is_block = can_be_unit(child) && (module.is_named_as_block || is_repeated);
      // Two towers of one type, or the stages of a ResNet, are better split at their own blocks.
      const bool may_hold_blocks =
          !is_block ||
          (!module.is_named_as_block && (module.is_container || !modules_[parent].is_container));
      if (module.is_unit || (may_hold_blocks && take_blocks(child))) {
        found = true;
      } else if (is_block) {
        chosen_.push_back(child);
        found = true;
      }
    }
    return found;
  }

  /// Returns the bytes that no unit has taken.
  int64_t take_by_size(size_t index, int64_t enough) {
    int64_t left = modules_[index].own_bytes;
    for (const size_t child : modules_[index].children) {
      left += take_by_size(child, enough);
    }
    if (left < enough || !can_be_unit(index)) {
      return left;
    }
    chosen_.push_back(index);
    return 0;
  }

  const std::vector<ModuleFacts>& modules_;
  std::vector<int64_t> bytes_;
  std::vector<bool> holds_named_block_;
  std::vector<size_t> chosen_;
};

}  // namespace

std::vector<size_t> choose_units(const std::vector<ModuleFacts>& modules) {
  return UnitChooser(modules).choose();
}

}  // namespace shardine::detail
