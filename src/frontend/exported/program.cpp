#include "frontend/exported/program.h"

#include "device/memory.h"

#include <ATen/autocast_mode.h>

#include <set>

namespace shardine::detail {

ExportedProgram::ExportedProgram(Graph graph, const ModuleTree& tree)
    : graph_(std::move(graph)), root_{}, constants_(graph_.weights.size()) {
  std::vector<std::vector<std::shared_ptr<UnitModule>>> units(graph_.nodes.size());
  for (size_t index = 0; index < graph_.nodes.size(); ++index) {
    const GraphNode& node = graph_.nodes[index];
    std::shared_ptr<torch::nn::Module> innermost;
    for (const std::string& path : node.modules) {
      const auto module = tree.modules.find(path);
      innermost = module != tree.modules.end() ? module->second : innermost;
      if (const auto unit = tree.units.find(path); unit != tree.units.end()) {
        units[index].push_back(unit->second);
      }
    }
    if (node.evaluation.differs()) {
      switched_.emplace_back(index, innermost);
    }
  }
  root_ = stage_of(0, graph_.nodes.size(), 0, units);
}

ExportedProgram::Stage ExportedProgram::stage_of(
    size_t begin, size_t end, size_t depth,
    const std::vector<std::vector<std::shared_ptr<UnitModule>>>& units) const {
  Stage stage{.begin = begin, .end = end, .unit = depth > 0 ? units[begin][depth - 1] : nullptr};
  const auto unit_at = [&](size_t index) {
    return units[index].size() > depth ? units[index][depth] : nullptr;
  };
  for (size_t first = begin, last = begin; first < end; first = last) {
    while (last < end && unit_at(last) == unit_at(first)) {
      ++last;
    }
    if (unit_at(first)) {
      stage.inner.push_back(stage_of(first, last, depth + 1, units));
    }
  }
  std::set<Slot> known;
  std::set<Slot> living;
  for (const GraphNode& node : std::span(graph_.nodes).subspan(begin, end - begin)) {
    for (const Operand& operand : node.operands) {
      operand.for_each_slot([&](Slot slot) {
        if (known.insert(slot).second) {
          stage.inputs.push_back(slot);
        }
      });
    }
    for (const std::vector<Slot>& result : node.results) {
      known.insert(result.begin(), result.end());
      living.insert(result.begin(), result.end());
    }
    for (const Slot slot : node.last_uses) {
      living.erase(slot);
    }
  }
  stage.outputs.assign(living.begin(), living.end());
  return stage;
}

std::vector<bool> ExportedProgram::evaluating_nodes(bool is_training) const {
  std::vector<bool> is_evaluating;
  for (const auto& [index, module] : switched_) {
    if (!(module ? module->is_training() : is_training)) {
      is_evaluating.resize(graph_.nodes.size());
      is_evaluating[index] = true;
    }
  }
  return is_evaluating;
}

void ExportedProgram::run_stage(const Stage& stage, const ForwardSetting& setting,
                                Values& values) const {
  size_t next = stage.begin;
  for (const Stage& inner : stage.inner) {
    run_nodes(graph_, next, inner.begin, setting, values);
    Recomputation::is_wanted_by(*inner.unit) ? recompute_stage(inner, setting, values)
                                             : call_stage(inner, setting, values);
    next = inner.end;
  }
  run_nodes(graph_, next, stage.end, setting, values);
}

void ExportedProgram::call_stage(const Stage& stage, const ForwardSetting& setting,
                                 Values& values) const {
  std::vector<Slot> slots;
  const std::vector<at::Tensor> outputs = call_unit(stage.unit->unit, [&] {
    run_stage(stage, setting, values);
    std::vector<at::Tensor> tensors;
    for (const Slot slot : stage.outputs) {
      if (values[slot].isTensor()) {
        slots.push_back(slot);
        tensors.push_back(values[slot].toTensor());
      }
    }
    return tensors;
  });
  for (size_t i = 0; i < slots.size(); ++i) {
    values[slots[i]] = outputs[i];
  }
}

void ExportedProgram::recompute_stage(const Stage& stage, const ForwardSetting& setting,
                                      Values& values) const {
  Values kept;
  std::vector<at::Tensor*> inputs;
  for (const Slot slot : stage.inputs) {
    kept.push_back(values[slot]);
    if (values[slot].isTensor() && !graph_.values[slot].weight &&
        values[slot].toTensor().defined()) {
      inputs.push_back(&values[slot].toTensor());
    }
  }
  const Recomputation recomputation(*stage.unit, inputs,
                                    [self = shared_from_this(), &stage, setting, kept] {
                                      Values again(self->graph_.values.size());
                                      for (size_t i = 0; i < kept.size(); ++i) {
                                        again[stage.inputs[i]] = kept[i];
                                      }
                                      self->call_stage(stage, setting, again);
                                    });
  call_stage(stage, setting, values);
}

ForwardSetting ExportedProgram::begin_forward(const std::vector<at::Tensor>& inputs,
                                              Values& values) const {
  ForwardSetting setting;
  const auto parameter = std::ranges::find(graph_.weights, Weight::Kind::kParameter, &Weight::kind);
  if (parameter != graph_.weights.end() || !inputs.empty()) {
    setting.device =
        parameter != graph_.weights.end() ? parameter->tensor.device() : inputs[0].device();
  }
  if (at::autocast::is_autocast_enabled(setting.device.type())) {
    setting.dtype = at::autocast::get_autocast_dtype(setting.device.type());
  }
  for (const Weight& weight : graph_.weights) {
    if (const at::ScalarType dtype = weight.tensor.scalar_type();
        (dtype == at::kHalf || dtype == at::kBFloat16) &&
        dtype != graph_.values[weight.slot].dtype) {
      setting.dtype = dtype;
    }
  }
  const auto give = [&](Slot slot, const at::Tensor& tensor) {
    values[slot] = tensor;
    setting.has_other_dtypes |= tensor.scalar_type() != graph_.values[slot].dtype;
  };
  const std::scoped_lock lock(constants_mutex_);
  for (size_t index = 0; const Weight& weight : graph_.weights) {
    at::Tensor& constant = constants_[index++];
    if (weight.kind == Weight::Kind::kConstant &&
        (!constant.defined() || constant.device() != setting.device)) {
      const PlainTensorScope plain;
      constant = weight.tensor.to(setting.device);
    }
    const bool is_limit =
        constant.defined() && setting.dtype != at::kFloat && constant.dim() == 0 &&
        constant.scalar_type() == at::kFloat &&
        std::abs(weight.tensor.item<float>()) == std::numeric_limits<float>::max();
    const at::Tensor& tensor = constant.defined() ? constant : weight.tensor;
    give(weight.slot, is_limit ? within_range(tensor, setting.dtype) : tensor);
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    give(graph_.inputs[index], inputs[index]);
  }
  return setting;
}

std::vector<at::Tensor> ExportedProgram::run(const std::vector<at::Tensor>& inputs,
                                             std::vector<bool> is_evaluating) const {
  graph_.check_inputs(inputs);
  Values values(graph_.values.size());
  ForwardSetting setting = begin_forward(inputs, values);
  setting.is_evaluating = std::move(is_evaluating);
  run_stage(root_, setting, values);
  std::vector<at::Tensor> outputs;
  for (const Operand& operand : graph_.outputs) {
    const c10::IValue value = evaluate(operand, setting, values);
    const at::Tensor tensor = value.isNone() ? at::Tensor() : value.toTensor();
    const bool is_graphs_own = tensor.defined() && operand.kind == Operand::Kind::kConstant;
    outputs.push_back(is_graphs_own ? tensor.clone() : tensor);
  }
  return outputs;
}

}  // namespace shardine::detail
