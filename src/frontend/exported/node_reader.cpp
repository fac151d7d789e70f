#include "frontend/exported/node_reader.h"

#include "compat/operators.h"
#include "device/memory.h"
#include "engine/buffers.h"
#include "frontend/exported/graph_reader.h"
#include "frontend/exported/schema.h"

namespace shardine::detail {
namespace {

constexpr std::string_view kOperators = "torch.ops.";
constexpr std::string_view kGradRegion = "torch.ops.higher_order.wrap_with_set_grad_enabled";
constexpr std::string_view kAutocastRegion = "torch.ops.higher_order.wrap_with_autocast";
/// It asserts the dtype and the device of the export, which a policy may change.
constexpr std::string_view kAssertMetadata = "torch.ops.aten._assert_tensor_metadata.default";

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto* optional = type ? type->castRaw<c10::OptionalType>() : nullptr;
  return optional != nullptr ? optional->getElementType() : type;
}

/// For "torch.ops.aten.add.Tensor".
c10::OperatorHandle operator_named(const std::string& target) {
  const std::string path = target.starts_with(kOperators) ? target.substr(kOperators.size()) : "";
  const size_t first = path.find('.');
  const size_t last = path.rfind('.');
  const std::string overload = path.substr(last + 1);
  const auto found = c10::Dispatcher::singleton().findSchema(
      {c10::str(path.substr(0, first), "::", path.substr(first + 1, last - first - 1)),
       overload == "default" ? "" : overload});
  if (!found) {
    throw Fault("it needs the operator ", in_quotes(target), ", which this program does not have. ",
                path.starts_with("higher_order.")
                    ? "Export the model without that control flow"
                    : "Link the library that registers it. If only Python does, export the model "
                      "with plain operators");
  }
  if (found->schema().argumentIndexWithName("filename")) {
    throw Fault("it needs the operator ", in_quotes(target), ", and a graph may not open files");
  }
  return *found;
}

/// The kind of each member of a list, or nothing if this kind is no list.
std::string member_kind(const std::string& kind) {
  if (kind == "as_nested_tensors") {
    return "as_tensors";
  }
  if (kind.ends_with("_lists")) {
    return kind.substr(0, kind.rfind('_')) + "s";
  }
  return kind.ends_with('s') ? kind.substr(0, kind.size() - 1) : "";
}

bool is_enumeration(const c10::TypePtr& type) {
  const c10::TypeKind kind = without_optional(type)->kind();
  return kind == c10::TypeKind::ScalarTypeType || kind == c10::TypeKind::LayoutType ||
         kind == c10::TypeKind::MemoryFormatType;
}

/// A list of constants is made once.
Operand folded(Operand list) {
  const auto is_constant = [](const Operand& item) {
    return item.kind == Operand::Kind::kConstant;
  };
  if (!std::ranges::all_of(list.items, is_constant)) {
    return list;
  }
  auto constants = list_of(list.type);
  for (const Operand& item : list.items) {
    constants.push_back(item.constant);
  }
  return {.constant = constants};
}

Slot value_of(const Operand& operand) {
  return operand.kind == Operand::Kind::kValue
             ? operand.slot
             : throw Fault(
                   "a no_grad or autocast block takes or returns what is not a tensor or a size");
}

}  // namespace

c10::IValue as_argument(c10::IValue value, const c10::TypePtr& type) {
  if (!type || !value.isScalar()) {
    return value;
  }
  const c10::TypeKind kind = without_optional(type)->kind();
  if (kind == c10::TypeKind::TensorType) {
    const PlainTensorScope plain;
    return wrapped_number(value.toScalar());
  }
  if (kind == c10::TypeKind::FloatType) {
    return value.toScalar().toDouble();
  }
  if (kind == c10::TypeKind::BoolType) {
    return value.toScalar().toBool();
  }
  return kind == c10::TypeKind::IntType && value.isBool() ? value.toScalar().toLong() : value;
}

Slot Scope::slot_of(const std::string& name) const {
  const auto found = slots.find(name);
  return found != slots.end()
             ? found->second
             : throw Fault("its graph uses ", in_quotes(name), " before it is made");
}

void check_module_path(const std::string& path) {
  if (std::ranges::count(path, '.') >= kMostModuleDepth) {
    throw Fault(in_quotes(path), " is nested deeper than the limit of ", kMostModuleDepth);
  }
}

Slot NodeReader::define(Scope& scope, const std::string& name, ValueFacts::Source source) {
  ValueFacts& facts = graph_.values.emplace_back(ValueFacts{.source = source});
  if (const Json& metas = scope.graph.at("tensor_values"); metas.contains(name)) {
    facts.dtype = dtype_in(metas[name].at("dtype"));
  }
  return scope.slots[name] = graph_.values.size() - 1;
}

