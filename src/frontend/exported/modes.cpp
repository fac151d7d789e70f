#include "frontend/exported/modes.h"

#include "engine/buffers.h"

namespace shardine::detail {
namespace {

const Operand* operand_named(const GraphNode& node, const char* name) {
  const auto index =
      node.operation->schema().argumentIndexWithName(name);  // NOLINT(*-optional-access)
  return index ? &node.operands[*index] : nullptr;
}

bool is_none(const Operand* operand) {
  return operand != nullptr && operand->kind == Operand::Kind::kConstant &&
         operand->constant.isNone();
}

bool is_positive(const Operand* operand) {
  return operand != nullptr && operand->constant.isDouble() && operand->constant.toDouble() > 0;
}

/// Returns whether the operator has a training flag, or a rate of dropout that stands for one.
bool note_flags(GraphNode& node) {
  bool has_flag = false;
  for (const char* name : {"train", "training", "use_input_stats", "dropout_p"}) {
    const Operand* flag = operand_named(node, name);
    has_flag = has_flag || flag != nullptr;
    // A norm without running statistics uses those of the batch in both modes.
    if (flag != nullptr && !is_none(operand_named(node, "running_mean")) &&
        (is_positive(flag) || is_none(flag) ||
         (flag->constant.isBool() && flag->constant.toBool()))) {
      node.evaluation.operands.emplace_back(
          flag - node.operands.data(), is_positive(flag) ? c10::IValue(0.0) : c10::IValue(false));
    }
  }
  return has_flag;
}

/// A view of a weight, and the result of a write to one, stand for that weight.
void follow_views(Graph& graph, const GraphNode& node) {
  const c10::FunctionSchema& schema = node.operation->schema();  // NOLINT(*-optional-access)
  if (node.results.empty() || node.operands.empty() ||
      node.operands[0].kind != Operand::Kind::kValue ||
      schema.arguments()[0].alias_info() == nullptr ||
      schema.returns()[0].alias_info() == nullptr) {
    return;
  }
  const ValueFacts base = graph.values[node.operands[0].slot];
  for (const Slot slot : node.results[0]) {
    // The schemas of a cast and of `contiguous` say only that they may return their argument.
    const bool is_copy = graph.values[slot].dtype != base.dtype ||
                         (schema.name() == "aten::contiguous" && !base.weight);
    graph.values[slot].viewed_weight = is_copy ? std::nullopt : base.viewed_weight;
  }
}

}  // namespace

void note_modes(Graph& graph) {
  bool has_idle_dropout = false;
  bool has_switch = false;
  for (GraphNode& node : graph.nodes) {
    if (!node.operation) {
      continue;
    }
    const bool has_flag = note_flags(node);
    const bool is_random = node.operation->hasTag(at::Tag::nondeterministic_seeded);
    if (is_random && !has_flag) {
      node.evaluation.obstacle = "draws random numbers";
    }
    follow_views(graph, node);
    if (const auto index = node.written ? graph.values[*node.written].viewed_weight : std::nullopt;
        index && graph.weights[*index].kind != Weight::Kind::kParameter &&
        !node.operation->hasTag(at::Tag::inplace_view)) {
      // What a forward writes belongs to the model's state, also if Python does not save it.
      graph.weights[*index].kind = Weight::Kind::kBuffer;
      node.evaluation.is_skipped = is_running_statistic(graph.weights[*index].name);
      node.evaluation.obstacle = node.evaluation.is_skipped ? nullptr : "writes to a buffer";
    }
    const bool is_on = !node.evaluation.operands.empty();
    has_switch = has_switch || is_on;
    has_idle_dropout =
        has_idle_dropout ||
        (has_flag && !is_on &&
         (is_positive(operand_named(node, "p")) || is_positive(operand_named(node, "dropout"))));
  }
  graph.is_in_eval_mode = has_idle_dropout && !has_switch;
}

}  // namespace shardine::detail
