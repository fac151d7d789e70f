#include <shardine/unit.h>

#include "base/text.h"
#include "compat/module.h"
#include "engine/engine.h"

#include <unordered_map>

namespace shardine::detail {
namespace {

at::Tensor cast_floating(const at::Tensor& tensor, std::optional<at::ScalarType> dtype) {
  return dtype && tensor.defined() && tensor.is_floating_point() ? tensor.to(*dtype) : tensor;
}

c10::IValue with_tensors_replaced(const c10::IValue& value,
                                  c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) {
    return replace(value.toTensor());
  }
  return with_parts_replaced(
      value, [&](const c10::IValue& part) { return with_tensors_replaced(part, replace); });
}

}  // namespace

UnitModule::UnitModule(std::shared_ptr<torch::nn::Module> wrapped)
    : Module(wrapped->name()), wrapped_(std::move(wrapped)) {
  for (const auto& item : wrapped_->named_parameters(/*recurse=*/false)) {
    register_parameter(item.key(), item.value(), item.value().requires_grad());
  }
  for (const auto& item : wrapped_->named_buffers(/*recurse=*/false)) {
    register_buffer(item.key(), item.value());
  }
  for (const auto& item : wrapped_->named_children()) {
    register_module(item.key(), item.value());
  }
  if (!wrapped_->is_training()) {
    Module::train(false);
  }
}

void UnitModule::train(bool on) {
  Module::train(on);
  wrapped_->train(on);
}

void UnitModule::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  wrapped_->to(device, dtype, non_blocking);
}

void UnitModule::to(torch::Dtype dtype, bool non_blocking) { wrapped_->to(dtype, non_blocking); }

void UnitModule::to(torch::Device device, bool non_blocking) { wrapped_->to(device, non_blocking); }

void UnitModule::pretty_print(std::ostream& stream) const { wrapped_->pretty_print(stream); }

bool UnitModule::_forward_has_default_args() { return ((*wrapped_).*DefaultArguments::kHas)(); }

unsigned int UnitModule::_forward_num_required_args() {
  return ((*wrapped_).*DefaultArguments::kRequired)();
}

std::vector<torch::nn::AnyValue> UnitModule::_forward_populate_default_args(
    std::vector<torch::nn::AnyValue>&& arguments) {
  return ((*wrapped_).*DefaultArguments::kPopulate)(std::move(arguments));
}

std::shared_ptr<Call> enter_unit(const std::shared_ptr<Unit>& unit) {
  return unit->engine->enter(unit, [&](bool /*is_local*/) { unit->check_module(); });
}

void leave_unit(const std::shared_ptr<Call>& call, const std::vector<at::Tensor*>& outputs) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(outputs.size());
  for (const at::Tensor* output : outputs) {
    tensors.push_back(cast_floating(*output, call->unit->precision.output_dtype));
  }
  call->unit->engine->leave(call, tensors);
  for (size_t i = 0; i < outputs.size(); ++i) {
    *outputs[i] = std::move(tensors[i]);
  }
}

void leave_unit(const std::shared_ptr<Call>& call, c10::IValue& output) {
  if (output.isTensor()) {
    leave_unit(call, {&output.toTensor()});
    return;
  }
  if (const auto dtype = call->unit->precision.output_dtype) {
    output = with_tensors_replaced(
        output, [&](const at::Tensor& each) { return cast_floating(each, dtype); });
  }
  std::vector<at::Tensor> tensors;
  output.visit([&](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      tensors.push_back(value.toTensor());
    }
    return false;
  });
  const std::vector<at::Tensor> before = tensors;
  call->unit->engine->leave(call, tensors);
  std::unordered_map<const c10::TensorImpl*, at::Tensor> copies;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].is_same(before[i])) {
      copies[before[i].unsafeGetTensorImpl()] = tensors[i];
    }
  }
  if (!copies.empty()) {
    output = with_tensors_replaced(output, [&](const at::Tensor& each) {
      const auto copy = copies.find(each.unsafeGetTensorImpl());
      return copy != copies.end() ? copy->second : each;
    });
  }
}

void leave_unit_by_error(const std::shared_ptr<Call>& call) noexcept {
  call->unit->engine->leave_by_error(call, summary_of_current_exception());
}

}  // namespace shardine::detail
