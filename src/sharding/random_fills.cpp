#include "sharding/random_fills.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

namespace shardine::detail {
namespace {

/// torch keeps this key for libraries that take over a module's initialization.
constexpr c10::DispatchKey kFillKey = c10::DispatchKey::DeferredInit;

/// `detach` and `data` pass it on, and a view finds it in its base.
struct AttachedSpec final : c10::BackendMeta {
  explicit AttachedSpec(ShardSpec value) : spec(std::move(value)) {}
  ShardSpec spec;
};

struct KeySetAccess : c10::TensorImpl {
  static constexpr auto kKeys = &KeySetAccess::key_set_;
};

const ShardSpec* attached_spec(const at::TensorBase& tensor) {
  const auto* attached =
      dynamic_cast<const AttachedSpec*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return attached != nullptr ? &attached->spec : nullptr;
}

/// For an operation that fills its first argument, or returns a tensor like it.
void fill_shard(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kFillKey);
  c10::IValue& first = *(stack->end() - std::ssize(operation.schema().arguments()));
  const at::Tensor local = first.toTensor();
  const ShardSpec* spec = attached_spec(local.is_view() ? local._base() : local);
  if (spec == nullptr || local.numel() != c10::multiply_integers(spec->box().sizes)) {
    operation.callBoxed(stack);  // a part of the shard, which concerns only this rank
    return;
  }
  first = at::empty(spec->shape(), local.options());
  operation.callBoxed(stack);
  const at::Tensor drawn = spec->shard_of(stack->back().toTensor()).reshape(local.sizes());
  stack->back() = operation.schema().is_mutable() ? local.copy_(drawn) : drawn.clone();
}

void register_fills() {
  // Never destroyed, since tensors with the key may outlive any static.
  static const auto* const kLibraries = [] {
    auto* others = new torch::Library(torch::Library::IMPL, "_", kFillKey, __FILE__, __LINE__);
    others->fallback(torch::CppFunction::makeFallthrough());
    auto* fills = new torch::Library(torch::Library::IMPL, "aten", kFillKey, __FILE__, __LINE__);
    for (const char* name :
         {"normal_", "uniform_", "bernoulli_.float", "exponential_", "cauchy_", "log_normal_",
          "geometric_", "random_", "random_.from", "random_.to", "rand_like", "randn_like"}) {
      fills->impl(name, torch::CppFunction::makeFromBoxedFunction<&fill_shard>());
    }
    return new std::pair(others, fills);
  }();
  std::ignore = kLibraries;
}

void add_fill_key(const at::Tensor& tensor, c10::intrusive_ptr<c10::BackendMeta> spec) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.get_backend_meta() == nullptr) {  // or else a device's backend has a use for it
    impl.set_backend_meta(std::move(spec));
    impl.*KeySetAccess::kKeys = impl.key_set().add(kFillKey);
  }
}

}  // namespace

void draw_as_full_tensor(const at::Tensor& local, const ShardSpec& spec) {
  if (!spec.is_replicated()) {
    register_fills();
    add_fill_key(local, c10::make_intrusive<AttachedSpec>(spec));
  }
}

void replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  auto spec = attached_spec(tensor) != nullptr
                  ? tensor.unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr()
                  : nullptr;
  tensor.set_data(data);
  if (spec) {
    add_fill_key(tensor, std::move(spec));
  }
}

}  // namespace shardine::detail
