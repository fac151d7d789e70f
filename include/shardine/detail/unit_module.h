#pragma once

// The module that `unit` wraps around another, and its holder.

#include <shardine/detail/call.h>
#include <shardine/detail/recomputation.h>
#include <shardine/policies.h>

#include <torch/nn/module.h>

#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace shardine::detail {

/// Stands in a model for the module that it wraps, under the same parameter names.
class UnitModule : public torch::nn::Module {
 public:
  explicit UnitModule(std::shared_ptr<torch::nn::Module> wrapped);

  void train(bool on = true) override;
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, bool non_blocking = false) override;
  void pretty_print(std::ostream& stream) const override;
  [[nodiscard]] torch::nn::Module& inner() const { return *wrapped_; }

  std::optional<MixedPrecisionPolicy> mp_policy;
  /// Set once the model is sharded.
  std::shared_ptr<Unit> unit;

 protected:
  // Sequential fills in default arguments through these.
  bool _forward_has_default_args() override;
  unsigned int _forward_num_required_args() override;
  std::vector<torch::nn::AnyValue> _forward_populate_default_args(
      std::vector<torch::nn::AnyValue>&& arguments) override;

 private:
  template <typename, typename...>
  friend struct torch::nn::AnyModuleHolder;
  std::shared_ptr<torch::nn::Module> wrapped_;
};

template <typename Result, typename Class, typename... Arguments>
auto signature_of(Result (Class::*)(Arguments...)) -> Result (*)(Arguments...);
template <typename Result, typename Class, typename... Arguments>
auto signature_of(Result (Class::*)(Arguments...) const) -> Result (*)(Arguments...);

/// Sequential needs a `forward` that is no template. One that is, or that is overloaded, is shown
/// to it as taking and returning a tensor.
template <typename Impl>
consteval auto forward_signature() {
  if constexpr (requires { signature_of(&Impl::forward); }) {
    return decltype(signature_of(&Impl::forward)){};
  } else {
    return static_cast<at::Tensor (*)(at::Tensor)>(nullptr);
  }
}

template <typename Impl, typename Signature = decltype(forward_signature<Impl>())>
class UnitImpl;

template <typename Impl, typename Result, typename... Arguments>
class UnitImpl<Impl, Result (*)(Arguments...)> : public UnitModule {
 public:
  explicit UnitImpl(std::shared_ptr<Impl> module)
      : UnitModule(module), wrapped(std::move(module)) {}

  Result forward(Arguments... arguments) { return call(std::forward<Arguments>(arguments)...); }

  template <typename... Any>
  auto call(Any&&... arguments) {
    std::optional<Recomputation> recomputation;
    if (Recomputation::is_wanted_by(*this)) {
      prepare<Any...>(recomputation, arguments...);
    }
    return run(std::forward<Any>(arguments)...);
  }

  std::shared_ptr<Impl> wrapped;

 private:
  template <typename... Any>
  auto run(Any&&... arguments) {
    return call_unit(
        unit,
        [&](auto&&... cast) { return wrapped->forward(std::forward<decltype(cast)>(cast)...); },
        std::forward<Any>(arguments)...);
  }

  template <typename... Any>
  void prepare(std::optional<Recomputation>& recomputation,
               [[maybe_unused]] std::remove_reference_t<Any>&... arguments) {
    if constexpr ((can_be_kept<std::decay_t<Any>>() && ...)) {
      if (!(points_elsewhere<std::decay_t<Any>>(arguments) || ...)) {
        auto kept = std::make_shared<std::tuple<KeptArgument<std::decay_t<Any>>...>>(arguments...);
        std::vector<at::Tensor*> inputs;
        std::apply([&](auto&... each) { (find_tensors<false>(each.value, inputs), ...); }, *kept);
        recomputation.emplace(*this, inputs, [this, alive = shared_from_this(), kept] {
          // NOLINTNEXTLINE(*-unnecessary-value-param): a forward may write to them
          const auto run_on = [this](std::decay_t<Any>... copies) {
            run(static_cast<PassedAgain<Any>&&>(copies)...);
          };
          std::apply([&](auto&... each) { run_on(each.copy()...); }, *kept);
        });
        return;
      }
    }
    Recomputation::refuse_argument(*this);
  }
};

/// The class behind a module holder such as `torch::nn::Linear`; any other class is its own.
template <typename Module>
struct ImplOf {
  using Type = Module;
};
template <typename Module>
  requires requires { typename Module::ContainedType; }
struct ImplOf<Module> {
  using Type = typename Module::ContainedType;
};

/// A module as users pass it: a holder, a `shared_ptr`, or an object to move from.
template <typename Module>
auto pointer_to(Module module) {  // NOLINT(*-value-param): only a holder is not moved from
  if constexpr (requires { module.ptr(); }) {
    return module.ptr();
  } else if constexpr (requires { module.use_count(); }) {
    return module;
  } else {
    return std::make_shared<Module>(std::move(module));
  }
}

/// A function that makes a module. A module or its holder may be callable too.
template <typename T>
concept IsBuilder = !requires(T holder) { holder.ptr(); } &&
                    !requires(T module) { module.named_parameters(); } && std::invocable<T&>;

template <typename Module>
struct Built {
  using Type = Module;
};
template <IsBuilder Builder>
struct Built<Builder> {
  using Type = std::invoke_result_t<Builder&>;
};

template <typename Module>
using Pointee =
    typename decltype(pointer_to(std::declval<typename Built<Module>::Type>()))::element_type;

/// Inside a builder, it shards the new unit's weights at once.
void note_new_unit(const UnitModule& unit);

template <typename Impl>
class UnitHolder : public torch::nn::ModuleHolder<UnitImpl<Impl>> {
 public:
  using torch::nn::ModuleHolder<UnitImpl<Impl>>::ModuleHolder;

  /// The module's forward, with its default arguments and overloads.
  template <typename... Arguments>
  auto operator()(Arguments&&... arguments) const {
    return this->ptr()->call(std::forward<Arguments>(arguments)...);
  }

  [[nodiscard]] Impl& module() const { return *this->ptr()->wrapped; }
};

}  // namespace shardine::detail
