#pragma once

#include <shardine/detail/unit_module.h>
#include <shardine/policies.h>

#include <memory>
#include <optional>
#include <utility>

namespace shardine {

/// What `unit` returns: a module holder, as in `shardine::Unit<Block> block{nullptr}`. Call it as
/// the module. Its `module()` is the one that it wraps; calling that throws once it is sharded.
template <typename Module>
using Unit = detail::UnitHolder<typename detail::ImplOf<Module>::Type>;

/// Marks a module as a unit: its parameters are all-gathered, reduced and released together.
/// Register and call the result instead of the module. Parameter names do not change, and until the
/// model is sharded, nor does anything else. Inside a builder that `shard` calls, it is collective.
///
/// Its forward may return tensors in any nest of structs, tuples, optionals and containers.
/// `mp_policy` overrides the model's.
template <typename Module>
Unit<detail::Pointee<Module>> unit(Module module,
                                   const std::optional<MixedPrecisionPolicy>& mp_policy = {}) {
  auto marked = std::make_shared<detail::UnitImpl<detail::Pointee<Module>>>(
      detail::pointer_to(std::move(module)));
  marked->mp_policy = mp_policy;
  detail::note_new_unit(*marked);
  return marked;
}

}  // namespace shardine