Operand NodeReader::operand(const Scope& scope, const Json& argument,
                            const c10::TypePtr& type) const {
  const Choice choice(argument);
  return operand(scope, choice.kind, choice.value, type);
}

Operand NodeReader::operand(const Scope& scope, const std::string& kind, const Json& value,
                            const c10::TypePtr& type) const {
  if (kind == "as_tensor" || kind == "as_name") {
    const std::string name = kind == "as_name" ? value : value.at("name");
    return {.kind = Operand::Kind::kValue, .slot = scope.slot_of(name), .type = type};
  }
  if (const std::string member = member_kind(kind); !member.empty()) {
    const auto list = type ? without_optional(type)->cast<c10::ListType>() : nullptr;
    if (!list || !value.is_array()) {
      throw Fault("it has an argument of the kind ", in_quotes(kind), " where no list is taken");
    }
    Operand result{.kind = Operand::Kind::kList, .type = list->getElementType()};
    for (const Json& each : value) {
      result.items.push_back(operand(scope, member, each, result.type));
    }
    return folded(std::move(result));
  }
  if (kind.starts_with("as_sym_") || kind == "as_optional_tensor") {
    return operand(scope, value, type);
  }
  c10::IValue constant = constant_in(kind, value);
  if (constant.isDevice() && constant.toDevice().type() == exported_on_) {
    return {.kind = Operand::Kind::kDevice};
  }
  if (constant.isDouble() && std::abs(constant.toDouble()) == std::numeric_limits<float>::max()) {
    return {.kind = Operand::Kind::kLimit,
            .constant = std::copysign(1.0, constant.toDouble()),
            .type = type};
  }
  return {.constant = as_argument(std::move(constant), type)};
}

void NodeReader::read_operands(const Scope& scope, const Json& json, GraphNode& node) const {
  const Json& inputs = array_at(json, "inputs");
  if (!node.operation) {
    for (const Json& input : inputs) {
      node.operands.push_back(operand(scope, input.at("arg"), nullptr));
    }
    if (node.operands.size() != node.arithmetic->arity) {
      throw Fault(in_quotes(node.target), " has ", node.operands.size(), " arguments");
    }
    return;
  }
  size_t used = 0;
  for (const c10::Argument& parameter : node.operation->schema().arguments()) {
    const auto given = std::ranges::find_if(
        inputs, [&](const Json& input) { return input.at("name") == parameter.name(); });
    if (given == inputs.end()) {
      if (!parameter.default_value()) {
        throw Fault(in_quotes(node.target), " lacks its argument ", in_quotes(parameter.name()));
      }
      node.operands.push_back(
          {.constant = *parameter.default_value()});  // NOLINT(*-optional-access)
      continue;
    }
    ++used;
    const Choice choice(given->at("arg"));
    if (is_enumeration(parameter.real_type()) &&
        (choice.kind.ends_with("_int") || choice.kind == "as_name")) {
      throw Fault(in_quotes(node.target), " has a number as its ", in_quotes(parameter.name()));
    }
    // One number may stand for a list of fixed length, as a kernel size does.
    const bool is_repeated = parameter.N().has_value() && choice.kind.ends_with("_int");
    const Operand& added = node.operands.emplace_back(
        is_repeated ? operand(scope, choice.kind + "s",
                              Json(parameter.N().value_or(1), choice.value), parameter.type())
                    : operand(scope, choice.kind, choice.value, parameter.type()));
    if (parameter.alias_info() != nullptr && parameter.alias_info()->isWrite() &&
        added.kind == Operand::Kind::kValue) {
      node.written = added.slot;
    }
  }
  if (used != inputs.size()) {
    throw Fault("it gives the operator ", in_quotes(node.target), " an argument that this torch ",
                "does not have. Export it with the torch that this program is built with");
  }
}

void NodeReader::read_results(Scope& scope, const Json& json, GraphNode& node) {
  const auto source = node.depends_on_data ? ValueFacts::Source::kData : ValueFacts::Source::kTable;
  for (const Json& output : array_at(json, "outputs")) {
    const Choice choice(output);
    std::vector<Slot>& slots = node.results.emplace_back();
    if (choice.kind == "as_tensors") {
      for (const Json& tensor : choice.value) {
        slots.push_back(define(scope, string_at(tensor, "name"), source));
      }
    } else if (choice.kind == "as_tensor") {
      slots.push_back(define(scope, string_at(choice.value, "name"), source));
    } else if (choice.value.contains("as_name")) {
      slots.push_back(
          define(scope, string_at(choice.value, "as_name"), ValueFacts::Source::kTable));
    }
  }
}

