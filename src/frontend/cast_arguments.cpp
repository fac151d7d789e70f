#include <shardine/detail/cast_arguments.h>

#include "engine/unit.h"
#include "frontend/input_copy.h"

#include <ATen/core/ivalue.h>
#include <c10/core/InferenceMode.h>

#include <unordered_map>

namespace shardine::detail {

struct InputCasts::State {
  at::Tensor cast(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_floating_point() || tensor.scalar_type() == dtype) {
      return tensor;
    }
    at::Tensor& copy = copy_of[tensor.unsafeGetTensorImpl()];
    if (!copy.defined()) {
      const bool has_graph = c10::GradMode::is_enabled();
      const c10::InferenceMode with_version(false);
      const c10::AutoGradMode as_before(has_graph);
      copy = tensor.to(dtype);
      tensors.emplace_back(tensor, copy);
      original_of[copy.unsafeGetTensorImpl()] = tensor;
    }
    return copy;
  }

  /// A container is copied only if it holds something to cast.
  c10::IValue cast(const c10::IValue& value) {
    if (value.isTensor()) {
      return cast(value.toTensor());
    }
    bool is_changed = false;
    const auto cast_part = [&](const c10::IValue& part) {
      c10::IValue result = cast(part);
      is_changed = is_changed || (part.isPtrType() && !result.is(part));
      return result;
    };
    c10::IValue copy = with_parts_replaced(value, cast_part);
    if (!is_changed) {
      return value;
    }
    containers.push_back(copy);
    original_of[copy.internalToPointer()] = value;
    return copy;
  }

  [[nodiscard]] c10::IValue restored(const c10::IValue& value) const {
    const auto found =
        value.isPtrType() ? original_of.find(value.internalToPointer()) : original_of.end();
    return found != original_of.end() ? found->second : value;
  }

  void write_back(const c10::IValue& copy) const {
    const c10::IValue original = restored(copy);
    if (copy.isList()) {
      const auto list = original.toList();
      list.clear();
      for (const c10::IValue& part : copy.toListRef()) {
        list.push_back(restored(part));
      }
    } else if (copy.isGenericDict()) {
      const auto dict = original.toGenericDict();
      dict.clear();
      for (const auto& item : copy.toGenericDict()) {
        dict.insert(item.key(), restored(item.value()));
      }
    }
  }

  at::ScalarType dtype;
  std::vector<InputCopy> tensors = {};
  std::vector<c10::IValue> containers = {};
  std::unordered_map<const void*, at::Tensor> copy_of = {};
  std::unordered_map<const void*, c10::IValue> original_of = {};
};

c10::IValue with_parts_replaced(const c10::IValue& value,
                                c10::function_ref<c10::IValue(const c10::IValue&)> replace) {
  if (value.isTuple()) {
    std::vector<c10::IValue> parts = value.toTupleRef().elements().vec();
    std::ranges::transform(parts, parts.begin(), replace);
    return c10::ivalue::Tuple::createNamed(std::move(parts), value.toTupleRef().type());
  }
  if (value.isList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      list.set(i, replace(list.get(i)));
    }
    return list;
  }
  if (value.isGenericDict()) {
    auto dict = value.toGenericDict().copy();
    for (const auto& item : dict) {
      item.setValue(replace(item.value()));
    }
    return dict;
  }
  return value;
}

bool casts_inputs(const Unit& unit) {
  return unit.precision.cast_forward_inputs && unit.precision.param_dtype;
}

InputCasts::InputCasts(const Unit& unit)
    : state_(std::make_unique<State>(State{unit.precision.param_dtype.value_or(at::kFloat)})) {}

InputCasts::~InputCasts() = default;

void InputCasts::cast(const std::vector<at::Tensor*>& tensors) {
  std::vector<at::Tensor> copies;  // all first, since a cast may throw
  copies.reserve(tensors.size());
  for (const at::Tensor* tensor : tensors) {
    copies.push_back(state_->cast(*tensor));
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    *tensors[i] = std::move(copies[i]);
  }
}

void InputCasts::cast(c10::IValue& value) { value = state_->cast(value); }

void InputCasts::restore(const std::vector<at::Tensor*>& tensors) const {
  for (at::Tensor* tensor : tensors) {
    *tensor = state_->restored(*tensor).toTensor();
  }
}

void InputCasts::write_back() const {
  for (const InputCopy& input : state_->tensors) {
    input.write_back();
  }
  for (const c10::IValue& copy : state_->containers) {
    state_->write_back(copy);
  }
}

}  // namespace shardine::detail
