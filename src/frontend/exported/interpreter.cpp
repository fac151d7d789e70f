#include "frontend/exported/interpreter.h"

#include "base/text.h"
#include "compat/operators.h"
#include "frontend/exported/node_reader.h"

#include <shardine/autocast.h>
#include <shardine/error.h>

#include <ATen/Dispatch.h>
#include <ATen/autocast_mode.h>

namespace shardine::detail {
namespace {

double largest_of(at::ScalarType dtype) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "largest_of", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::max());
  });
}

/// See Note [Dtypes of an exported graph]. Returns the values that it has replaced.
std::vector<std::pair<Slot, c10::IValue>> unify_dtypes(const Graph& graph, const GraphNode& node,
                                                       Values& values) {
  c10::SmallVector<Slot, 8> slots;
  for (const Operand& operand : node.operands) {
    operand.for_each_slot([&](Slot slot) {
      if (values[slot].isTensor() && values[slot].toTensor().defined() &&
          values[slot].toTensor().is_floating_point() &&
          values[slot].toTensor().element_size() > 1 && values[slot].toTensor().dim() > 0) {
        slots.push_back(slot);
      }
    });
  }
  const auto dtype_of = [&](Slot slot) { return values[slot].toTensor().scalar_type(); };
  const auto are_alike = [&](const auto& fact) {
    return std::ranges::all_of(slots, [&](Slot slot) { return fact(slot) == fact(slots[0]); });
  };
  if (are_alike(dtype_of) || !are_alike([&](Slot slot) { return graph.values[slot].dtype; })) {
    return {};
  }
  const auto priority = [&](Slot slot) {
    const ValueFacts::Source source = graph.values[slot].source;
    return std::tuple(node.written == slot, source == ValueFacts::Source::kBuffer,
                      source == ValueFacts::Source::kParameter, source == ValueFacts::Source::kData,
                      c10::elementSize(dtype_of(slot)));
  };
  const at::ScalarType dtype = dtype_of(std::ranges::max(slots, {}, priority));
  std::vector<std::pair<Slot, c10::IValue>> replaced;
  for (const Slot slot : slots) {
    if (const at::Tensor tensor = values[slot].toTensor(); tensor.scalar_type() != dtype) {
      const bool is_narrowed = !graph.values[slot].depends_on_data() &&
                               c10::elementSize(dtype) < c10::elementSize(tensor.scalar_type());
      values[slot] = (is_narrowed ? within_range(tensor, dtype) : tensor).to(dtype);
      replaced.emplace_back(slot, tensor);
    }
  }
  return replaced;
}

void call_in_region(const GraphNode& node, at::Device device, torch::jit::Stack& stack) {
  std::optional<c10::AutoGradMode> grad_mode;
  std::optional<Autocast> autocast;
  if (node.region.has_grad) {
    grad_mode.emplace(*node.region.has_grad);
  }
  if (const auto& cast = node.region.autocast) {
    const c10::DeviceType type = cast->device.value_or(device.type());
    autocast.emplace(type, cast->dtype.value_or(at::autocast::get_autocast_dtype(type)),
                     cast->is_enabled);
  } else if (!node.depends_on_data && at::autocast::is_autocast_enabled(device.type())) {
    autocast.emplace(device.type(), at::kBFloat16, /*enabled=*/false);
  }
  node.operation->callBoxed(stack);  // NOLINT(*-optional-access)
}

void call_node(const GraphNode& node, at::Device device, bool is_evaluating,
               torch::jit::Stack& stack) {
  if (node.arithmetic != nullptr) {
    std::vector<Number> numbers(stack.size());
    std::ranges::transform(stack, numbers.begin(), &c10::IValue::toScalar);
    stack.assign(1, node.arithmetic->call(numbers));
    return;
  }
  if (is_evaluating) {
    for (const auto& [index, value] : node.evaluation.operands) {
      stack[index] = value;
    }
  }
  if (!(is_evaluating && node.evaluation.is_skipped)) {
    call_in_region(node, device, stack);
  }
}

void store_results(const GraphNode& node, torch::jit::Stack& stack, Values& values) {
  for (size_t index = 0; index < node.results.size(); ++index) {
    const std::vector<Slot>& slots = node.results[index];
    if (slots.empty()) {
      continue;
    }
    if (!stack[index].isList()) {
      values[slots[0]] = std::move(stack[index]);
      continue;
    }
    const c10::ArrayRef<c10::IValue> members = stack[index].toListRef();
    if (members.size() != slots.size()) {
      throw Fault("it gives ", members.size(), " tensors, and gave ", slots.size(),
                  " at the export");
    }
    for (size_t member = 0; member < slots.size(); ++member) {
      values[slots[member]] = members[member];
    }
  }
}

std::string place_of(const GraphNode& node) {
  return c10::str("the exported model's ", in_quotes(node.target),
                  node.modules.empty() ? "" : " in " + in_quotes(node.modules.back()));
}

}  // namespace

at::Tensor within_range(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.where(tensor.isinf(), tensor.clamp(-largest_of(dtype), largest_of(dtype)));
}

c10::IValue evaluate(const Operand& operand, const ForwardSetting& setting, const Values& values) {
  switch (operand.kind) {
    case Operand::Kind::kConstant:
      return operand.constant;
    case Operand::Kind::kValue:
      return as_argument(values[operand.slot], operand.type);
    case Operand::Kind::kDevice:
      return setting.device;
    case Operand::Kind::kLimit:
      return as_argument(operand.constant.toDouble() * largest_of(setting.dtype), operand.type);
    case Operand::Kind::kList:
      break;
  }
  auto list = list_of(operand.type);
  list.reserve(operand.items.size());
  for (const Operand& item : operand.items) {
    list.push_back(evaluate(item, setting, values));
  }
  return list;
}

void run_nodes(const Graph& graph, size_t begin, size_t end, const ForwardSetting& setting,
               Values& values) {
  torch::jit::Stack stack;
  for (size_t index = begin; index < end; ++index) {
    const GraphNode& node = graph.nodes[index];
    const bool is_evaluating = !setting.is_evaluating.empty() && setting.is_evaluating[index];
    try {
      if (is_evaluating && node.evaluation.obstacle != nullptr) {
        throw Fault(
            "it ", node.evaluation.obstacle, ", and the graph does not say whether it would ",
            "in eval mode. Export the model after eval() too, and pass that file as `evaluation`");
      }
      auto replaced = setting.has_other_dtypes ? unify_dtypes(graph, node, values)
                                               : std::vector<std::pair<Slot, c10::IValue>>();
      for (const Operand& operand : node.operands) {
        stack.push_back(evaluate(operand, setting, values));
      }
      for (auto& [slot, value] : replaced) {
        values[slot] = std::move(value);
      }
      call_node(node, setting.device, is_evaluating, stack);
      store_results(node, stack, values);
    } catch (const std::runtime_error& fault) {
      throw Error(error_text("forward", place_of(node), " cannot run: ", fault.what(), "."));
    } catch (c10::Error& error) {
      error.add_context(error_text("forward", "this was ", place_of(node), "."));
      throw;
    }
    stack.clear();
    for (const Slot slot : node.last_uses) {
      values[slot] = {};
    }
  }
}

}  // namespace shardine::detail
