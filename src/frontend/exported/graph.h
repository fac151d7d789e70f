#pragma once

// An exported graph, ready to run: one list of nodes, whose values are numbered.

#include "frontend/exported/input_check.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace shardine::detail {

/// The index of a value.
using Slot = size_t;

struct ValueFacts {
  enum class Source : uint8_t {
    kParameter,
    kBuffer,
    kData,   ///< a floating-point input, or what depends on one or on a parameter
    kTable,  ///< what constants, buffers and integers alone determine, such as a mask
  };

  Source source = Source::kTable;
  std::optional<c10::ScalarType> dtype = {};  ///< at the export; a number has none
  std::optional<size_t> weight = {};          ///< in `Graph::weights`
  std::optional<size_t> viewed_weight = {};   ///< the one that a write to it would change

  [[nodiscard]] bool depends_on_data() const {
    return source == Source::kParameter || source == Source::kData;
  }
};

/// An argument of a node.
struct Operand {
  enum class Kind : uint8_t {
    kConstant,
    kValue,
    kList,
    kDevice,  ///< that on which the model computes
    kLimit,   ///< the largest number of fp32 times the sign in `constant`, as from `torch.finfo`
  };

  Kind kind = Kind::kConstant;
  c10::IValue constant = {};
  Slot slot = 0;
  std::vector<Operand> items = {};
  /// What the operator takes; of a list, its element. It is null for Python's arithmetic.
  c10::TypePtr type = {};

  void for_each_slot(c10::function_ref<void(Slot)> visit) const {
    if (kind == Kind::kValue) {
      visit(slot);
    }
    for (const Operand& item : items) {
      item.for_each_slot(visit);
    }
  }
};

/// The `no_grad` and `autocast` blocks around a node. The innermost of each counts.
struct Region {
  struct Cast {
    std::optional<c10::DeviceType> device;  ///< unset, that on which the model computes
    std::optional<c10::ScalarType> dtype;
    bool is_enabled;
  };

  std::optional<bool> has_grad = {};
  std::optional<Cast> autocast = {};
};

/// How a node differs in eval mode.
struct Evaluation {
  std::vector<std::pair<size_t, c10::IValue>> operands = {};
  bool is_skipped = false;         ///< it counts a norm's batches, and gives its first operand
  const char* obstacle = nullptr;  ///< what it does that Python's eval mode might not

  [[nodiscard]] bool differs() const {
    return !operands.empty() || is_skipped || obstacle != nullptr;
  }
};

struct GraphNode {
  std::string target;
  /// One of these two.
  std::optional<c10::OperatorHandle> operation = {};
  const NumberFunction* arithmetic = nullptr;
  std::vector<Operand> operands = {};
  /// For each of the operator's results: no slot, a slot, or one for each member of a list.
  std::vector<std::vector<Slot>> results = {};
  std::vector<Slot> last_uses = {};
  std::optional<Slot> written = {};
  bool depends_on_data = false;
  Region region = {};
  Evaluation evaluation = {};
  /// The paths of the modules that were running, from the outside in.
  std::vector<std::string> modules = {};
};

struct Weight {
  enum class Kind : uint8_t { kParameter, kBuffer, kConstant };

  std::string name;
  Kind kind;
  at::Tensor tensor;
  Slot slot;
};

struct Graph {
  std::vector<ValueFacts> values;
  std::vector<Weight> weights;
  std::vector<Slot> inputs;
  std::vector<GraphNode> nodes;
  std::vector<Operand> outputs;
  InputCheck check_inputs;
  /// Python's class of each module that has run, by path. The model's path is empty.
  std::map<std::string, std::string> module_types;
  /// It has dropout, and all of it is off.
  bool is_in_eval_mode = false;
};

}  // namespace shardine::detail
