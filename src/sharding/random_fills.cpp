#include "sharding/random_fills.h"

#include "compat/dispatch.h"
#include "compat/tensor.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include <mutex>

namespace shardine::detail {
namespace {

struct AttachedSpec final : Tag {
  explicit AttachedSpec(ShardSpec value) : spec(std::move(value)) {}
  ShardSpec spec;
};

const ShardSpec* attached_spec(const at::TensorBase& tensor) {
  const auto* attached = dynamic_cast<const AttachedSpec*>(tag_of(tensor).get());
  return attached != nullptr ? &attached->spec : nullptr;
}

/// For an operation that fills its first argument, or returns a tensor like it.
void fill_shard(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  c10::IValue& first = *(stack->end() - std::ssize(operation.schema().arguments()));
  const at::Tensor local = first.toTensor();
  const ShardSpec* spec = attached_spec(base_of(local));
  if (spec == nullptr) {
    operation.callBoxed(stack);
    return;
  }
  // Nothing says which part of the full tensor a part of the shard stands for, and probabilities in
  // a tensor are the shard's. So each shard takes its own of several draws.
  const bool is_full = local.numel() == c10::multiply_integers(spec->box().sizes) &&
                       operation.schema().overload_name() != "Tensor";
  std::vector<int64_t> draws = local.sizes().vec();
  draws.insert(draws.begin(), spec->mesh().shards());
  first = at::empty(is_full ? spec->shape() : draws, local.options());
  operation.callBoxed(stack);
  const at::Tensor all = stack->back().toTensor();
  const at::Tensor drawn =
      is_full ? spec->shard_of(all).reshape(local.sizes()) : all[spec->shard_group().index()];
  stack->back() = operation.schema().is_mutable() ? local.copy_(drawn) : drawn.clone();
}

void register_fills() {
  static std::once_flag once;
  std::call_once(once, [] {
    intercept_tagged(
        {"normal_", "uniform_", "bernoulli_.float", "bernoulli_.Tensor", "exponential_", "cauchy_",
         "log_normal_", "geometric_", "random_", "random_.from", "random_.to", "rand_like",
         "randn_like", "randint_like", "randint_like.low_dtype"},
        fill_shard);
  });
}

}  // namespace

void draw_as_full_tensor(const at::Tensor& local, const ShardSpec& spec) {
  if (!spec.is_replicated()) {
    register_fills();
    add_tag(local, c10::make_intrusive<AttachedSpec>(spec));
  }
}

void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  auto spec = attached_spec(tensor) != nullptr ? tag_of(tensor) : nullptr;
  tensor.set_data(data);
  if (spec) {
    add_tag(tensor, std::move(spec));
  }
}

}  // namespace shardine::detail
