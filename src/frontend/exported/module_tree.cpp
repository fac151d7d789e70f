#include "frontend/exported/module_tree.h"

#include "base/text.h"
#include "frontend/choose_units.h"

#include <unordered_map>

namespace shardine::detail {
namespace {

std::string parent_path(const std::string& path) {
  const size_t dot = path.rfind('.');
  return dot == std::string::npos ? "" : path.substr(0, dot);
}

std::string last_name(const std::string& path) { return path.substr(path.rfind('.') + 1); }

class TreeBuilder {
 public:
  explicit TreeBuilder(const Graph& graph) : graph_(graph) {
    add("");
    for (const Weight& weight : graph.weights) {
      if (weight.kind != Weight::Kind::kConstant) {
        const size_t owner = add(parent_path(weight.name));
        weights_[owner].push_back(&weight);
        if (weight.kind == Weight::Kind::kParameter) {
          facts_[owner].own_bytes += static_cast<int64_t>(weight.tensor.nbytes());
          names_[weight.tensor.unsafeGetTensorImpl()].push_back(weight.name);
        }
      }
    }
    for (const auto& [path, type] : graph.module_types) {
      add(path);
    }
    for (const GraphNode& node : graph.nodes) {
      for (const Operand& operand : node.operands) {
        operand.for_each_slot([&](Slot slot) { note_use(node, graph.values[slot]); });
      }
    }
    for (const size_t index : choose_units(facts_)) {
      facts_[index].is_unit = true;
    }
  }

  void fill(size_t index, torch::nn::Module& module, ModuleTree& tree) const {
    for (const Weight* weight : weights_[index]) {
      weight->kind == Weight::Kind::kParameter
          ? module.register_parameter(last_name(weight->name), weight->tensor,
                                      weight->tensor.requires_grad())
          : module.register_buffer(last_name(weight->name), weight->tensor);
    }
    for (const size_t child : facts_[index].children) {
      const std::string& path = paths_[child];
      auto made = tree.modules[path] =
          std::make_shared<torch::nn::Module>(last_name(facts_[child].type));
      fill(child, *made, tree);
      if (facts_[child].is_unit) {
        made = tree.units[path] = std::make_shared<UnitModule>(made);
      }
      module.register_module(last_name(path), made);
    }
  }

 private:
  size_t add(const std::string& path) {
    if (const auto known = indices_.find(path); known != indices_.end()) {
      return known->second;
    }
    if (!path.empty()) {
      const size_t parent = add(parent_path(path));
      facts_[parent].children.push_back(facts_.size());
    }
    // A ModuleList never runs, so the graph does not know its class.
    const auto type = graph_.module_types.find(path);
    const bool has_run = type != graph_.module_types.end();
    facts_.push_back({.type = has_run ? type->second : "Module",
                      .has_forward = has_run,
                      .is_container = !has_run || type->second.ends_with(".Sequential")});
    paths_.push_back(path);
    weights_.emplace_back();
    return indices_[path] = facts_.size() - 1;
  }

  /// A module whose weight is used while it is not running cannot be a unit. The graph calls a tied
  /// weight by any of its names, and the one that is meant is the nearest to the node.
  void note_use(const GraphNode& node, const ValueFacts& value) {
    if (value.source != ValueFacts::Source::kParameter || !value.weight) {
      return;
    }
    const std::string here = node.modules.empty() ? "" : node.modules.back() + ".";
    const auto nearness = [&](const std::string& name) {
      return std::ranges::mismatch(name, here).in1 - name.begin();
    };
    const at::Tensor& tensor = graph_.weights[*value.weight].tensor;
    const std::string name =
        std::ranges::max(names_.at(tensor.unsafeGetTensorImpl()), {}, nearness);
    for (std::string path = parent_path(name); !path.empty(); path = parent_path(path)) {
      facts_[indices_.at(path)].is_read_by_others |= std::ranges::count(node.modules, path) == 0;
    }
  }

  const Graph& graph_;
  std::unordered_map<std::string, size_t> indices_;
  std::vector<std::string> paths_;
  std::vector<ModuleFacts> facts_;
  std::vector<std::vector<const Weight*>> weights_;
  std::unordered_map<const c10::TensorImpl*, std::vector<std::string>> names_;
};

}  // namespace

ModuleTree build_modules(const Graph& graph, torch::nn::Module& root) {
  ModuleTree tree;
  try {
    TreeBuilder(graph).fill(0, root, tree);
  } catch (const c10::Error& error) {
    throw Fault("its names make no module (", summary_of(error), ")");
  }
  return tree;
}

}  // namespace shardine::detail
