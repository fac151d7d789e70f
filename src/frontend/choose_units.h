#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardine::detail {

/// What the choice of units needs to know of a module.
struct ModuleFacts {
  std::string type;
  int64_t own_bytes = 0;  ///< of its parameters, without those of its children
  bool has_forward = true;
  bool is_container = false;       ///< it only lists or chains its children
  bool is_named_as_block = false;  ///< by the model, as Hugging Face's `_no_split_modules` does
  bool is_read_by_others = false;  ///< its weights are often used without calling it
  bool is_unit = false;            ///< already
  std::vector<size_t> children = {};
};

/// Picks units among `modules`, the first of which is the root; children come before their parents.
///
/// It takes the blocks that the model names, and the outermost modules that have children and a
/// sibling of their type. If there are none, it splits by size.
std::vector<size_t> choose_units(const std::vector<ModuleFacts>& modules);

}  // namespace shardine::detail
