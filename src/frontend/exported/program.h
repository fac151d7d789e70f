#pragma once

#include "frontend/exported/interpreter.h"
#include "frontend/exported/module_tree.h"

#include <mutex>

namespace shardine::detail {

/// A graph on a tree of modules. The nodes that ran inside a block run as a call of its unit.
class ExportedProgram : public std::enable_shared_from_this<ExportedProgram> {
 public:
  ExportedProgram(Graph graph, const ModuleTree& tree);

  [[nodiscard]] const Graph& graph() const { return graph_; }
  /// Which nodes eval mode changes now. `is_training` is the mode of the model itself.
  [[nodiscard]] std::vector<bool> evaluating_nodes(bool is_training) const;
  [[nodiscard]] std::vector<at::Tensor> run(const std::vector<at::Tensor>& inputs,
                                            std::vector<bool> is_evaluating) const;

 private:
  /// Consecutive nodes of one unit.
  struct Stage {
    size_t begin;
    size_t end;
    std::shared_ptr<UnitModule> unit;  ///< null for the root
    std::vector<Stage> inner = {};
    std::vector<Slot> inputs = {};
    std::vector<Slot> outputs = {};
  };

  [[nodiscard]] Stage stage_of(
      size_t begin, size_t end, size_t depth,
      const std::vector<std::vector<std::shared_ptr<UnitModule>>>& units) const;
  void run_stage(const Stage& stage, const ForwardSetting& setting, Values& values) const;
  void call_stage(const Stage& stage, const ForwardSetting& setting, Values& values) const;
  void recompute_stage(const Stage& stage, const ForwardSetting& setting, Values& values) const;
  [[nodiscard]] ForwardSetting begin_forward(const std::vector<at::Tensor>& inputs,
                                             Values& values) const;

  Graph graph_;
  Stage root_;
  /// The nodes that eval mode changes, each with its module, or null for the model itself.
  std::vector<std::pair<size_t, std::shared_ptr<torch::nn::Module>>> switched_;
  /// By weight: a constant, on the device of the latest forward.
  mutable std::vector<at::Tensor> constants_;
  mutable std::mutex constants_mutex_;
};

}  // namespace shardine::detail
