#include "compat/dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace shardine::detail {
namespace {

/// torch keeps this key for libraries that take over a module's initialization.
constexpr c10::DispatchKey kTagKey = c10::DispatchKey::DeferredInit;

struct KeySetAccess : c10::TensorImpl {
  static constexpr auto kKeys = &KeySetAccess::key_set_;
};

Interceptor the_interceptor = nullptr;

void call_interceptor(const c10::OperatorHandle& operation, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kTagKey);
  the_interceptor(operation, stack);
}

}  // namespace

void add_tag(const at::Tensor& tensor, c10::intrusive_ptr<Tag> tag) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.get_backend_meta() == nullptr) {
    impl.set_backend_meta(std::move(tag));
    impl.*KeySetAccess::kKeys = impl.key_set().add(kTagKey);
  }
}

c10::intrusive_ptr<Tag> tag_of(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->get_backend_meta_intrusive_ptr();
}

void intercept_tagged(std::initializer_list<const char*> operations, Interceptor interceptor) {
  // Never destroyed, since tagged tensors may outlive any static.
  static auto* const kOthers =
      new torch::Library(torch::Library::IMPL, "_", kTagKey, __FILE__, __LINE__);
  static auto* const kAten =
      new torch::Library(torch::Library::IMPL, "aten", kTagKey, __FILE__, __LINE__);
  the_interceptor = interceptor;
  kOthers->fallback(torch::CppFunction::makeFallthrough());
  for (const char* name : operations) {
    kAten->impl(name, torch::CppFunction::makeFromBoxedFunction<&call_interceptor>());
  }
}

}  // namespace shardine::detail
