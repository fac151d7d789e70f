#pragma once

#include "frontend/exported/graph.h"

#include <unordered_map>

namespace shardine::detail {

/// The names of a graph's values. A region is a graph of its own in the file.
struct Scope {
  const Json& graph;
  std::unordered_map<std::string, Slot> slots = {};

  [[nodiscard]] Slot slot_of(const std::string& name) const;
};

/// Throws a `Fault` for a path that is nested past the limit.
void check_module_path(const std::string& path);

/// Adds the nodes of a file's graph to a `Graph`, with those of its regions in line.
class NodeReader {
 public:
  NodeReader(Graph& graph, c10::DeviceType exported_on)
      : graph_(graph), exported_on_(exported_on) {}

  Slot define(Scope& scope, const std::string& name, ValueFacts::Source source);
  void add_nodes(Scope& scope, const Region& region);
  void add_copy(Slot to, Slot from);
  /// An argument for a parameter of this type, which may be null.
  [[nodiscard]] Operand operand(const Scope& scope, const Json& argument,
                                const c10::TypePtr& type) const;

 private:
  [[nodiscard]] Operand operand(const Scope& scope, const std::string& kind, const Json& value,
                                const c10::TypePtr& type) const;
  void add_node(Scope& scope, const Json& json, const Region& region);
  void add_region(Scope& scope, const Json& json, Region region);
  void read_operands(const Scope& scope, const Json& json, GraphNode& node) const;
  void read_results(Scope& scope, const Json& json, GraphNode& node);
  void read_modules(const Json& json, GraphNode& node);

  Graph& graph_;
  c10::DeviceType exported_on_;
};

/// A value as a parameter of this type takes it: a number may stand for a tensor or a float.
c10::IValue as_argument(c10::IValue value, const c10::TypePtr& type);

}  // namespace shardine::detail
