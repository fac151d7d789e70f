#include "compat/dispatch.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <mutex>
#include <set>

namespace shardine::detail {
namespace {

/// torch keeps this key for libraries that take over a module's initialization.
constexpr c10::DispatchKey kTagKey = c10::DispatchKey::DeferredInit;

struct KeySetAccess : c10::TensorImpl {
  static constexpr auto kKeys = &KeySetAccess::key_set_;
};

Interceptor the_interceptor = nullptr;
thread_local std::optional<at::Generator> thread_generator;

/// The device of an operation's first tensor, or else the one that it is asked for.
c10::DeviceType device_among(c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() || argument.isDevice()) {
      return argument.isTensor() ? argument.toTensor().device().type() : argument.toDevice().type();
    }
  }
  return c10::kCPU;
}

/// ATen's operations under our key.
class Interceptions {
 public:
  /// Never destroyed, since tagged tensors may outlive any static.
  static Interceptions& instance() {
    static auto* const kInstance = new Interceptions;
    return *kInstance;
  }

  void add_for_tags(const char* name) {
    const std::scoped_lock lock(mutex_);
    for_tags_.insert(c10::str("aten::", name));
    add(c10::str("aten::", name));
  }

  void add_random_operations() {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(has_random_, true)) {
      return;
    }
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto operation =
          name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
      if (operation && operation->schema().argumentIndexWithName("generator")) {
        add(c10::toString(name));
      }
    }
  }

 private:
  Interceptions() { others_.fallback(torch::CppFunction::makeFallthrough()); }

  void add(const std::string& name) {
    if (all_.insert(name).second) {
      aten_.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&call>());
    }
  }

  bool is_for_tags(const c10::OperatorHandle& operation) {
    const std::scoped_lock lock(mutex_);
    return for_tags_.contains(c10::toString(operation.operator_name()));
  }

  static void call(const c10::OperatorHandle& operation, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
    const size_t count = operation.schema().arguments().size();
    const auto index = operation.schema().argumentIndexWithName("generator");
    if (thread_generator && !index) {  // it calls one that takes a generator, which must come here
      operation.redispatchBoxed(
          keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kTagKey), stack);
      return;
    }
    const c10::impl::ExcludeDispatchKeyGuard below(kTagKey);
    if (thread_generator) {
      c10::IValue& generator = torch::jit::peek(*stack, *index, count);
      if (generator.isNone() &&
          device_among(torch::jit::last(*stack, count)) == thread_generator->device().type()) {
        generator = *thread_generator;
      }
    }
    if (!thread_generator && instance().is_for_tags(operation)) {
      the_interceptor(operation, stack);
    } else {
      operation.callBoxed(stack);
    }
  }

  torch::Library others_{torch::Library::IMPL, "_", kTagKey, __FILE__, __LINE__};
  torch::Library aten_{torch::Library::IMPL, "aten", kTagKey, __FILE__, __LINE__};
  std::mutex mutex_;
  std::set<std::string> all_;
  std::set<std::string> for_tags_;
  bool has_random_ = false;
};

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
  the_interceptor = interceptor;
  for (const char* name : operations) {
    Interceptions::instance().add_for_tags(name);
  }
}

ThreadGenerator::ThreadGenerator(at::Generator generator)
    : guard_(kTagKey), outer_(std::exchange(thread_generator, std::move(generator))) {}

ThreadGenerator::~ThreadGenerator() { thread_generator = std::move(outer_); }

void ThreadGenerator::prepare() { Interceptions::instance().add_random_operations(); }

}  // namespace shardine::detail