// The stack is "key,path,class;key,path,class". A node that torch has added has none of its own.
void NodeReader::read_modules(const Json& json, GraphNode& node) {
  const std::string stack = object_at(json, "metadata").value("nn_module_stack", "");
  if (stack.empty() || stack.starts_with("_empty_nn_module_stack")) {
    node.modules = graph_.nodes.empty() ? node.modules : graph_.nodes.back().modules;
    return;
  }
  std::istringstream entries(stack);
  for (std::string entry; std::getline(entries, entry, ';');) {
    const size_t type = entry.rfind(',');
    const size_t key = entry.find(',');
    const std::string path = key < type ? entry.substr(key + 1, type - key - 1) : "";
    check_module_path(path);
    graph_.module_types.try_emplace(path, entry.substr(type + 1));
    if (!path.empty() && node.modules.size() < kMostModuleDepth) {
      node.modules.push_back(path);
    }
  }
}

void NodeReader::add_node(Scope& scope, const Json& json, const Region& region) {
  if (graph_.nodes.size() == kMostNodes) {
    throw Fault("its graph has more nodes than the limit of ", kMostNodes);
  }
  GraphNode node{.target = string_at(json, "target"), .region = region};
  node.arithmetic = node.target.starts_with(kOperators) ? nullptr : number_function(node.target);
  if (node.arithmetic == nullptr) {
    node.operation = operator_named(node.target);
  }
  read_operands(scope, json, node);
  for (const Operand& each : node.operands) {
    each.for_each_slot(
        [&](Slot slot) { node.depends_on_data |= graph_.values[slot].depends_on_data(); });
  }
  read_results(scope, json, node);
  if (node.results.size() > (node.operation ? node.operation->schema().returns().size() : 1)) {
    throw Fault("it takes more results from ", in_quotes(node.target), " than that has");
  }
  read_modules(json, node);
  graph_.nodes.push_back(std::move(node));
}

// Its arguments are those of the block, then its graph, and then the graph's inputs.
void NodeReader::add_region(Scope& scope, const Json& json, Region region) {
  const Json& inputs = array_at(json, "inputs");
  const auto setting = [&](size_t i) {
    return operand(scope, inputs.at(i).at("arg"), nullptr).constant;
  };
  size_t next = 1;
  if (string_at(json, "target") == kGradRegion) {
    region.has_grad = setting(0).toBool();
  } else {
    const c10::DeviceType device = c10::Device(setting(0).toStringRef()).type();
    const Json& dtype = inputs.at(1).at("arg");
    const Region::Cast cast{device != exported_on_ ? std::optional(device) : std::nullopt,
                            dtype.contains("as_none")
                                ? std::nullopt
                                : std::optional(dtype_in(dtype.at("as_scalar_type"))),
                            setting(2).toBool()};
    // A block for another device does not undo one for the model's own.
    region.autocast = cast.device && region.autocast ? region.autocast : cast;
    next = 4;
  }
  Scope inner{.graph = inputs.at(next++).at("arg").at("as_graph").at("graph")};
  const auto name_of = [](const Json& argument) {
    const Json& value = Choice(argument).value;
    return string_at(value, value.contains("name") ? "name" : "as_name");
  };
  for (const Json& input : array_at(inner.graph, "inputs")) {
    inner.slots[name_of(input)] = value_of(operand(scope, inputs.at(next++).at("arg"), nullptr));
  }
  add_nodes(inner, region);
  const Json& results = array_at(inner.graph, "outputs");
  for (size_t index = 0; const Json& output : array_at(json, "outputs")) {
    if (!output.contains("as_none")) {
      scope.slots[name_of(output)] = value_of(operand(inner, results.at(index), nullptr));
    }
    ++index;
  }
}

void NodeReader::add_nodes(Scope& scope, const Region& region) {
  for (const Json& json : array_at(scope.graph, "nodes")) {
    const std::string& target = string_at(json, "target");
    if (target == kGradRegion || target == kAutocastRegion) {
      add_region(scope, json, region);
    } else if (target != kAssertMetadata) {
      add_node(scope, json, region);
    }
  }
}

void NodeReader::add_copy(Slot to, Slot from) {
  const auto add = [&](const std::string& target, std::vector<Operand> operands) -> GraphNode& {
    return graph_.nodes.emplace_back(GraphNode{.target = target,
                                               .operation = operator_named(target),
                                               .operands = std::move(operands),
                                               .region = {.has_grad = false}});
  };
  const auto value = [](Slot slot) { return Operand{.kind = Operand::Kind::kValue, .slot = slot}; };
  // A norm saves its statistics, and its own write to them does not count as one. Nor does this.
  Slot target = to;
  if (is_running_statistic(graph_.weights[graph_.values[to].weight.value_or(0)].name)) {
    target = graph_.values.size();
    graph_.values.push_back(graph_.values[to]);
    graph_.values.back().weight.reset();
    add("torch.ops.aten.data.default", {value(to)}).results = {{target}};
  }
  add("torch.ops.aten.copy_.default", {value(target), value(from), {.constant = false}}).written =
      to;
}

}  // namespace shardine::detail
